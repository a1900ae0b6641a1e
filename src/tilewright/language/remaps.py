"""Views that no strides describe: padded ones, and those with axes merged."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from tilewright import ir
from tilewright.ir.remaps import RECIPROCAL_BITS
from tilewright.language import indexing
from tilewright.language.arrays import Array, Dimension, Tensor, as_tile, constant_int, describe
from tilewright.language.context import builder, current, fail
from tilewright.language.sizes import bounded

_MAX_SPARE = 255  # a kernel is compiled for each such margin, so a wider one is left unknown


def pad(x: Array, widths: int | Sequence[int] | Sequence[Sequence[int]]) -> Any:
    """`x` with zeros around it. `widths` is one number, one pair `(before, after)`, or a pair for each axis.

    A tensor gives a view that can only be read, and nothing is copied.
    """
    if not isinstance(x, Array) or not x.ndim:
        fail(f"tw.pad takes a tensor or a tile, not {describe(x)}")
    pairs = _pairs(widths, x)
    grown = [axis for axis, pair in enumerate(pairs) if any(pair)]
    if isinstance(x, Tensor) and x.base.type.kind == "tensor" and all(_is_alone(x, axis) for axis in grown):
        return _padded(x, pairs)
    return _padded(indexing.in_scratch(as_tile(x)), pairs).copy()


def _pairs(widths: Any, x: Array) -> list[tuple[int, int]]:
    def listed(item: Any) -> Sequence[Any]:
        return item if isinstance(item, tuple | list) else [item]

    is_nested = any(isinstance(item, tuple | list) for item in listed(widths))
    rows = widths if is_nested else [listed(widths)]
    if len(rows) not in (1, x.ndim) or not all(isinstance(r, tuple | list) and 0 < len(r) < 3 for r in rows):
        fail(
            f"the widths for padding {describe(x)} must be one number, one pair, or {x.ndim} pairs",
            hint="A pair is (before, after), and (0, 0) leaves an axis as it is.",
        )
    numbers = [[constant_int(n, "a width of padding", 0) for n in row] for row in rows]
    return [(row[0], row[-1]) for row in numbers] * (x.ndim // len(rows))


def _is_alone(x: Tensor, axis: int) -> bool:
    """Whether only this axis of the view moves along its axis of the array."""
    moved = [d.axis.base for d in x.dimensions] + [d.axis for m in x.remap.merges for d in m.digits]
    base = x.dimensions[axis].axis.base
    return base is not None and moved.count(base) == 1


def _padded(x: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
    b, starts, dimensions, fences = builder(), list(x.starts), list(x.dimensions), list(x.remap.fences)
    for i, (old, (before, after)) in enumerate(zip(x.dimensions, pairs, strict=True)):
        axis, step = old.axis
        if axis is None or not (added := before + after):
            continue
        ends = [starts[axis], b.apply("add", starts[axis], b.apply("mul", old.extent, step))]
        fences.append(ir.Fence(axis, *(ends if step > 0 else [b.apply("add", n, 1) for n in ends[::-1]])))
        starts[axis] = b.apply("sub", starts[axis], before * step)
        capacity = old.capacity and old.capacity + added
        dimensions[i] = Dimension(old.axis, b.apply("add", old.extent, added), capacity)
    return Tensor(x.base, tuple(starts), tuple(dimensions), x.is_indexed, replace(x.remap, fences=(*fences,)))


def steadied(x: Tensor) -> Tensor:
    """The view, with each length that is the same in all the turns of short loops known before launch.

    So `x[r:r + n]` has `n` elements, if no `r` takes it past the edge.
    """
    steady = current().steady
    dimensions = [d if d.capacity else replace(d, extent=steady(d.extent)) for d in x.dimensions]
    return replace(x, dimensions=tuple(dimensions))


def merged(x: Tensor, sizes: Sequence[ir.Value]) -> Tensor | None:
    """The view with one run of its axes as one, if no span has cut the first and the last axis is kept."""
    context, b = current(), builder()
    old = [d for d in x.dimensions if not ir.is_const(ir.as_value(d.extent), 1)]
    count = len(old) - len(sizes) + 1
    if count < 2 or x.base.type.kind != "tensor" or any(d.axis.base is None for d in old):
        return None

    def is_kept(dimension: Dimension, size: ir.Value) -> bool:
        same = b.apply("eq", dimension.extent, size)
        return same.host and context.decide(same)

    for at in range(len(sizes) - 1):
        run, kept = old[at : at + count], old[:at] + old[at + count :]
        if run[0].capacity is None and all(map(is_kept, kept, [*sizes[:at], *sizes[at + 1 :]])):
            merge = _merge(x, run)
            kept.insert(at, Dimension(ir.Axis(len(x.starts)), merge.size, None))
            remap = replace(x.remap, merges=(*x.remap.merges, merge))
            return Tensor(x.base, (*x.starts, ir.Const(0)), tuple(kept), True, remap)
    return None


def _merge(x: Tensor, run: Sequence[Dimension]) -> ir.Merge:
    b, digits = builder(), list[ir.Digit]()
    for dimension in run:
        axis, step = dimension.axis
        assert axis is not None
        places = b.apply("max", dimension.extent, 1)
        reciprocal = b.apply("add", b.apply("floordiv", 1 << RECIPROCAL_BITS, places), 1)
        spare = _spare(x, axis, b.apply("mul", b.apply("sub", places, 1), step)) if digits else None
        digits.append(ir.Digit(axis, step, places, reciprocal, spare))
    size = reduce(partial(b.apply, "mul"), [dimension.extent for dimension in run])
    return ir.Merge(bounded(size), tuple(digits))


def _spare(x: Tensor, axis: int, reach: ir.Value) -> int | None:
    context, b, sizes = current(), builder(), ir.sizes_of(x.base)
    if axis >= len(sizes) or not reach.host:
        return None
    spare = b.difference(sizes[axis], b.apply("add", reach, 1))
    is_small = context.decide(b.apply("le", b.apply("abs", spare), _MAX_SPARE))
    return context.specialise(spare) if is_small else None
