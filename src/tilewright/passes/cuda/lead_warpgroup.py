"""Leaves a narrow dot, and the arithmetic on its result, to one of the warpgroups that share a wide one.

A 64 x 512 accumulator needs two warpgroups. If they also shared the 64 x 64 scores, each would read all of
the left operand for half of the work, and they would meet at each reduction. So the scores get a layout in
which every warpgroup holds all of them. The first then computes them, and hands the others what they need.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tilewright import ir
from tilewright.ir.ops import is_pure
from tilewright.passes.analysis.operand_prologue import Users
from tilewright.passes.analysis.resources import choose_warps
from tilewright.passes.layout import mma
from tilewright.passes.layout.plan import LaunchPlan
from tilewright.passes.plain.orientation import Family, families_of

_FULL_RATE_COLUMNS = 64  # a narrower MMA takes longer to read its left operand than to multiply
_PER_WARP = ("if", "for", "load", "arrive", "wait")


def with_narrow_dots(kernel: ir.Kernel, cores: mma.TensorCores) -> mma.TensorCores:
    """The cores, told which shapes of results are not to be shared out."""
    if not isinstance(cores, mma.WarpgroupCores):
        return cores
    users, narrow = ir.users_of(kernel.body), set[ir.Op]()
    for loop in (op for op in kernel.body.walk() if op.name == "parallel"):
        dots = [op for op in loop.walk() if op.name == "dot"]
        warps = kernel.options.warps or choose_warps(loop, cores)
        if len(dots) < 2 or not all(cores.supports(dot, warps) for dot in dots):
            continue
        for family in families_of(dots, loop, users):
            split = cores.split(next(iter(family)).shape, warps)
            if (
                split.column_groups > 1
                and split.width < _FULL_RATE_COLUMNS
                and _is_left_operand(family, users)
            ):
                narrow.update(dot for dot in dots if dot.result in family)
    others = {op.result.shape for op in kernel.body.walk() if op.name in ("dot", "mma") and op not in narrow}
    return replace(cores, replicated=frozenset({dot.result.shape for dot in narrow} - others))


def _is_left_operand(family: Family, users: Users) -> bool:
    """Whether the tiles end in the block of their dots, as 16-bit left operands or in reductions of rows."""
    ends = [(x, op) for x in family for op in users[x] if family.isdisjoint(op.results)]
    lefts = [op for x, op in ends if op.name == "dot" and x is op.operands[0] and x.dtype.itemsize == 2]
    rows = [op for _, op in ends if op.name == "reduce" and op.attrs["axis"]]
    blocks = {x.block for x in family if x.made_by("dot")} | {op.result.block for op in lefts}
    return bool(lefts) and len(lefts) + len(rows) == len(ends) and len(blocks) == 1


def assign_lead_warpgroup(plan: LaunchPlan) -> None:
    for role in plan.roles:
        for block in [block for op in role.walk() for block in op.blocks]:
            running: list[ir.Op] = []
            for op in list(block.ops):
                if op not in block.ops:  # a branch has taken it
                    continue
                if op.name == "mma":
                    running.append(op)
                elif op.name == "mma_wait" and not op.attrs["pending"]:
                    _enclose(plan, role.attrs["warps"], block, running, op)
                    running = []
                elif any(inner.name in ("mma", "mma_wait") for inner in op.walk()):
                    running = [op]  # some may be running, and warps that skip one would miscount them


def _enclose(plan: LaunchPlan, warps: int, block: ir.Block, mmas: list[ir.Op], wait: ir.Op) -> None:
    """Puts a branch in place of narrow MMAs, their wait, and as much of what follows as it can hold."""

    def replicas(op: ir.Op) -> int:
        return plan.chip.tensor_cores.split(op.result.shape, warps).replicas if op.name == "mma" else 1

    if len(counts := set(map(replicas, mmas))) != 1 or counts == {1}:
        return
    at = block.ops.index(wait)
    before, inside = [op for op in block.ops[:at] if op not in mmas], [*mmas, wait]
    for op in block.ops[at + 1 :]:
        is_scalar_work = not plan.layouts.keys() & op.defined() and (op.name == "advance" or _is_pure(op))
        if is_scalar_work and _reads([op]).isdisjoint(x for other in inside for x in other.results):
            before.append(op)
        elif _can_diverge(op, plan) and replicas(op) == 1 and not op.attrs.get("pending"):
            inside.append(op)
            if op.name == "mma_wait":
                break
        else:
            break
    if inside[-1].name != "mma_wait":  # no running MMA may leave a branch
        inside = inside[
            : next((i for i, op in enumerate(inside) if op.name == "mma" and op not in mmas), None)
        ]
    after = [op for op in block.ops[at + 1 :] if op not in before and op not in inside]
    wanted = _reads(after).union(block.yields)
    section = _Section(plan, inside, len(mmas) + 1, max(counts))
    block.ops = [
        *before,
        *section.branch([x for op in inside for x in op.results if x in wanted], warps),
        *after,
    ]


def _reads(ops: Iterable[ir.Op]) -> set[ir.Value]:
    return {x for op in ops for inner in op.walk() for x in inner.inputs()}


def _is_pure(op: ir.Op) -> bool:
    return all(inner.name == "if" or is_pure(inner.name) for inner in op.walk())


def _can_diverge(op: ir.Op, plan: LaunchPlan) -> bool:
    """Whether it needs no barrier, and a branch can hand on its results."""
    is_own = all(
        (is_pure(x.name) or x.name in _PER_WARP or "acquired" in x.attrs) and x not in plan.scratch
        for x in op.walk()
    )
    return op.name in ("mma", "mma_wait") or (is_own and all(x in plan.layouts for x in op.results))


class _Section:
    """The lead warpgroup does all of `ops`. The others skip the first `count`, and the arithmetic on their
    results in tiles that each warpgroup holds whole.

    What they need of that comes through shared memory, while the lead warpgroup's own wide MMA runs.
    """

    def __init__(self, plan: LaunchPlan, ops: list[ir.Op], count: int, replicas: int) -> None:
        self._plan, self._ops, self._replicas, self._b = plan, ops, replicas, ir.Builder()
        self._b.location = ops[count - 1].location
        self._skipped = ops[:count]
        self._made = {x for op in self._skipped for x in op.results}
        for op in ops[count:]:
            if _is_pure(op) and self._is_alike(op) and _reads([op]) & self._made:
                self._skipped.append(op)
                self._made.update(op.results)

    def _is_alike(self, op: ir.Op) -> bool:
        """Whether each warpgroup holds all of the operation's tiles."""
        outermost = [self._plan.layouts[x].threads[-1] for x in op.defined() if x in self._plan.layouts]
        return all(mode.axis is None and mode.size % self._replicas == 0 for mode in outermost)

    def branch(self, results: list[ir.Value], warps: int) -> list[ir.Op]:
        """`results` keep their users, and become the branch's."""
        b, plan, boolean = self._b, self._plan, ir.tile_type(ir.dtypes.bool_)
        condition = b.add("is_lead_warp", [], [boolean], warps=warps // self._replicas).result
        shared = self._shared_work(results)
        needed = _reads(shared).union(results) & self._made
        handed = [x for op in self._ops for x in op.results if x in needed]
        views = {x: b.view(ir.View.whole(b.shared(x.dtype, x.shape, "transfer"))) for x in handed}
        plan.transfers |= {ir.View.of(view).base: condition.definition for view in views.values()}
        stores = [ir.Op("store", [view, x], location=b.location) for x, view in views.items()]
        loads = [ir.Op("load", [view], [x], location=b.location) for x, view in views.items()]
        plan.layouts |= {
            op: plan.layouts[x] for ops in (stores, loads) for x, op in zip(views, ops, strict=True)
        }
        halves = [x for x in handed if x.dtype.is_float and x.dtype.itemsize == 2]
        plan.packed.update(x for x in halves if plan.layouts[x].count % 2 == 0)
        # The first barrier keeps the stores after the previous loads.
        barrier = ir.Op("barrier", [], location=b.location)
        end = len(self._ops) - (self._ops[-1] in shared and self._ops[-1].name == "mma_wait")
        lead = [*self._ops[:end], barrier, *stores, barrier, *self._ops[end:]]
        # The others first do all that the lead warpgroup, or the producer, might be waiting for.
        later, unknown = list[ir.Op](), set(self._made)
        for op in shared:
            if op.name in ("mma", "mma_wait") or _reads([op]) & unknown:
                later.append(op)
                unknown.update(op.results)
        others = [*(op for op in shared if op not in later), barrier, barrier, *loads, *later]
        blocks = [self._copy(ir.Block(ops=ops, yields=results), {}) for ops in (lead, others)]
        branch = ir.Op("if", [condition], results, blocks=blocks, location=b.location)
        for x in results:
            x.op = branch
        return [*b.root.ops, branch]

    def _shared_work(self, results: list[ir.Value]) -> list[ir.Op]:
        """What every warpgroup must do."""
        ops, needed = list[ir.Op](), set(results)
        for op in reversed(self._ops):
            if op not in self._skipped and (not op.results or not needed.isdisjoint(op.results)):
                ops.insert(0, op)
                needed |= _reads([op])
        return ops

    def _copy(self, block: ir.Block, copies: dict[ir.Value, ir.Value]) -> ir.Block:
        """With the plan's entries."""
        plan, new = self._plan, ir.Block()

        def fresh(x: ir.Value, op: ir.Op | None) -> ir.Value:
            copy = copies[x] = ir.Value(x.type, x.facts, x.name)
            copy.op, copy.block, copy.host = op, new, x.host
            plan.layouts |= {copy: plan.layouts[x]} if x in plan.layouts else {}
            for table in (plan.rematerialized, plan.packed):
                table.update([copy] if x in table else [])
            return copy

        new.args = [fresh(x, None) for x in block.args]
        for op in block.ops:
            operands, blocks = (
                [copies.get(x, x) for x in op.operands],
                [self._copy(x, copies) for x in op.blocks],
            )
            new.ops.append(copy := ir.Op(op.name, operands, [], dict(op.attrs), blocks, op.location))
            copy.results = [fresh(x, copy) for x in op.results]
            plan.layouts |= {copy: plan.layouts[op]} if op in plan.layouts else {}
            plan.routes |= {copy: plan.routes[op]} if op in plan.routes else {}
        new.yields = [copies.get(x, x) for x in block.yields]
        return new
