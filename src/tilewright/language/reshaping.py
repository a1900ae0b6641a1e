"""`reshape`: a view where strides can say it, and otherwise a tile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from tilewright import ir
from tilewright.language import indexing, remaps
from tilewright.language.arrays import (
    Array,
    Dimension,
    Tensor,
    Tile,
    as_index,
    as_tile,
    is_view,
    view_of,
)
from tilewright.language.context import builder, current, fail
from tilewright.language.extents import Line, lines_of
from tilewright.language.loops import Span
from tilewright.language.shapes import line_of
from tilewright.language.sizes import bounded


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
    given = [(1, ir.Const(1)) if i in free else line_of(length) for i, length in enumerate(shape)]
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
    wanted, dimensions = [ir.as_value(size) for size in sizes], list[Dimension]()
    for old in reversed([d for d in x.dimensions if not ir.is_const(ir.as_value(d.extent), 1)]):
        left, inner = ir.as_value(old.extent), 1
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
    extents = [ir.as_value(extent) for _, extent in lines]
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


def _product(values: Sequence[ir.Value]) -> ir.Value:
    return reduce(partial(builder().apply, "mul"), values, ir.as_value(1))
