"""Which accesses may touch the same memory. Tensors of different groups never overlap."""

from __future__ import annotations

from collections.abc import Iterable

from tilewright import ir
from tilewright.ir.signals import tensors_changing


def groups_touched(ops: Iterable[ir.Op], *, written: bool = False) -> set[int]:
    tensors = tensors_changing(ops) if written else ir.tensors_touched(ops)
    return {tensor.definition.attrs["group"] for tensor in tensors}


def walked_axis(view: ir.View, loop: ir.Op) -> int | None:
    """The axis of the view's array along which each iteration of `loop` takes a part of its own."""
    if loop.name != "for":
        return None
    for base, start in enumerate(view.starts):
        moves = [
            (size - 1) * abs(axis.step)
            for axis, size in zip(view.axes, view.shape, strict=True)
            if axis.base == base
        ]
        is_forward = all(axis.step > 0 for axis in view.axes)
        if start is loop.body.args[0] and is_forward and sum(moves) < loop.operands[2].facts.low:
            return base
    return None
