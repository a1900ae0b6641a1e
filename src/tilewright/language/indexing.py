"""Indexing, and the reads and writes that it leads to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright import ir
from tilewright.ir import dtypes
from tilewright.language import slicing
from tilewright.language.arrays import (
    Array,
    Dimension,
    Operand,
    Tensor,
    Tile,
    as_index,
    as_tile,
    describe,
    view_of,
)
from tilewright.language.context import builder, current, fail
from tilewright.language.extents import agree, broadcast, fit, lines_of, masked, trimmed
from tilewright.language.loops import Span

NEW_AXIS = Dimension(ir.Axis(None), ir.Const(1), 1)
# If it is a list, indices are not checked, but put in it with the sizes of their axes.
Unchecked = list[tuple[ir.Value, ir.Value]] | None


def get(array: Array, key: Any) -> Array:
    """`array[key]`: a view where NumPy gives one, and otherwise the elements, read now."""
    if isinstance(array, Tile):
        part = _part_of_tile(array, key)
        part.stands_for_view = array.stands_for_view
        return part
    assert isinstance(array, Tensor)
    selected = _select(array, key)
    view = view_of(selected) if not selected.ndim or any(x.shape for x in selected.starts) else None
    if view is None:
        return selected
    tile = read(view)
    tile.origin = view
    return tile


def locate(tensor: Tensor, key: Any, unchecked: Unchecked = None) -> ir.View:
    return view_of(_select(tensor, key, unchecked))


def read(view: ir.View) -> Tile:
    return loaded(builder().load(view), view.extents)


def loaded(value: ir.Value, extents: Sequence[ir.Value]) -> Tile:
    """A value that came from memory. One integer becomes a Python integer, so that it cannot overflow."""
    if value.is_scalar and value.dtype.is_integer and value.dtype is not dtypes.uint64:
        return Tile(builder().cast(value, dtypes.int64), weak=True)
    return Tile(value, extents)


def write(view: ir.View, x: Operand) -> None:
    b, tile = builder(), as_tile(x)
    if view.is_shared and tile.value.shape == view.shape and all(map(view.is_full, range(tile.ndim))):
        # A whole shared tile takes a clipped one, and zeros after it, as from a copy.
        b.store(view, b.cast(masked(tile) if tile.ndim else tile.value, view.base.dtype))
    else:
        b.store(*conform(view, tile))


def check_writable(view: ir.View) -> None:
    if view.remap.fences:
        fail(f"a padded view of '{view.base.name}' can only be read", hint="Write to the tensor itself.")


def conform(view: ir.View, tile: Tile) -> tuple[ir.View, ir.Value]:
    """The view and the value for writing `tile` there."""
    check_writable(view)
    converted = Tile(builder().cast(tile.value, view.base.dtype), tile.extents)
    fitted = fit(converted, view.shape, view.extents)
    shape = fitted.value.shape
    starts = tuple(trimmed(start, shape) for start in view.starts)
    return replace(view, starts=starts, shape=shape, extents=fitted.extents), fitted.value


def replace_part(tile: Tile, key: Any, x: Operand) -> Tile:
    """The tile as it would be after `tile[key] = x`."""
    b, (view, part) = builder(), conform(locate(_as_tensor(tile, tile.value), key), as_tile(x))
    shape, bases = (
        tile.value.shape,
        [axis.base for axis, size in zip(view.axes, view.shape, strict=True) if size > 1],
    )
    whole = [i for i in range(tile.ndim) if i in bases]
    if (
        view.is_gather
        or bases != whole
        or not all(_is_in_place(view, tile, i) for i in range(len(view.shape)))
    ):
        scratch = in_scratch(tile)
        b.store(replace(view, base=scratch.base), part)
        return scratch.copy()
    # Rows, columns or their first elements: each element of the tile stays where it is.
    is_chosen: ir.Value = ir.Const(True, dtypes.bool_)
    for axis in (axis for axis in range(tile.ndim) if axis not in whole):
        is_chosen = b.apply("and", b.apply("eq", b.iota(shape, axis), view.starts[axis]), is_chosen)
    for (base, _), size, extent in zip(view.axes, view.shape, view.extents, strict=True):
        if base is not None and size > 1 and ir.as_value(extent) != tile.extents[base]:
            is_chosen = b.apply("and", b.apply("lt", b.iota(shape, base), extent), is_chosen)
    part = b.reshape(part, tuple(size if i in whole else 1 for i, size in enumerate(shape)))
    return Tile(b.broadcast(b.apply("select", is_chosen, part, tile.value), shape), tile.extents)


def _is_in_place(view: ir.View, tile: Tile, i: int) -> bool:
    """Whether an axis of a view of the tile lies over one of the tile's, or else has exactly one element."""
    (base, step), size, extent = view.axes[i], view.shape[i], view.extents[i]
    if base is None or size == 1:
        return size == 1 and ir.is_const(extent, 1)
    return step == 1 and ir.is_const(view.starts[base], 0) and size == tile.value.shape[base]


