"""The tools that passes share: copying IR with changes, finding uses, and dropping dead code."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from math import lcm

from tilewright.ir.builder import Builder, as_value
from tilewright.ir.nodes import Block, Const, Kernel, Op, Value
from tilewright.ir.ops import OPS, is_pure


class Rewriter:
    """Copies a kernel through a builder. A pass overrides `visit` for the operations that it changes."""

    def __init__(self, builder: Builder | None = None, mapping: dict[Value, Value] | None = None) -> None:
        self.b = builder or Builder()
        self.mapping: dict[Value, Value] = {} if mapping is None else mapping

    def __getitem__(self, value: Value) -> Value:
        """The copy of `value`."""
        return value if isinstance(value, Const) else as_value(self.mapping[value])

    def all(self, values: Iterable[Value]) -> list[Value]:
        return [self[value] for value in values]

    def run(self, kernel: Kernel) -> Kernel:
        self.visit_all(kernel.body.ops)
        result = replace(kernel, body=self.b.root)
        remove_dead_code(result)
        return result

    def visit_all(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self.b.location = op.location
            self.visit(op)

    def visit(self, op: Op) -> None:
        self.copy(op)

    def bind(self, old: Iterable[Value], new: Iterable[Value]) -> None:
        for before, after in zip(old, new, strict=True):
            self.mapping[before] = after
            if not isinstance(after, Const):
                after.name = after.name or before.name

    def copy(self, op: Op) -> None:
        operands = self.all(op.operands)
        if is_pure(op.name) and len(op.results) == 1 and op.name not in ("param", "tensor"):
            copy = self.b.emit(op.name, operands, op.result.type, **op.attrs)
            if op.result.host and copy.host and not isinstance(copy, Const):
                # The kernel may be specialised on a divisor that the operands do not show.
                copy.facts = copy.facts._replace(
                    multiple=lcm(copy.facts.multiple, op.result.facts.multiple or 1)
                )
            self.bind(op.results, [copy])
        elif op.name == "if" and isinstance(operands[0], Const):
            taken = op.blocks[0 if operands[0].value else 1]
            self.visit_all(taken.ops)
            self.bind(op.results, self.all(taken.yields))
        else:
            blocks = [self.copy_block(op, block) for block in op.blocks]
            self.b.location = op.location
            new = self.b.add(op.name, operands, [r.type for r in op.results], blocks, **op.attrs)
            if op.name != "if":  # the builder has found a branch's facts
                for before, after in zip(op.results, new.results, strict=True):
                    after.facts, after.host = before.facts, before.host
            self.bind(op.results, new.results)

    def copy_arguments(self, owner: Op, block: Block) -> list[Value]:
        args = [Value(arg.type, arg.facts) for arg in block.args]
        if owner.name == "for":
            args[0] = self.b.loop_variable(*self.all(owner.operands[:3]))  # type: ignore[arg-type]
        elif owner.name == "parallel":
            ranges = zip(self.all(owner.operands), owner.attrs["steps"], strict=True)
            args = [self.b.loop_variable(0, size, step) for size, step in ranges]
        self.bind(block.args, args)
        return args

    def copy_block(self, owner: Op, block: Block) -> Block:
        with self.b.block(*self.copy_arguments(owner, block)) as new:
            self.visit_all(block.ops)
            new.yields = self.all(block.yields)
        return new


def users_of(block: Block) -> dict[Value, list[Op]]:
    """For each value, the operations that read it, once for each use. A yield is a use by its owner."""
    users: dict[Value, list[Op]] = defaultdict(list)
    for op in block.walk():
        for value in op.inputs():
            users[value].append(op)
    return users


def carried(op: Op) -> Iterator[tuple[Value, list[Value], Value | None]]:
    """For each result of an `if` or loop: itself, the values that flow into it, and its block argument."""
    count = len(op.results)
    for i, result in enumerate(op.results):
        flows = [block.yields[i - count] for block in op.blocks]
        if op.name == "if":
            yield result, flows, None
        else:
            yield result, [op.operands[i - count], *flows], op.body.args[i - count]


def flowing_into(values: Iterable[Value], scope: Op) -> set[Value]:
    """The values, and all that the loops and branches of `scope` hand on to them unchanged."""
    sources: dict[Value, list[Value]] = {}
    for result, flows, arg in (slot for op in scope.walk() if op.blocks for slot in carried(op)):
        sources[result] = flows
        if arg is not None:
            sources[arg] = [result]
    found, unseen = set(), list(values)
    while unseen:
        if (value := unseen.pop()) not in found:
            found.add(value)
            unseen += sources.get(value, [])
    return found


def remove_dead_code(kernel: Kernel) -> None:
    """Drops, in place, the operations and carried values on which no effect depends."""
    effects = [op for op in kernel.body.walk() if OPS[op.name].effect == "write"]
    _sweep(kernel.body, needed_by(effects, kernel.body))


def needed_by(roots: Iterable[Op | Value], scope: Op | Block) -> set[Op | Value]:
    """The roots and all that they depend on, through the loops and branches of `scope`."""
    parents = {inner: op for op in scope.walk() for block in op.blocks for inner in block.ops}
    slots = {
        value: (op, result, flows)
        for op in scope.walk()
        if op.blocks
        for result, flows, arg in carried(op)
        for value in (result, arg)
    }
    live, work = set[Op | Value](), list(roots)
    while work:
        item = work.pop()
        if item in live:
            continue
        live.add(item)
        if isinstance(item, Op):
            work += [parents[item]] if item in parents else []
            work += _without_carried(item.operands, item) if item.blocks else item.operands
            work += item.body.yields[:1] if item.name == "while" else []
        elif item in slots:
            owner, result, flows = slots[item]
            work += [owner, result, *flows]
        elif item.op is not None:
            work.append(item.op)
    return live


def _without_carried(values: list[Value], op: Op) -> list[Value]:
    return values if op.name == "if" else values[: len(values) - len(op.results)]


def _sweep(block: Block, live: set[Op | Value]) -> None:
    block.ops = [op for op in block.ops if op in live]
    for op in block.ops:
        if op.blocks and op.results:
            keep = [result in live for result in op.results]
            lists = [op.results, *(inner.yields for inner in op.blocks)]
            for values in lists if op.name == "if" else [*lists, op.operands, op.body.args]:
                tail = values[-len(keep) :]
                values[-len(keep) :] = [value for value, kept in zip(tail, keep, strict=True) if kept]
        for inner in op.blocks:
            _sweep(inner, live)


def accesses(op: Op) -> Iterator[tuple[Value, bool]]:
    """Each view that the operation itself touches, and whether it writes it."""
    writes = {"store": 0, "atomic": 0, "notify": 0, "copy_in": 1, "copy_out": 1}.get(op.name)
    if op.name in ("load", "mma", "wait_until") or writes is not None:
        yield from ((x, i == writes) for i, x in enumerate(op.operands) if x.type.kind == "view")


def tensors_touched(ops: Iterable[Op], *, written: bool = False) -> list[Value]:
    """The tensors that these operations, or those inside them, touch; or only those that they write."""
    views = [
        view for top in ops for op in top.walk() for view, writes in accesses(op) if writes or not written
    ]
    bases = dict.fromkeys(view.definition.operands[0] for view in views)
    return [base for base in bases if base.type.kind == "tensor"]


def replace_ops(
    kernel: Kernel, chosen: Collection[Op], rule: Callable[[Rewriter, Op], list[Value]]
) -> Kernel:
    """A copy in which `rule` builds the results of each chosen operation; with none, the kernel itself."""

    class Replacer(Rewriter):
        def visit(self, op: Op) -> None:
            if op in chosen:
                self.bind(op.results, rule(self, op))
            else:
                self.copy(op)

    return Replacer().run(kernel) if chosen else kernel
