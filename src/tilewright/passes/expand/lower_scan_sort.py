"""Expands scans and sorts into networks of exchanges between elements whose indices differ in one bit."""

from __future__ import annotations

from dataclasses import replace

from tilewright import ir
from tilewright.ir.integers import power_of_two
from tilewright.passes.expand.bitonic import exchange, has_bit
from tilewright.passes.expand.lower_topk import Selection
from tilewright.passes.layout.cluster_tiles import all_warps


def expand_scans_and_sorts(kernel: ir.Kernel) -> ir.Kernel:
    return _Expander().run(kernel)


class _Expander(ir.Rewriter):
    _warps = 1  # of the role that is being copied

    def visit(self, op: ir.Op) -> None:
        if op.name == "scan":
            self.bind(op.results, [self._scan(self[op.operands[0]], op.attrs["kind"], op.attrs["axis"])])
        elif op.name == "sort":
            x, extent = self.all(op.operands)
            self.bind(op.results, Selection(self.b, op, x, extent, self._warps).expand())
        else:
            self._warps = all_warps(op) if op.name == "role" else self._warps
            self.copy(op)

    def _stash(self, x: ir.Value) -> ir.View:
        view = ir.View.whole(self.b.shared(x.dtype, x.shape, "scratch"))
        self.b.store(view, x)
        return view

    def _padded(self, x: ir.Value, axis: int) -> ir.Value:
        """`x` with a power of two as the capacity of `axis`."""
        shape = tuple(power_of_two(n) if i == axis else n for i, n in enumerate(x.shape))
        return x if shape == x.shape else self.b.load(replace(self._stash(x), shape=shape))

    def _cropped(self, x: ir.Value, shape: ir.Shape) -> ir.Value:
        return self.b.emit("slice", [x], ir.tile_type(x.dtype, shape), starts=(0,) * len(shape))

    def _scan(self, x: ir.Value, kind: str, axis: int) -> ir.Value:
        b = self.b
        running = total = self._padded(x, axis)
        for level in range(total.shape[axis].bit_length() - 1):
            other, is_upper = exchange(b, total, axis, 1 << level), has_bit(b, total.shape, axis, 1 << level)
            running = b.apply("select", is_upper, b.apply(kind, other, running), running)
            total = b.apply(kind, total, other)
        return self._cropped(running, x.shape)
