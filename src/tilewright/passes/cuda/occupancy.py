"""Tells `ptxas` how many blocks must fit on an SM, and so how many registers it may use."""

from __future__ import annotations

from tilewright import ir
from tilewright.passes.analysis.resources import registers_at_launch
from tilewright.passes.layout.cluster_tiles import blocks_of
from tilewright.passes.layout.plan import LaunchPlan
from tilewright.passes.target import BLOCK_REGISTERS, WARP, WARPGROUP


def choose_launch_bounds(plan: LaunchPlan) -> None:
    attrs = plan.launch.attrs
    if plan.early:
        _check_reserves(plan.early, plan)
        reserves = {"reserved_registers": plan.early.registers, "reserved_bytes": plan.early.shared_bytes}
        attrs |= {name: amount for name, amount in reserves.items() if amount is not None}
    if len(plan.roles) > 1 or 2 * plan.shared_bytes > plan.chip.shared_bytes:
        attrs.setdefault("min_blocks", 1)  # alone on its SM, a block may have all the registers
    elif any(_needs_two_blocks(role, plan) for role in plan.roles):
        attrs["min_blocks"] = 2


def _needs_two_blocks(role: ir.Op, plan: LaunchPlan) -> bool:
    """Whether a role that a cluster shares needs two blocks on an SM, so that one loads while one reduces.

    Left alone, `ptxas` hoists late loads until they fill the registers. Given a limit, it uses all of that.
    """
    if blocks_of(role) == 1:
        return False
    limit: int = BLOCK_REGISTERS // (2 * WARP * role.attrs["warps"])
    tiles = [x for op in role.walk() for x in op.results if x in plan.layouts]
    words = {x: plan.layouts[x].count * x.dtype.itemsize // 4 for x in tiles}
    return 2 * max(words.values(), default=0) <= limit <= sum(words[x] for x in tiles if x.made_by("load"))


def _check_reserves(start: ir.EarlyStart, plan: LaunchPlan) -> None:
    roles, chip, location = plan.roles, plan.chip, plan.launch.location
    if (start.shared_bytes or 0) > chip.shared_bytes:
        raise ir.CompileError(
            f"tw.start_early asks for {start.shared_bytes:,} shared bytes; "
            f"a block on {chip.name} has {chip.shared_bytes:,}",
            location,
        )
    if start.registers is None:
        return
    if sum(role.attrs["warps"] for role in roles) % WARPGROUP or any(x.attrs["registers"] for x in roles):
        message = "to reserve registers, a block needs a multiple of 4 warps, and no role with a budget"
        raise ir.CompileError(message, location)
    if start.registers > (most := registers_at_launch(plan.launch)):
        message = f"tw.start_early asks for {start.registers} registers; a thread of this block has {most}"
        raise ir.CompileError(message, location)
