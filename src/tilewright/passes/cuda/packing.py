"""Chooses the tiles of 16-bit floats that are held, and computed, two to a register."""

from __future__ import annotations

from tilewright import ir
from tilewright.passes.expand.lower_dot import is_narrowed
from tilewright.passes.layout.plan import LaunchPlan


def pack_halves(plan: LaunchPlan) -> None:
    for role in plan.roles:
        # An MMA takes pairs, and packing them just before it would keep the tensor cores waiting.
        operands = ir.flowing_into([op.operands[0] for op in role.walk() if op.name == "mma"], role)
        # In a loop with MMAs registers are scarce, and `ptxas` would not pack what the loop carries.
        loops = [op for op in role.walk() if op.name in ("for", "while")]
        loops = [op for op in loops if any(x.name == "mma" for x in op.walk())]
        carried = ir.flowing_into([x for loop in loops for x in loop.results], role)
        # The end of K is masked in a rare branch, which a packed tile enters with no copy.
        masks = [
            op for op in role.walk() if op.name == "mask" and ir.is_const(op.operands[1], 0) and operands
        ]
        masked = {x for op in masks for x in (op.operands[0], op.result) if is_narrowed(op.operands[0])}
        halves = {
            x for x in operands | carried | masked if x.is_tile and x.dtype.is_float and x.dtype.itemsize == 2
        }
        plan.packed |= {x for x in halves if x in plan.layouts and plan.layouts[x].count % 2 == 0}
        plan.half2 |= halves & operands