def in_scratch(tile: Tile) -> Tensor:
    """A copy of the tile in private memory, where any index can reach it."""
    array = builder().scratch(tile.dtype, tile.value.shape, "scratch")
    builder().store(ir.View.whole(array), tile.value)
    return _as_tensor(tile, array)


def _as_tensor(tile: Tile, base: ir.Value) -> Tensor:
    dimensions = [Dimension(ir.Axis(i), extent, size) for i, (size, extent) in enumerate(lines_of(tile))]
    return Tensor(base, (ir.Const(0),) * tile.ndim, tuple(dimensions))


def _part_of_tile(tile: Tile, key: Any) -> Tile:
    b = builder()
    view = locate(_as_tensor(tile, tile.value), key)
    box = [1] * tile.ndim
    for axis, size in zip(view.axes, view.shape, strict=True):
        if axis.base is not None:
            box[axis.base] = size
    starts = tuple(x.value for x in view.starts if isinstance(x, ir.Const))
    is_box = len(starts) == tile.ndim and all(axis.step == 1 for axis in view.axes)
    if not is_box or any(not 0 <= s <= n - w for s, w, n in zip(starts, box, tile.value.shape, strict=True)):
        return read(replace(view, base=in_scratch(tile).base))
    part = b.emit("slice", [tile.value], ir.tile_type(tile.dtype, tuple(box)), starts=starts)
    return loaded(b.reshape(part, view.shape), view.extents)


def _expanded(key: Any, tensor: Tensor) -> list[Any]:
    """The key with one entry for each axis, and None for each new one."""
    items = list(key) if isinstance(key, tuple) else [key]
    used = sum(item is not None and item is not Ellipsis for item in items)
    dots = [i for i, item in enumerate(items) if item is Ellipsis]
    if used > tensor.ndim:
        fail(f"{used} indices are too many for {_name(tensor)}, which has {tensor.ndim} dimensions")
    if len(dots) > 1:
        fail("an index can have only one ellipsis")
    at = dots[0] if dots else len(items)
    return [*items[:at], *[slice(None)] * (tensor.ndim - used), *items[at + 1 :]]


def _name(tensor: Tensor) -> str:
    return "this tile" if tensor.base.type.kind == "tile" else f"'{tensor.base.name}'"


