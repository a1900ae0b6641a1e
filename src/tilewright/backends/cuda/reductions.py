"""CUDA's own reductions: votes, and those of a role whose warps lie in all the blocks of a cluster.

In the latter each warp sends its partial result to every block, where an event counts the bytes. So nobody
reads another block's memory, and a block may leave as soon as it has heard from the others.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ir
from tilewright.backends.cuda.role import Role, Rule
from tilewright.backends.expressions import C_TYPES, bare, guarded, times
from tilewright.backends.simt import control
from tilewright.backends.simt.reductions import Reduction
from tilewright.ir.ops import is_pure
from tilewright.passes.layout.cluster_tiles import cluster_reductions
from tilewright.passes.target import WARP

_REACHING_OUT = ("barrier", "shared", "notify", "wait_until")


def write_cluster_role(role: Role, ops: Sequence[ir.Op]) -> None:
    """No block may touch another before that has started. It finds out late, with its loads under way."""
    for first, op in enumerate(ops):  # noqa: B007
        if any(inner.name in _REACHING_OUT for inner in op.walk()):
            break
    else:
        return control.write_ops(role, ops)
    if reductions := cluster_reductions(role.launch, role.plan.scratch):
        role.line(f"u32 {', '.join(f'{_parity(role, op)} = 0' for op in reductions)};")
        with role.only_if("threadIdx.x == 0"):
            for op in reductions:
                role.line(f"mbarrier_init({role.shared_address(op.result, '0')}, 1);")
            role.line("fence_mbarrier_init();")
    role.line("cluster_arrive();")
    control.write_ops(role, ops[:first])
    role.line("cluster_wait();")
    control.write_ops(role, ops[first:])


def _parity(role: Role, reduction: ir.Op) -> str:
    return f"{role.names[reduction.result]}parity"


class _ClusterReduction(Reduction):
    role: Role

    def combine_warps(self) -> None:
        role, partials = self.role, self.role.plan.scratch[self.op]
        event = role.shared_address(self.value, "0")

        def send(i: str) -> str:
            slot = role.shared_address(partials, times(self.slot(i, self.warp), partials.dtype.itemsize))
            word = f"bits_of(({C_TYPES[partials.dtype]}){self.name}[{i}])"
            return guarded(self.present(i), f"send_word({slot}, {word}, {event}, to);")

        role.line(f"if (threadIdx.x == 0) mbarrier_expect({event}, {partials.type.nbytes});")
        receivers = f"for (int to = {self.lane}; to < {role.blocks}; to += {self.lanes})"
        with role.only_if(*role.is_first_holder(self.source)), role.out.braces(receivers):
            role.for_each(self.layout.count, send)
        role.awaited[self.value] = self._receive
        if not self._is_followed():
            for receive in role.awaited.values():
                receive()
            role.awaited.clear()

    def _receive(self) -> None:
        role, parity = self.role, _parity(self.role, self.op)
        role.line(f"mbarrier_wait({role.shared_address(self.value, '0')}, {parity});")
        role.line(f"{parity} ^= 1;")
        self.fold_partials()

    def _is_followed(self) -> bool:
        """Whether another reduction sends before any result is needed, so that both travel at once."""
        role = self.role
        ops = role.op.ops_beside(self.op)
        for op in ops[ops.index(self.op) + 1 :]:
            is_free = is_pure(op.name) or op.name in ("shared", "opaque")
            if not is_free or any(x in role.awaited for x in op.operands):
                return False
            if op in role.plan.scratch:
                return op.name == "reduce"
        return False


class _Vote(Reduction):
    """Until the vote, only the lowest bit of a partial result counts."""

    role: Role

    def _fold(self, register: str, other: str) -> str:
        return f"{self.name}[{bare(register)}] |= {other};"

    def write(self) -> None:
        self._fold_own()
        role, mine = self.role, f"{self.name}[0] & 1"
        if any("vote" in user.attrs for user in role.users[self.value]):
            return
        if self.op in role.plan.scratch:
            mine = f"in_any_thread({mine}, {role.barrier_id}, {WARP * role.warps})"
        # Even after a vote of the whole role, this tells `ptxas` that the warp agrees.
        role.line(f"{self.name}[0] = in_any_lane({mine});")


def _reduce(role: Role, op: ir.Op) -> None:
    kind = _Vote if "vote" in op.attrs else _ClusterReduction if role.blocks > 1 else Reduction
    kind(role, op).write()


RULES: dict[str, Rule] = {"reduce": _reduce}
