"""Making tiles, and rearranging tiles and views."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from tilewright import ir
from tilewright.ir import dtypes
from tilewright.language import arithmetic, indexing, remaps
from tilewright.language.arrays import (
    Array,
    Dimension,
    Operand,
    Tensor,
    Tile,
    as_index,
    as_tile,
    check_size,
    constant_int,
    describe,
    is_view,
    normal_axis,
    scalar,
    view_of,
)
from tilewright.language.context import builder, current, fail
from tilewright.language.extents import Line, fit, lines_of, match, trimmed
from tilewright.language.loops import Span
from tilewright.language.sizes import bounded

ShapeLike = int | Span | Sequence[int | Span]


def _line(length: object) -> Line:
    if isinstance(length, Span):
        return length.capacity, length.extent
    extent = as_index(length, "the length of an axis")
    current().demand(builder().apply("ge", extent, 0), "an axis cannot have the negative length ", extent)
    return current().capacity(extent), ir.settle(extent)


def _lines(shape: ShapeLike) -> list[Line]:
    lines = [_line(length) for length in (shape if isinstance(shape, tuple | list) else [shape])]
    check_size(tuple(size for size, _ in lines))
    return lines


def _product(values: Sequence[ir.Value]) -> ir.Value:
    return reduce(partial(builder().apply, "mul"), values, ir.settle(1))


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
    capacity, extent = _line(scalar(b.apply("max", b.ceil_div(length, abs(stride)), 0)))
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


def reshape(x: Array, shape: Sequence[Any]) -> Any:
    """`x` in another shape, in which one length may be -1.

    A whole contiguous tensor stays a view, and so does a view whose axes are only split, or whose uncut axes
    before the last are merged.
    """
    context, b = current(), builder()
    x = remaps.steadied(x) if isinstance(x, Tensor) else x
    wanted = [n.extent if isinstance(n, Span) else as_index(n, "the length of an axis") for n in shape]
    asked, free = list(wanted), [i for i, length in enumerate(wanted) if ir.is_const(length, -1)]
    if len(free) > 1:
        fail("only one length in a shape can be -1")
    for length in (n for i, n in enumerate(wanted) if i not in free):
        context.demand(b.apply("ge", length, 0), "an axis cannot have the negative length ", length)
    old, known = _cancelled(x.extents, [n for i, n in enumerate(wanted) if i not in free])
    if free:
        wanted[free[0]] = b.apply("floordiv", old, known)
    holds = b.apply("eq", b.apply("mod", old, known), 0) if free else b.apply("eq", old, known)
    context.demand(holds, "cannot reshape ", *_shown(x.extents), " into ", *_shown(asked))
    for as_view in (_reshape_whole, remaps.merged, _split_axes):
        if isinstance(x, Tensor) and (view := as_view(x, wanted)) is not None:
            return view
    if isinstance(x, Tensor) and not all(d.capacity for d in x.dimensions):
        # Reading would fix these lengths, and once they are fixed the result may yet be a view.
        fixed = view_of(x)
        dimensions = tuple(map(Dimension, fixed.axes, fixed.extents, fixed.shape))
        return reshape(replace(x, dimensions=dimensions), shape)
    tile = as_tile(x)
    given = [(1, ir.Const(1)) if i in free else _line(length) for i, length in enumerate(shape)]
    if free:
        length = wanted[free[0]]
        most = tile.value.type.size
        given[free[0]] = (
            min(context.capacity(length), most) if length.host or length.facts.high <= most else most,
            length,
        )
    result = _reshape_tile(tile, given)
    result.stands_for_view = is_view(x)
    return result


def _shown(shape: Sequence[ir.Value]) -> list[str | ir.Value]:
    parts: list[str | ir.Value] = []
    for length in shape:
        parts += ", ", length
    return ["(", *parts[1:], ")"]


def _cancelled(above: Sequence[ir.Value], below: Sequence[ir.Value]) -> tuple[ir.Value, ir.Value]:
    """The products of two lists, without the factors that they share."""
    top, bottom = list(above), []
    for factor in below:
        if factor in top:
            top.remove(factor)
        else:
            bottom.append(factor)
    numbers = [math.prod(x.value for x in xs if isinstance(x, ir.Const)) for xs in (top, bottom)]
    common = math.gcd(*numbers) or 1
    first, second = (
        _product([*(x for x in xs if not isinstance(x, ir.Const)), ir.Const(number // common)])
        for xs, number in zip((top, bottom), numbers, strict=True)
    )
    return first, second


def contiguous_strides(sizes: Sequence[ir.Value]) -> list[ir.Value]:
    return [_product(sizes[i + 1 :]) for i in range(len(sizes))]


def _reshape_whole(x: Tensor, sizes: Sequence[ir.Value]) -> Tensor | None:
    context, b, op = current(), builder(), x.base.made_by("tensor")
    if op is None or x.dimensions != Tensor._of(x.base).dimensions or not all(n.host for n in sizes):
        return None
    if op.attrs["index"] is None or x.remap or not all(ir.is_const(start, 0) for start in x.starts):
        return None
    for size, stride, dense in zip(
        x.extents, ir.strides_of(x.base), contiguous_strides(x.extents), strict=True
    ):
        if not context.decide(b.apply("or", b.apply("le", size, 1), b.apply("eq", stride, dense))):
            return None
    lengths = map(bounded, sizes) if len(sizes) < x.ndim else sizes  # a product of sizes has no useful bound
    operands = [*lengths, *contiguous_strides(sizes)]
    base = b.add("tensor", operands, [x.base.type], (), b.root, **op.attrs).result
    base.name = x.base.name
    return Tensor._of(base)


def _split_axes(x: Tensor, sizes: Sequence[ir.Value]) -> Tensor | None:
    """The view with each of its axes kept, or split into one of any length and others of constant length."""
    context, b = current(), builder()
    wanted, dimensions = [ir.settle(size) for size in sizes], list[Dimension]()
    for old in reversed([d for d in x.dimensions if not ir.is_const(ir.settle(d.extent), 1)]):
        left, inner = ir.settle(old.extent), 1
        while True:
            if not wanted:
                return None
            size = wanted.pop()
            axis = ir.Axis(old.axis.base, old.axis.step * inner)
            if size == left or (size.host and left.host and context.decide(b.apply("eq", size, left))):
                capacity = old.capacity and -(-old.capacity // inner)
                dimensions.insert(0, Dimension(axis, size if isinstance(size, ir.Const) else left, capacity))
                break
            if not size.host or (count := context.specialise(size)) == 0:
                return None
            if left.facts.multiple % count and not (left.host and context.specialise(left) % count == 0):
                return None
            dimensions.insert(0, Dimension(axis, ir.Const(count), count))
            left, inner = b.apply("floordiv", left, count), inner * count
    if not all(ir.is_const(size, 1) for size in wanted):
        return None
    return replace(x, dimensions=(*[indexing.NEW_AXIS] * len(wanted), *dimensions))


def _reshape_tile(tile: Tile, lines: Sequence[Line]) -> Tile:
    b, shape = builder(), tuple(size for size, _ in lines)
    extents = [ir.settle(extent) for _, extent in lines]
    lines = list(zip(shape, extents, strict=True))
    if math.prod(shape) == tile.value.type.size and _same_padding(lines_of(tile), lines):
        return Tile(b.reshape(tile.value, shape), extents)
    # The padding falls elsewhere in the new shape, so each element is fetched from its true place.
    flat: ir.Value = b.broadcast(ir.Const(0), shape)
    for axis, stride in enumerate(contiguous_strides(extents)):
        flat = b.apply("add", flat, b.apply("mul", b.iota(shape, axis), stride))
    starts = tuple(
        b.apply("mod", b.apply("floordiv", flat, stride), extent)
        for stride, extent in zip(contiguous_strides(tile.extents), tile.extents, strict=True)
    )
    axes = (ir.Axis(None),) * len(shape)
    return indexing.read(ir.View(indexing.in_scratch(tile).base, starts, axes, shape, tuple(extents)))


def _same_padding(old: Sequence[Line], new: Sequence[Line]) -> bool:
    """Whether the elements in use have the same row-major places in both shapes."""

    def clipped(lines: Sequence[Line]) -> list[tuple[int, ir.Value]]:
        sizes = [size for size, _ in lines]
        return [(math.prod(sizes[i:]), e) for i, (n, e) in enumerate(lines) if not ir.is_const(e, n)]

    before, after = clipped(old), clipped(new)
    if [place for place, _ in before] != [place for place, _ in after]:
        return False
    # With equal totals, one extent that differs in form must still cover the same elements.
    return sum(a != b for (_, a), (_, b) in zip(before, after, strict=True)) <= 1


def concatenate(arrays: Sequence[Array], axis: int = 0) -> Tile:
    """The arrays, one after another along `axis`."""
    b, tiles = builder(), [as_tile(x) for x in arrays]
    if not tiles:
        fail("there is nothing to concatenate")
    axis, dtype = normal_axis(axis, tiles[0].ndim), arithmetic.result_type(tiles)
    if any(tile.ndim != tiles[0].ndim for tile in tiles):
        fail(f"cannot concatenate {' and '.join(map(describe, tiles))} along axis {axis}")
    lines = [
        (sum(size for size, _ in column), ir.settle(0))
        if i == axis
        else reduce(partial(match, tiles=tiles), column)
        for i, column in enumerate(zip(*map(lines_of, tiles), strict=True))
    ]
    shape, extents = tuple(size for size, _ in lines), [extent for _, extent in lines]
    whole = ir.View.whole(b.shared(dtype, shape, "joined"))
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
