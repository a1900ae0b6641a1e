"""Expands sorts into networks of exchanges between elements whose indices differ in one bit."""

from __future__ import annotations

from tilewright import ir
from tilewright.passes.expand.lower_topk import Selection
from tilewright.passes.layout.cluster_tiles import all_warps


def expand_sorts(kernel: ir.Kernel) -> ir.Kernel:
    return _Expander().run(kernel)


class _Expander(ir.Rewriter):
    _warps = 1  # of the role that is being copied

    def visit(self, op: ir.Op) -> None:
        if op.name == "sort":
            x, extent = self.all(op.operands)
            self.bind(op.results, Selection(self.b, op, x, extent, self._warps).expand())
        else:
            self._warps = all_warps(op) if op.name == "role" else self._warps
            self.copy(op)
