"""Gives named barriers to the turns that a role's warpgroups take on the tensor cores (ping-pong)."""

from __future__ import annotations

from tilewright import ir
from tilewright.passes.cuda.events import NAMED_BARRIERS
from tilewright.passes.layout.plan import LaunchPlan
from tilewright.passes.target import WARPGROUP

TURNS = ("turn_wait", "turn_pass")


def lower_turns(plan: LaunchPlan) -> None:
    """Turns change only the timing, so those that cannot be had are dropped."""
    taken = [op.attrs["named_barrier"][0] for op in plan.launch.walk() if "named_barrier" in op.attrs]
    first = max([len(plan.roles), *taken]) + 1
    for role in plan.roles:
        turns = {op for op in role.walk() if op.name in TURNS}
        end = first + role.attrs["warps"] // WARPGROUP
        # A named barrier cannot time out, as debug mode's waits must.
        if plan.debug or end > NAMED_BARRIERS or _meets_within_turn(role, turns, plan):
            for block in (block for op in role.walk() for block in op.blocks):
                block.ops = [op for op in block.ops if op not in turns]
        elif turns:
            for op in turns:
                op.attrs["first_barrier"] = first
            first = end


def _meets_within_turn(role: ir.Op, turns: set[ir.Op], plan: LaunchPlan) -> bool:
    """The warpgroup whose turn it is would then wait for ever for the next, which waits for its turn."""
    has_turn, own = False, {op.operands[0] for op in role.walk() if op.name == "arrive"}
    for op in role.walk():
        has_turn = op.name == "turn_wait" if op in turns else has_turn
        is_mutual = op.name == "barrier" or (op.name == "wait" and op.operands[0] in own)
        if has_turn and (is_mutual or op in plan.scratch or "vote" in op.attrs):
            return True
    return False
