"""Removes the loops that take exactly one step, so that passes over a short row read it only once.

The builder then merges the arithmetic that the passes have in common, as it would in one that holds its row.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.ir.ops import OPS


def merge_single_steps(kernel: ir.Kernel) -> ir.Kernel:
    return _Merger().run(kernel)


class _Merger(ir.Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self._loaded: dict[tuple[ir.Block, ir.Value], ir.Value] = {}  # views, since anything was written

    def visit(self, op: ir.Op) -> None:
        if op.name == "for" and self._is_one_step(op):
            self.bind(op.body.args, self.all([op.operands[0], *op.operands[3:]]))
            self.visit_all(op.body.ops)
            self.bind(op.results, self.all(op.body.yields))
        elif op.name == "load" and not op.attrs:
            if (key := (self.b.current, self[op.operands[0]])) not in self._loaded:
                self.copy(op)
                self._loaded[key] = self[op.result]
            self.bind(op.results, [self._loaded[key]])
        else:
            self.copy(op)
            if any(OPS[x.name].effect == "write" and x.name != "check" for x in op.walk()):
                self._loaded.clear()

    def _is_one_step(self, loop: ir.Op) -> bool:
        bounds = [x.value for x in self.all(loop.operands[:3]) if isinstance(x, ir.Const)]
        return len(bounds) == 3 and bounds[2] != 0 and len(range(*bounds)[:2]) == 1
