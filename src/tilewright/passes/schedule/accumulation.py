"""Finds the loops whose dots only add to carried tiles, on whichever path an iteration takes."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright import ir
from tilewright.passes.remarks import Miss
from tilewright.passes.schedule.buffers import BufferGroup
from tilewright.passes.schedule.dependences import DependenceGraph
from tilewright.passes.schedule.load_plan import LoadPlan

_Path = tuple[int, frozenset[BufferGroup]]  # how many dots it has, and the hosts of the rings that they read


@dataclass(frozen=True, eq=False)
class Accumulation:
    """Only the next iteration's dots use the results, so each iteration's run on while those are started."""

    dots: list[ir.Op]
    groups: list[BufferGroup]  # that they read, whose stages are therefore released one iteration late
    pending: int  # the dots of one iteration

    @property
    def rings(self) -> list[BufferGroup]:
        """A group for each ring, of which each iteration takes one stage."""
        return list({group.host or group: group for group in self.groups}.values())


def accumulation_of(loop: ir.Op, dots: list[ir.Op], plan: LoadPlan) -> Accumulation | Miss:
    groups = [x for x in plan.groups if x.operands and plan.graph.is_inside(x.first, loop.body)]
    if any(plan.graph.loop_around(dot) is not loop for dot in dots) or not (path := _path(loop.body, groups)):
        return Miss(
            "A dot is inside an inner loop, or the sides of a branch differ in the shapes of their dots.",
            "Give each branch a loop of its own.",
        )
    for dot, side in ((dot, side) for dot in dots for side in (0, 1)):
        if not plan.has_stage(dot, side):
            return Miss(
                f"The {('left', 'right')[side]} operand of the dot at {dot.location} is loaded "
                "synchronously or computed, so it has no stage to wait in."
            )
    accumulating = [
        dot
        for _, (_, following), arg in ir.carried(loop)
        if arg
        for dot in _chain(arg, following, loop.body, plan.graph)
    ]
    if (needed := next((dot for dot in dots if dot not in accumulating), None)) is None:
        return Accumulation(dots, groups, path[0])
    if needed.operands[0].dtype.is_float and needed.operands[0].dtype.itemsize == 1:
        return Miss("Each dot of 8-bit floats is added outside the tensor cores, which keep too few bits.")
    return Miss(
        f"The dot at {needed.location} does more than accumulate: each iteration needs its result.",
        "If the maths allows, write only `acc += a @ b` in the loop, and do the rest after it.",
    )


def _path(block: ir.Block, groups: list[BufferGroup]) -> _Path | None:
    """None unless all paths through the block are alike."""
    count = sum(op.name == "dot" for op in block.ops)
    hosts = [group.host or group for group in groups if group.block is block]
    for branch in (op for op in block.ops if op.name == "if"):
        one, other = (_path(side, groups) for side in branch.blocks)
        if one is None or one != other:
            return None
        count, hosts = count + one[0], [*hosts, *one[1]]
    return (count, frozenset(hosts)) if len(hosts) == len(set(hosts)) else None


def _chain(value: ir.Value, end: ir.Value, block: ir.Block, graph: DependenceGraph) -> list[ir.Op]:
    """The dots of a block that lead from `value` to the `end` that it yields, if nothing else reads them."""
    dots: list[ir.Op] = []
    while users := [op for op in graph.users[value] if graph.is_inside(op, block)]:
        op, *others = {graph.holder(user, block) for user in users}
        if value in block.yields or others:
            return []
        if op.name == "dot" and len(users) == 1 and op.operands[3:] == [value]:
            value, found = op.result, [op]
        else:
            value, found = _through_branch(value, op, graph)
        if not found:
            return []
        dots += found
    return dots if value is end and block.yields.count(end) == 1 else []


def _through_branch(value: ir.Value, op: ir.Op, graph: DependenceGraph) -> tuple[ir.Value, list[ir.Op]]:
    """The result of an `if` that is `value` plus dots on both sides, and those dots."""
    for result, ends, _ in ir.carried(op) if op.name == "if" else ():
        one, other = (_chain(value, end, side, graph) for side, end in zip(op.blocks, ends, strict=True))
        if one and other:
            return result, [*one, *other]
    return value, []
