"""How a consumer's warpgroups share the tensor cores and shared memory, in a loop with several dots."""

from __future__ import annotations

from tilewright import ir
from tilewright.passes.expand.lower_dot import DotLowering
from tilewright.passes.remarks import Misses
from tilewright.passes.schedule.load_plan import LoadPlan
from tilewright.passes.schedule.ordering import Order
from tilewright.passes.target import WARP, WARPGROUP

_SPARE_REGISTERS = 40  # the gain is too small to risk a spill


def takes_turns(order: Order, plan: LoadPlan) -> bool:
    """Ping-pong: if each warpgroup issues its MMAs in turn, one's arithmetic runs beside the others' MMAs.

    Warpgroups that exchange tiles meet at barriers, and so cannot drift apart.
    """
    dots = [dot for issue in order.issues for dot in issue.dots]
    lowering = DotLowering(ir.Rewriter(), ir.Block(), plan.warps, plan.cores, Misses())
    are_apart = all(
        plan.has_stage(dot, 1)
        and (plan.has_stage(dot, 0) or not lowering.why_not_in_registers(dot))
        and plan.cores.split(dot.result.shape, plan.warps).column_groups == 1
        for dot in dots
    )
    return plan.warps > WARPGROUP and are_apart and len(order.issues) == 1 < len(dots)


def operands_to_hold(loop: ir.Op, order: Order, plan: LoadPlan, registers: int) -> list[ir.Op]:
    """The dots whose left operand is the same at each step, and fits in the registers that are left.

    From shared memory it would be read again at each step, and for a narrow dot that is half of all reads.
    """
    held, free = [], registers - _SPARE_REGISTERS - order.registers
    for dot in (dot for issue in order.issues for dot in issue.dots):
        left, split = dot.operands[0], plan.cores.split(dot.result.shape, plan.warps)
        is_outer = any((dot, 0) in group.operands and group.block is not loop.body for group in plan.groups)
        is_whole = split.rows == left.shape[0] and left.shape[1] % plan.cores.step(left.dtype) == 0
        words = left.type.nbytes * split.column_groups * split.replicas // (4 * WARP * plan.warps)
        if is_outer and is_whole and left.dtype.itemsize == 2 and words <= free:
            held.append(dot)
            free -= words
    return held
