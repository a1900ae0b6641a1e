"""Decides how late each asynchronous MMA is waited for, from where its result is used.

Only an MMA whose operands are in stages runs on by itself. Registers and scratch arrays are reused as soon as
the operation that last names them is over, but a stage is kept until it is released.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright import ir
from tilewright.ir.ops import is_pure
from tilewright.passes.expand.lower_dot import DotLowering
from tilewright.passes.remarks import Miss, Misses
from tilewright.passes.schedule.buffers import BufferGroup
from tilewright.passes.schedule.dependences import has_direction
from tilewright.passes.schedule.load_plan import LoadPlan
from tilewright.passes.target import WARP

_OTHER_REGISTERS = 24  # for indices, addresses and each row's statistics
Depths = Mapping[BufferGroup, int]


@dataclass(frozen=True, eq=False)
class Accumulation:
    """Only the next iteration's dots use the results, so each iteration's run on while those are started."""

    dots: list[ir.Op]
    groups: list[BufferGroup]  # that they read, whose stages are therefore released one iteration late


@dataclass(frozen=True, eq=False)
class Skew:
    """In `acc = f(acc) + g(a @ b) @ c` the tensor cores idle while `g` is computed. But nothing needs the
    second dot until the next iteration's `f`, so it starts beside that iteration's first, and runs
    during `g`.
    """

    loop: ir.Op
    dot: ir.Op  # the dot that runs late
    leader: ir.Op  # the dot after which it starts
    group: BufferGroup  # of its right operand
    slot: int  # of its accumulator among the loop's carried values, counted from the end
    late: list[ir.Op]  # what must wait until it has finished


Overlap = Accumulation | Skew | Miss


def overlap_of(loop: ir.Op, plan: LoadPlan, depths: Depths, registers: int) -> Overlap:
    """How the MMAs of one iteration run on into the next. `registers` is a thread's budget."""
    dots = [op for op in loop.walk() if op.name == "dot"]
    if any(depth == 1 for group, depth in depths.items() if group.block is loop.body):
        return Miss("With one stage, an MMA must finish before the next copy can start.")
    if not has_direction(loop):
        return Miss("The sign of the loop's step is not known.", "Count upwards, and compute the index.")
    if not all(dot in loop.body.ops for dot in dots):
        return Miss(
            "A dot is inside an inner loop, or inside a branch that is not all of an iteration's work.",
            "Give each branch a loop of its own.",
        )
    accumulation = _accumulation(loop, dots, plan)
    if isinstance(accumulation, Accumulation) or len(dots) < 2:
        return accumulation
    skew = _skew(loop, dots, plan, depths, registers)
    if isinstance(skew, Skew):
        lowering = DotLowering(ir.Rewriter(), ir.Block(), plan.warps, plan.cores, Misses())
        return lowering.why_not_in_registers(skew.dot) or skew
    # A skew is for dots that feed each other, so only there is its reason the telling one.
    is_chain = any(plan.cores.in_accumulator_layout(dot.operands[0]) for dot in dots)
    return skew if is_chain else accumulation


def unawaited_dots(plan: LoadPlan) -> set[ir.Op]:
    """The dots whose block reaches its next dot before anything needs them. That one's wait serves both."""
    found: set[ir.Op] = set()
    for block in dict.fromkeys(plan.graph.parents[op][1] for op in plan.loop.walk() if op.name == "dot"):
        running: list[ir.Op] = []
        for op in block.ops:
            is_mma = op.name == "dot" and plan.cores.supports(op, plan.warps)
            results = [dot.result for dot in running]
            # An MMA can add to a running one's result only in place, so nothing else may need that.
            chains = is_mma and all(plan.graph.users[x] == [op] for x in op.operands[3:] if x in results)
            if op.blocks or any(x in results for x in (op.operands[:3] if chains else op.operands)):
                running = []
            if op.name == "dot":
                found.update(running if is_mma else ())
                running = [*running, op] if not _why_no_stage(op, plan) else []
    return found


