"""Making tiles, transposing them and joining them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from tilewright import ir
from tilewright.ir import dtypes
from tilewright.language import arithmetic, indexing
from tilewright.language.arrays import (
    Array,
    Axes,
    Operand,
    Tensor,
    Tile,
    as_index,
    as_tile,
    check_size,
    constant_int,
    describe,
    is_view,
    normal_axes,
    normal_axis,
    scalar,
)
from tilewright.language.context import builder, current, fail
from tilewright.language.extents import Line, fit, lines_of, match, trimmed
from tilewright.language.loops import Span

ShapeLike = int | Span | Sequence[int | Span]


def line_of(length: object) -> Line:
    """The axis that an entry of a shape asks for."""
    if isinstance(length, Span):
        return length.capacity, length.extent
    extent = as_index(length, "the length of an axis")
    current().demand(builder().apply("ge", extent, 0), "an axis cannot have the negative length ", extent)
    return current().capacity(extent), ir.as_value(extent)


def _lines(shape: ShapeLike) -> list[Line]:
    lines = [line_of(length) for length in (shape if isinstance(shape, tuple | list) else [shape])]
    check_size(tuple(size for size, _ in lines))
    return lines


def full(shape: ShapeLike, value: Operand, dtype: ir.DType | None = None) -> Tile:
    """A tile filled with `value`. A span in the shape gives an axis that is clipped as the span is."""
    tile = as_tile(value)
    if dtype is None:
        dtype = dtypes.float32 if tile.weak and tile.dtype.is_float else tile.dtype
    return broadcast_to(tile.astype(dtype), shape)


def zeros(shape: ShapeLike, dtype: ir.DType = dtypes.float32) -> Tile:
    """A tile of zeros; see `full`."""
    return full(shape, 0, dtype)


def ones(shape: ShapeLike, dtype: ir.DType = dtypes.float32) -> Tile:
    """A tile of ones; see `full`."""
    return full(shape, 1, dtype)


def zeros_like(x: Array, dtype: ir.DType | None = None) -> Tile:
    """Zeros in the shape of `x`."""
    tile = as_tile(x)
    return fit(as_tile(0).astype(dtype or tile.dtype), tile.value.shape, tile.extents)


def broadcast_to(x: Operand, shape: ShapeLike) -> Tile:
    """`x` repeated to fill `shape`."""
    lines = _lines(shape)
    return fit(as_tile(x), tuple(size for size, _ in lines), [extent for _, extent in lines])


def arange(start: int, stop: int | None = None, step: int = 1, dtype: ir.DType = dtypes.int64) -> Tile:
    """The integers of `range(start, stop, step)` as a tile."""
    b, stride = builder(), constant_int(step, "the step of arange")
    first, last = (as_index(x, "a bound of arange") for x in ((0, start) if stop is None else (start, stop)))
    if stride == 0:
        fail("the step of arange must not be zero")
    length = b.difference(*((last, first) if stride > 0 else (first, last)))
    capacity, extent = line_of(scalar(b.apply("max", b.ceil_div(length, abs(stride)), 0)))
    values = b.apply("add", b.apply("mul", b.iota((capacity,), 0), stride), first)
    return Tile(values, [extent]).astype(dtype)


def transpose(x: Array, axes: Sequence[int] | None = None) -> Any:
    """`x` with its axes in the given order, or reversed. A view stays a view."""
    order = tuple(reversed(range(x.ndim)) if axes is None else (normal_axis(a, x.ndim) for a in axes))
    if sorted(order) != list(range(x.ndim)):
        fail(f"{axes} is not an order of the axes of {describe(x)}")
    if isinstance(x, Tensor):
        return replace(x, dimensions=tuple(x.dimensions[i] for i in order))
    tile = as_tile(x)
    if order != tuple(range(x.ndim)):
        type = ir.tile_type(tile.dtype, tuple(tile.value.shape[i] for i in order))
        value = builder().emit("transpose", [tile.value], type, order=order)
        tile = Tile(value, [tile.extents[i] for i in order])
    tile.stands_for_view = is_view(x)
    return tile


def flip(x: Operand, axis: Axes = None) -> Any:
    """`x` in reverse order along these axes, or along all. A view stays a view."""
    x = x if isinstance(x, Array) else as_tile(x)
    axes = normal_axes(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if i in axes else None) for i in range(x.ndim))] if axes else x


def concatenate(arrays: Sequence[Array], axis: int = 0) -> Tile:
    """The arrays, one after another along `axis`."""
    b, tiles = builder(), [as_tile(x) for x in arrays]
    if not tiles:
        fail("there is nothing to concatenate")
    axis, dtype = normal_axis(axis, tiles[0].ndim), arithmetic.result_type(tiles)
    if any(tile.ndim != tiles[0].ndim for tile in tiles):
        fail(f"cannot concatenate {' and '.join(map(describe, tiles))} along axis {axis}")
    lines = [
        (sum(size for size, _ in column), ir.as_value(0))
        if i == axis
        else reduce(partial(match, tiles=tiles), column)
        for i, column in enumerate(zip(*map(lines_of, tiles), strict=True))
    ]
    shape, extents = tuple(size for size, _ in lines), [extent for _, extent in lines]
    whole = ir.View.whole(b.scratch(dtype, shape, "joined"))
    for tile in tiles:
        value = b.cast(trimmed(tile.value, shape), dtype)
        starts = tuple(extents[axis] if i == axis else ir.Const(0) for i in range(tile.ndim))
        lengths = (*extents[:axis], tile.extents[axis], *extents[axis + 1 :])
        b.store(replace(whole, starts=starts, shape=value.shape, extents=lengths), value)
        extents[axis] = b.apply("add", extents[axis], tile.extents[axis])
    return indexing.read(replace(whole, extents=tuple(extents)))


def stack(arrays: Sequence[Operand], axis: int = 0) -> Tile:
    """Arrays of one shape, or scalars, side by side along a new axis."""
    tiles = [as_tile(x) for x in arrays]
    if not tiles or any(tile.ndim != tiles[0].ndim for tile in tiles):
        fail(f"cannot stack {' and '.join(map(describe, tiles)) or 'nothing'}")
    for column in zip(*map(lines_of, tiles), strict=True):
        reduce(partial(match, tiles=tiles), column)  # they must not broadcast
    axis, dtype = normal_axis(axis, tiles[0].ndim + 1), arithmetic.result_type(tiles)
    dtype = dtypes.float32 if dtype.is_float and all(tile.weak for tile in tiles) else dtype
    tiles = [tile.astype(dtype) for tile in tiles]
    expand = (*[slice(None)] * axis, None)
    place = arange(len(tiles))[(..., *[None] * (tiles[0].ndim - axis))]
    parts = [tile[expand] if tile.ndim else tile for tile in tiles]
    result = arithmetic.where(place == 0, parts[0], parts[0])
    for i, part in enumerate(parts[1:], 1):
        result = arithmetic.where(place == i, part, result)
    return result
