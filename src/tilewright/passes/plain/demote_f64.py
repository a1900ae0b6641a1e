"""Python's floats are float64, which Metal lacks. The host keeps that type; the GPU computes in float32."""

from __future__ import annotations

from dataclasses import replace

from tilewright import ir
from tilewright.ir import dtypes


def demote_float64(kernel: ir.Kernel) -> ir.Kernel:
    kernel = ir.Rewriter().run(kernel)  # a copy, whose types can change in place
    for loop in (op for op in kernel.body.walk() if op.name == "parallel"):
        # The only such tensors are the workspaces in which one launch leaves a scalar for the next.
        for value in (*loop.defined(), *ir.tensors_touched([loop])):
            if value.dtype is dtypes.float64:
                value.type = replace(value.type, dtype=dtypes.float32)
    return _Rounder().run(kernel)


class _Rounder(ir.Rewriter):
    """Rounds each float64 that enters a `parallel` loop. The builder lifts that out to the host."""

    _is_on_device = False

    def __getitem__(self, value: ir.Value) -> ir.Value:
        copy = super().__getitem__(value)
        is_rounded = self._is_on_device and copy.is_scalar and copy.dtype is dtypes.float64
        return self.b.cast(copy, dtypes.float32) if is_rounded else copy

    def copy_block(self, owner: ir.Op, block: ir.Block) -> ir.Block:
        was_on_device = self._is_on_device
        self._is_on_device |= owner.name == "parallel"
        copy = super().copy_block(owner, block)
        self._is_on_device = was_on_device
        return copy
