"""Events at which every lane of a role arrives, and not just one for each warp.

One lane may speak for a warp that has just met, but compute-sanitizer's racecheck credits an arrival only to
the thread that makes it. It does not follow bulk copies or `wgmma`, so their rings keep the short form.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ir
from tilewright.backends.cuda.role import Role
from tilewright.passes.layout.tma_boxes import needs_threads


def find(role: Role, roles: Sequence[Role]) -> set[ir.Value]:
    """The events by which the threads of `role` may hand shared memory over to threads of their block."""
    fills = [op for op in role.op.walk() if op.name == "copy_in" and _is_by_threads(role, op)]
    arrivals = [op for op in role.op.walk() if op.name == "arrive" and not op.attrs["cluster"]]
    if role.is_solo or not (fills or arrivals):
        return set()
    # Copies aside, barriers order a role's accesses among themselves.
    takers = [other for other in roles if (fills or other is not role) and _may_clash(role, other)]
    awaited = {op.operands[0] for other in takers for op in other.op.walk() if op.name == "wait"}
    return awaited & {op.operands[-2] for op in (*fills, *arrivals)}


def _may_clash(one: Role, other: Role) -> bool:
    theirs = _touches(other)
    return any(
        (array, True) in theirs or (writes and (array, False) in theirs) for array, writes in _touches(one)
    )


def _touches(role: Role) -> set[tuple[ir.Value, bool]]:
    """Each shared array that the role's threads touch, and whether they write it."""
    return {
        (view.definition.operands[0], writes)
        for op in role.op.walk()
        for view, writes in ir.accesses(op)
        if ir.View.of(view).is_shared and _is_by_threads(role, op)
    }


def _is_by_threads(role: Role, op: ir.Op) -> bool:
    if op.name == "mma":
        return not role.plan.chip.tensor_cores.is_asynchronous
    return op.name not in ("copy_in", "copy_out") or needs_threads(role.plan.tma_copies.get(op))