def _select(tensor: Tensor, key: Any, unchecked: Unchecked = None) -> Tensor:
    b, starts, old = builder(), list(tensor.starts), iter(tensor.dimensions)
    dimensions: list[Dimension] = []
    gathers: list[tuple[Dimension, Tile]] = []
    places: list[tuple[int, int]] = []  # of integers and index tiles: in the key, and in the result

    def move(dimension: Dimension, offset: ir.Value) -> None:
        if (axis := dimension.axis.base) is not None:
            starts[axis] = b.apply("add", starts[axis], b.apply("mul", offset, dimension.axis.step))

    def move_to(dimension: Dimension, index: ir.Value) -> None:
        if unchecked is None:
            return move(dimension, slicing.position(index, dimension.extent, _name(tensor)))
        if index.is_scalar or not _is_whole(tensor, dimension):
            unchecked.append((index, dimension.extent))
        move(dimension, slicing.from_start(index, dimension.extent))

    for place, item in enumerate(_expanded(key, tensor)):
        if item is None:
            dimensions.append(NEW_AXIS)
            continue
        dimension = next(old)
        if isinstance(item, Span | slice):
            offset, kept = slicing.cut(dimension, item)
            move(dimension, offset)
            dimensions.append(kept)
            if tensor.base.type.kind == "tensor" and not tensor.remap and kept.axis.base is not None:
                slicing.share_alignment(kept.extent, ir.sizes_of(tensor.base)[kept.axis.base])
            continue
        if isinstance(item, bool) or (isinstance(item, Array) and item.dtype is dtypes.bool_):
            fail(
                f"an index must hold integers, not {describe(item)}",
                hint="To choose by a mask, use tw.where.",
            )
        if isinstance(item, tuple | list | range):
            fail(f"an index cannot be {describe(item)}", hint="Make a tile of it with tw.stack or tw.arange.")
        places.append((place, len(dimensions)))
        if isinstance(item, Array) and item.ndim and item.dtype.is_integer:
            gathers.append((dimension, item.astype(dtypes.int64)))
            if unchecked is None:
                _guard_gather(tensor, *gathers[-1])
        else:
            move_to(dimension, as_index(item, "an index"))

    if gathers:
        indices, shape, extents = broadcast([index for _, index in gathers])
        # As in NumPy, the indices' axes stand where the indices did if those are neighbours, or else first.
        at = places[0][1] if places[-1][0] - places[0][0] == len(places) - 1 else 0
        before, after = (1,) * at, (1,) * (len(dimensions) - at)
        dimensions[at:at] = [Dimension(ir.Axis(None), e, n) for n, e in zip(shape, extents, strict=True)]
        for (dimension, _), index in zip(gathers, indices, strict=True):
            move_to(dimension, b.reshape(index, before + index.shape + after))
    return Tensor(tensor.base, tuple(starts), tuple(dimensions), is_indexed=True, remap=tensor.remap)


def _is_whole(tensor: Tensor, dimension: Dimension) -> bool:
    axis, size = dimension.axis.base, ir.as_value(dimension.extent)
    sizes = map(ir.Const, tensor.base.shape) if tensor.base.shape else ir.sizes_of(tensor.base)
    return axis is not None and not tensor.remap and ir.as_value(list(sizes)[axis]) == size


def _guard_gather(tensor: Tensor, dimension: Dimension, index: Tile) -> None:
    """Checks indices into part of an axis. Those into a whole one are checked against the array itself."""
    size, facts = ir.as_value(dimension.extent), index.value.facts
    if _is_whole(tensor, dimension) or -size.facts.low <= facts.low <= facts.high < size.facts.low:
        return
    b, message = builder(), f" is out of bounds for an axis of {_name(tensor)} with size "
    high, low = index.max().value, index.min().value
    current().demand(b.apply("lt", high, size), "index ", high, message, size)
    current().demand(b.apply("ge", low, b.apply("neg", size)), "index ", low, message, size)


def take_along_axis(x: Array, indices: Array, axis: int) -> Tile:
    """For each line of `x` along `axis`, the elements that the same line of `indices` names."""
    b, chosen = builder(), as_tile(indices)
    if chosen.ndim != x.ndim or not -x.ndim <= axis < x.ndim:
        fail(f"cannot take {describe(chosen)} along axis {axis} of {describe(x)}")
    key: list[Tile] = []
    for i, (size, extent) in enumerate(lines_of(chosen)):
        if i != axis % x.ndim:
            extent = agree(extent, x.extents[i])
        extents = [extent if j == i else ir.Const(1) for j in range(x.ndim)]
        key.append(chosen if i == axis % x.ndim else Tile(b.iota((size,) * x.ndim, i), extents))
    return as_tile(get(x, tuple(key)))
