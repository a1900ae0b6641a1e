"""`any` over a whole tile as one vote, in place of rounds of shuffles and a trip through shared memory."""

from __future__ import annotations

from tilewright import ir
from tilewright.backends.cuda import cluster_tiles
from tilewright.backends.cuda.role import Role, Rule
from tilewright.backends.expressions import bare
from tilewright.backends.simt.reductions import Reduction
from tilewright.passes.target import WARP


def find(role: Role) -> set[ir.Op]:
    """The reductions, one for each axis, that lead from booleans to whether any of them is true."""
    found: set[ir.Op] = set()
    for last in role.op.walk() if role.blocks == 1 else ():
        if last.name != "reduce" or last.result.type.size > 1:
            continue
        chain = [last]
        while (inner := chain[-1].operands[0].made_by("reduce")) and role.users[inner.result] == chain[-1:]:
            chain.append(inner)
        cast = chain[-1].operands[0].made_by("cast")
        is_any = cast and cast.operands[0].dtype is ir.dtypes.bool_ and cast.result.dtype is ir.dtypes.int32
        # The greatest of no elements is not 0; and others may count on the barrier of one between warps.
        is_plain = all(op.attrs["kind"] == "max" and op.operands[1].facts.low > 0 for op in chain)
        if is_any and is_plain and not any(op in role.plan.placement.scratch for op in chain[1:]):
            found.update(chain)
    return found


class _Vote(Reduction):
    """Until the vote, only the lowest bit of a partial result counts."""

    role: Role

    def _fold(self, register: str, other: str) -> str:
        return f"{self.name}[{bare(register)}] |= {other};"

    def write(self) -> None:
        self._fold_own()
        if any(user in self.role.votes for user in self.role.users[self.value]):
            return
        role, mine = self.role, f"{self.name}[0] & 1"
        if self.op in role.plan.placement.scratch:
            mine = f"in_any_thread({mine}, {role.barrier_id}, {WARP * role.warps})"
        # Even after a vote of the whole role, this tells the assembler that the warp agrees.
        role.line(f"{self.name}[0] = in_any_lane({mine});")


def _reduce(role: Role, op: ir.Op) -> None:
    if op in role.votes:
        _Vote(role, op).write()
    else:
        cluster_tiles.RULES["reduce"](role, op)


RULES: dict[str, Rule] = {"reduce": _reduce}
