"""Makes one loop of many `parallel` loops that differ only in their tensors and in scalars from the host.

A `for` over a list of tensors leaves a copy of its `parallel` loop for each. Rerolled, they are compiled
once. If they are independent too, the loop is `batched`, and CUDA runs all of its steps in one launch.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import reduce

from tilewright import ir
from tilewright.ir.signals import SIGNALS
from tilewright.passes.remarks import Miss, Remark, remark, tensor_name

_MIN_STEPS = 4  # fewer are quick to compile, and the scheduler gives them one launch if it can
_IN_ORDER = (*SIGNALS, "print", "breakpoint", "mark")
_NUMBER = re.compile(r"\b(?:0|[1-9][0-9]{0,8})\b")
_ORDERED = Miss("Prints, flags and atomics that acquire or release keep the steps in order.")


def reroll(kernel: ir.Kernel) -> tuple[ir.Kernel, list[Remark]]:
    if sum(op.name == "parallel" for op in kernel.body.walk()) < _MIN_STEPS:
        return kernel, []
    reroller = _Reroller(kernel)
    rolled = reroller.run(kernel)
    return (rolled if reroller.remarks else kernel), reroller.remarks


class _Copy:
    """A `parallel` loop, as its form and the values from outside that fill the form."""

    def __init__(self, loop: ir.Op) -> None:
        self.loop, self.defined = loop, loop.defined()
        self.holes: dict[tuple[ir.Op, int], ir.Value] = {}  # by their places among an operation's inputs
        self._numbers: dict[Hashable, int] = {value: i for i, value in enumerate(self.defined)}
        self.form = tuple(map(self._form_of, loop.walk()))

    def _form_of(self, op: ir.Op) -> Hashable:
        inputs = [
            self._input(op, i, ir.as_value(x) if x not in self._numbers else x)
            for i, x in enumerate(op.inputs())
        ]
        blocks = [(len(block.ops), *(x.type for x in block.args)) for block in op.blocks]
        attrs = list(map(_NUMBER.split, op.attrs["message"])) if op.name == "check" else op.attrs
        return op.name, op.location, repr(attrs), *(x.type for x in op.results), *inputs, *blocks

    def _input(self, op: ir.Op, place: int, x: ir.Value) -> Hashable:
        if x.is_scalar and x not in self._numbers and (not isinstance(x, ir.Const) or _is_index(op, place)):
            self.holes[op, place] = x
            return x.type, x.host
        if x.type.kind != "tensor":
            return self._numbers.get(x, x)
        self.holes[op, place], attrs = x, x.definition.attrs
        sizes = [n if isinstance(n, ir.Const) else None for n in map(ir.as_value, ir.sizes_of(x))]
        strides = [
            n if isinstance(n, ir.Const) else (math.gcd(n.facts.multiple, 16), n.facts.low < 0)
            for n in map(ir.as_value, ir.strides_of(x))
        ]
        # Which of its tensors are one, and which may overlap, is part of the form.
        same, group = (self._numbers.setdefault(key, len(self._numbers)) for key in ((x,), attrs["group"]))
        return x.type, attrs["alignment"], same, group, attrs["index"] is None and x, *sizes, *strides


def _is_index(op: ir.Op, place: int) -> bool:
    """Whether an operand picks one place along an axis, as in `norms[3]`. Other constants shape the code."""
    if op.name != "view" or (view := ir.View.of(op.result)).is_shared or view.remap:
        return False
    return 0 < place <= len(view.starts) and all(axis.base != place - 1 for axis in view.axes)


class _Footprint:
    """How some loops use memory."""

    def __init__(self) -> None:
        # For each group, and each row of it or None for any, the ways in which it is touched.
        self._ways: dict[int, dict[tuple[ir.Value, int] | None, set[str]]] = defaultdict(dict)
        self._keeps_order = False

    def add(self, uses: Iterable[_Use]) -> None:
        for _, group, row, way in uses:
            self._keeps_order |= group is None
            if group is not None:
                self._ways[group].setdefault(row, set()).add(way)

    def clash(self, uses: Iterable[_Use]) -> ir.Op | None:
        """The first of these uses that cannot run at the same time as the loops."""
        for op, group, row, way in uses:
            if group is None or self._keeps_order:
                return op
            for other, ways in self._ways[group].items():
                is_apart = row and other and row[0] is other[0] and row[1] != other[1]
                if not is_apart and (way == "write" or ways != {way}):
                    return op
        return None


# An operation; the group that it touches, or None if it is ordered with everything; its row; and its way.
_Use = tuple[ir.Op, int | None, tuple[ir.Value, int] | None, str]


class _Reroller(ir.Rewriter):
    def __init__(self, kernel: ir.Kernel) -> None:
        super().__init__()
        self._users = ir.users_of(kernel.body)
        self.remarks: list[Remark] = []

    def visit_all(self, ops: Iterable[ir.Op]) -> None:
        run: list[ir.Op] = []
        for op in ops:
            if op.name == "parallel":
                run.append(op)
                continue
            if op.blocks:
                self._run(run)
            super().visit_all([op])
        self._run(run)

    def _uses(self, loop: ir.Op) -> list[_Use]:
        uses: list[_Use] = []
        for op in loop.walk():
            if op.name in _IN_ORDER or (op.name == "atomic" and "order" in op.attrs):
                uses.append((op, None, None, "write"))
            for value, writes in ir.accesses(op):
                if not (view := ir.View.of(value)).is_shared:
                    is_row = _is_index(value.definition, 1) and isinstance(view.starts[0], ir.Const)
                    row = (view.base, view.starts[0].facts.low) if is_row else None
                    # Atomics of one kind commute, if nothing looks at what they found.
                    commutes = op.name == "atomic" and not self._users[op.result]
                    way = (
                        op.attrs["kind"]
                        if commutes and op.attrs["kind"] not in ("exchange", "cas")
                        else "write"
                    )
                    uses.append((op, view.base.definition.attrs["group"], row, way if writes else "read"))
        return uses

    def _run(self, loops: list[ir.Op]) -> None:
        """Each loop joins the last ones of its form, unless it depends on one that comes after those."""
        kinds: list[tuple[list[_Copy], _Footprint, list[ir.Op]]] = []
        for copy in map(_Copy, loops):
            uses, home = self._uses(copy.loop), None
            for kind in reversed(kinds):
                if (home := kind if kind[0][0].form == copy.form else None) or kind[1].clash(uses):
                    break
            if home is None:
                kinds.append(home := ([], _Footprint(), []))
            copies, footprint, clashes = home
            if copies and (clash := footprint.clash(uses)):
                clashes.append(clash)
            copies.append(copy)
            footprint.add(uses)
        for copies, _, clashes in kinds:
            if len(copies) >= _MIN_STEPS:
                self._roll(copies, clashes[0] if clashes else None)
            else:
                super().visit_all(copy.loop for copy in copies)
        loops.clear()

    def _roll(self, copies: Sequence[_Copy], clash: ir.Op | None) -> None:
        """The first copy becomes the body. It changes in place, since `outline` has just made it."""
        b, first = self.b, copies[0]
        b.location = location = first.loop.location
        for values in zip(*(copy.defined for copy in copies), strict=True):
            values[0].facts = reduce(ir.Facts.union, (x.facts for x in values))
        with b.loop(0, len(copies), 1, "step", **{} if clash else {"batched": True}) as step:
            picks: dict[tuple[ir.Value, ...], ir.Value] = {}
            columns = zip(*(copy.holes.values() for copy in copies), strict=True)
            for (op, place), column in zip(first.holes, columns, strict=True):
                picks[column] = picks.get(column) or self._stand_in(self._pick(step, self.all(column)))
                _set_input(op, place, picks[column])
            for checks in zip(*(copy.loop.walk() for copy in copies), strict=True):
                if checks[0].name == "check" and any(op.attrs != checks[0].attrs for op in checks):
                    self._pick_message(step, checks)
            self.copy(first.loop)
        if clash:
            miss = _ORDERED
            if clash.name in ("load", "store", "atomic") and "order" not in clash.attrs:
                reason = f"More than one step uses {tensor_name(clash)}, and one writes it."
                miss = Miss(reason, "Give each step a tensor of its own, or a row of one.")
            text = f"its {len(copies)} copies are compiled once, and run one after another"
            self.remarks.append(remark(location, "launch", "in turn", text, miss))
        else:
            text = f"its {len(copies)} copies are compiled once, and on CUDA they share a launch"
            self.remarks.append(remark(location, "launch", "batched", text))

    def _stand_in(self, new: ir.Value) -> ir.Value:
        """A value for the old kernel, whose copy is `new`."""
        self.mapping[old := ir.Value(new.type)] = new
        return old

    def _pick_message(self, step: ir.Value, checks: Sequence[ir.Op]) -> None:
        """Messages that quote a step's constants, as in "index 3" or "xs[3]", take them as values."""
        condition, *values = checks[0].operands
        texts, operands = [], [condition]
        for column in zip(*(op.attrs["message"] for op in checks), strict=True):
            texts += _NUMBER.split(column[0])
            for numbers in zip(*map(_NUMBER.findall, column), strict=True):
                operands.append(self._stand_in(self._pick(step, [ir.Const(int(n)) for n in numbers])))
            operands += [values.pop(0)] if values else []
        checks[0].operands, checks[0].attrs["message"] = operands, tuple(texts)

    def _pick(self, step: ir.Value, choices: Sequence[ir.Value]) -> ir.Value:
        if len(set(choices)) == 1:
            return choices[0]
        if choices[0].is_scalar:
            return self.b.emit("of_step", [step, *choices], choices[0].type)
        ops = [x.definition for x in choices]
        layout = [self._pick(step, column) for column in zip(*(op.operands for op in ops), strict=True)]
        attrs = ops[0].attrs | {"index": tuple(op.attrs["index"] for op in ops)}
        tensor = self.b.add("tensor", [*layout, step], [choices[0].type], **attrs).result
        tensor.name = " or ".join(dict.fromkeys(re.sub(r"\[\d+\]", "[...]", x.name) for x in choices))
        return tensor


def _set_input(op: ir.Op, place: int, value: ir.Value) -> None:
    for inputs in (op.operands, *(block.yields for block in op.blocks)):
        if 0 <= place < len(inputs):
            inputs[place] = value
        place -= len(inputs)