def _why_no_stage(dot: ir.Op, plan: LoadPlan) -> Miss | None:
    for side, name in enumerate(("left", "right")):
        if not any((dot, side) in group.operands for group in plan.groups):
            return Miss(
                f"The {name} operand of the dot at {dot.location} is loaded "
                "synchronously or computed, so it has no stage to wait in."
            )
    return None


def _accumulation(loop: ir.Op, dots: list[ir.Op], plan: LoadPlan) -> Accumulation | Miss:
    if miss := next(filter(None, (_why_no_stage(dot, plan) for dot in dots)), None):
        return miss
    accumulating, users = [], plan.graph.users
    for _, (_, following), value in ir.carried(loop):
        chain = []
        while value and len(users[value]) == 1 and (user := users[value][0]) in dots:
            if user.operands[3:] != [value]:
                break
            chain.append(user)
            value = user.result
        accumulating += chain if value is following and users[following] == [loop] else []
    if (needed := next((dot for dot in dots if dot not in accumulating), None)) is None:
        return Accumulation(dots, [x for x in plan.groups if x.block is loop.body and x.operands])
    if needed.operands[0].dtype.is_float and needed.operands[0].dtype.itemsize == 1:
        return Miss("Each dot of 8-bit floats is added outside the tensor cores, which keep too few bits.")
    return Miss(
        f"The dot at {needed.location} does more than accumulate: each iteration needs its result.",
        "If the maths allows, write only `acc += a @ b` in the loop, and do the rest after it.",
    )


def _skew(loop: ir.Op, dots: list[ir.Op], plan: LoadPlan, depths: Depths, registers: int) -> Skew | Miss:
    users, body, (*_, leader, dot) = plan.graph.users, loop.body, dots
    if not all(plan.cores.supports(dot, plan.warps) for dot in dots):
        return Miss("One of its dots does not become an MMA; see the remark on that.")
    own = [(group, use) for group in plan.groups for use in group.uses if use.at is dot]
    if [use.operand for _, use in own] != [(dot, 1)] or own[0][0].block is not body:
        return Miss(
            f"The last dot, at {dot.location}, can run late only if its right operand is an asynchronous "
            "load of the same iteration, and its left one is computed."
        )
    group = own[0][0]
    if group.first is not dot and depths[group] < 3:
        return Miss(
            f"To run the last dot late would hold two stages of its operand, and there are {depths[group]}.",
            "Use a smaller step for this loop.",
        )
    is_needed = Miss(
        f"The last dot, at {dot.location}, cannot run late, since its sum is needed too soon.",
        "End the iteration with `acc = acc * alpha + p @ v`, and do the rest after the loop.",
    )
    if users[dot.result] != [loop] or not dot.operands[3:]:
        return is_needed

    slot = body.yields.index(dot.result) - len(body.yields)
    waiting, late = {body.args[slot]}, []
    reading = {use.at for group in plan.groups for use in group.uses}
    for op in body.ops:
        reads_it = any(x in waiting for inner in op.walk() for x in inner.inputs())
        # The running dot still reads the registers that the next left operand will take.
        narrows = op.name == "cast" and op.result is dot.operands[0] and users[op.result] == [dot]
        if op is not dot and (reads_it or narrows):
            if op in dots or op in reading or not is_pure(op.name) or not op.results[0].is_tile:
                return is_needed
            if reads_it and dot.operands[0] in op.results:  # nothing would be left to overlap
                return is_needed
            late.append(op)
            waiting.update(op.results)
    if body.args[slot] in body.yields:
        return is_needed

    in_rings = {op for buffer in plan.buffers for op in buffer.replaced}
    tiles = [leader.result, dot.operands[0], *(x for x in body.args if x.is_tile and x.shape[-1] > 1)]
    tiles += [op.result for op in loop.walk() if op.name == "load" and op not in in_rings]
    words = sum(x.type.nbytes for x in tiles) // (4 * WARP * plan.warps)
    if words + _OTHER_REGISTERS > registers:
        return Miss(
            f"To run the last dot late would take about {words + _OTHER_REGISTERS} registers a thread, "
            f"and there are {registers}.",
            "Use a smaller step for this loop.",
        )
    return Skew(loop, dot, leader, group, slot, late)
