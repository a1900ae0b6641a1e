"""Stores and scatters of only the elements that a mask picks."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilewright import ir
from tilewright.ir import dtypes
from tilewright.language import indexing
from tilewright.language.arrays import Array, Operand, Tensor, Tile, as_tile, describe
from tilewright.language.context import builder, current, fail
from tilewright.language.extents import fit, trimmed


def store(x: Array, index: Any, value: Operand, *, where: Operand) -> None:
    """`x[index] = value`, for the elements that `where` picks. The others' indices may be anything.

    `value` and `where` broadcast to the shape of `x[index]`. What is not picked is neither read nor written.
    """
    if not isinstance(x, Tensor):
        hint = "To change part of a tile, use tw.where."
        fail(f"tw.store writes to a tensor or a view of one, not to {describe(x)}", hint=hint)
    b, mask, unchecked = builder(), as_tile(where), list[tuple[ir.Value, ir.Value]]()
    if mask.dtype is not dtypes.bool_:
        fail(f"where= takes booleans, not {describe(mask)}", hint="Compare it, as in where=keep != 0.")
    view = indexing.locate(x, index, unchecked)
    fitted = fit(mask, view.shape, view.extents)
    view = replace(view, shape=fitted.value.shape, extents=fitted.extents)
    view, elements = indexing.conform(view, as_tile(value))
    # It keeps its own axes of length 1, along which accesses stay wide.
    spread = fitted.value.made_by("broadcast")
    picked = trimmed(spread.operands[0] if spread else fitted.value, view.shape)
    for indices, size in unchecked:
        _check(trimmed(indices, view.shape), size, picked, view)
    if picked.is_tile:
        b.store(view.masked(b.cast(b.apply("not", picked), dtypes.int64)), elements)
        return
    with b.when(picked):
        b.store(view, elements)


def _check(index: ir.Value, size: ir.Value, picked: ir.Value, view: ir.View) -> None:
    """Demands that each index that is picked lies on its axis."""
    b, size = builder(), ir.as_value(size)
    if -size.facts.low <= index.facts.low <= index.facts.high < size.facts.low:
        return
    first, message = b.apply("neg", size), f" is out of bounds for an axis of '{view.base.name}' with size "
    high, low = (b.apply("select", picked, index, other) for other in (b.apply("sub", first, 1), size))
    if high.is_tile:
        highs, lows = (Tile(b.broadcast(x, view.shape), view.extents) for x in (high, low))
        high, low = highs.max().value, lows.min().value
    current().demand(b.apply("lt", high, size), "index ", high, message, size)
    current().demand(b.apply("ge", low, first), "index ", low, message, size)
