"""Makes `any` over a whole tile one vote, in place of rounds of shuffles and a trip through shared memory."""

from __future__ import annotations

from tilewright import ir
from tilewright.passes.layout.cluster_tiles import blocks_of
from tilewright.passes.layout.plan import LaunchPlan


def find_votes(plan: LaunchPlan) -> None:
    """Marks the reductions, one for each axis, that lead from booleans to whether any of them is true."""
    for role in (role for role in plan.roles if blocks_of(role) == 1):
        users = ir.users_of(role.body)
        for last in (op for op in role.walk() if op.name == "reduce" and op.result.type.size == 1):
            chain = [last]
            while (inner := chain[-1].operands[0].made_by("reduce")) and users[inner.result] == chain[-1:]:
                chain.append(inner)
            # Others may count on the barrier of a reduction between warps, which only the last one keeps.
            if _is_any(chain) and not any(op in plan.scratch for op in chain[1:]):
                for op in chain:
                    op.attrs["vote"] = True


def _is_any(chain: list[ir.Op]) -> bool:
    cast = chain[-1].operands[0].made_by("cast")
    if not cast or cast.operands[0].dtype is not ir.dtypes.bool_ or cast.result.dtype is not ir.dtypes.int32:
        return False
    # The maximum of no elements is not 0.
    return all(op.attrs["kind"] == "max" and op.operands[1].facts.low > 0 for op in chain)
