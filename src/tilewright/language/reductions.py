"""Reductions and sorts. They ignore what lies past a tile's extents."""

from __future__ import annotations

from tilewright import ir
from tilewright.ir import dtypes
from tilewright.language import arithmetic, indexing
from tilewright.language.arrays import (
    Axes,
    Operand,
    Tile,
    as_tile,
    constant_int,
    normal_axes,
    normal_axis,
    scalar,
)
from tilewright.language.context import builder, current


def ordered_type(dtype: ir.DType) -> ir.DType:
    """A type that holds every value of `dtype`, and that the IR compares and folds."""
    return dtypes.int32 if dtype is dtypes.bool_ else arithmetic.working_type(dtype)


def summed_type(dtype: ir.DType) -> ir.DType:
    return arithmetic.working_type(dtype) if dtype.is_float or dtype is dtypes.uint64 else dtypes.int64


def fold(kind: str, tile: Tile, axis: Axes, keepdims: bool) -> Tile:
    b, value, extents, axes = builder(), tile.value, list(tile.extents), normal_axes(axis, tile.ndim)
    for a in axes:
        type = ir.tile_type(value.dtype, (*value.shape[:a], 1, *value.shape[a + 1 :]))
        value, extents[a] = b.emit("reduce", [value, extents[a]], type, kind=kind, axis=a), ir.Const(1)
    kept = [i for i in range(tile.ndim) if keepdims or i not in axes]
    return Tile(b.reshape(value, tuple(value.shape[i] for i in kept)), [extents[i] for i in kept])


def _extreme(kind: str, x: Operand, axis: Axes, keepdims: bool) -> Tile:
    tile = as_tile(x)
    result = fold(kind, tile.astype(ordered_type(tile.dtype)), axis, keepdims).astype(tile.dtype)
    return indexing.loaded(result.value, result.extents)


def sum(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    """The sum; in float32 for narrow floats, and in int64 for integers and booleans."""
    tile = as_tile(x)
    result = fold("add", tile.astype(summed_type(tile.dtype)), axis, keepdims)
    return indexing.loaded(result.value, result.extents)


def prod(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    """The product, in the type that `sum` uses."""
    tile = as_tile(x)
    result = fold("mul", tile.astype(summed_type(tile.dtype)), axis, keepdims)
    return indexing.loaded(result.value, result.extents)


def mean(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    """The mean, in float32 or float64."""
    b, tile = builder(), as_tile(x)
    count: ir.Value = ir.Const(1)
    for a in normal_axes(axis, tile.ndim):
        count = b.apply("mul", count, tile.extents[a])
    total = sum(tile, axis, keepdims=keepdims)
    return total.astype(total.dtype if total.dtype.is_float else dtypes.float32) / scalar(count)  # type: ignore[no-any-return]


def var(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    """The mean squared distance from the mean."""
    tile = as_tile(x)
    centre = mean(tile, axis, keepdims=True)
    return mean((tile.astype(centre.dtype) - centre) ** 2, axis, keepdims=keepdims)


def max(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    """The greatest element: NaN if there is one, and the type's least value if the axis is empty."""
    return _extreme("max", x, axis, keepdims)


def min(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    """The least element: NaN if there is one, and the type's greatest value if the axis is empty."""
    return _extreme("min", x, axis, keepdims)


def any(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    """Whether some element is true."""
    return fold("max", as_tile(x).astype(dtypes.bool_).astype(dtypes.int32), axis, keepdims) > 0


def all(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tile:
    """Whether every element is true."""
    return fold("min", as_tile(x).astype(dtypes.bool_).astype(dtypes.int32), axis, keepdims) > 0


def _first_extreme(kind: str, x: Operand, axis: int | None, keepdims: bool) -> Tile:
    b, tile = builder(), as_tile(x)
    tile = tile.astype(ordered_type(tile.dtype))
    place: ir.Value = ir.Const(0)
    for a in reversed(normal_axes(axis, tile.ndim)):
        place = b.apply("add", b.apply("mul", place, tile.extents[a]), b.iota(tile.value.shape, a))
    places = Tile(b.broadcast(b.cast(place, dtypes.uint32), tile.value.shape), tile.extents)
    best = (tile == fold(kind, tile, axis, True)) | (tile != tile)
    # An unsigned `min` is one instruction on a GPU, and a signed one is not.
    none = ir.Const(dtypes.int32.bounds[1], dtypes.uint32)
    first = fold("min", arithmetic.where(best, places, none.value), axis, keepdims)
    return indexing.loaded(b.cast(b.apply("min", first.value, none), dtypes.int64), first.extents)


def argmax(x: Operand, axis: int | None = None, *, keepdims: bool = False) -> Tile:
    """The index of the first greatest element, or of the first NaN."""
    return _first_extreme("max", x, axis, keepdims)


def argmin(x: Operand, axis: int | None = None, *, keepdims: bool = False) -> Tile:
    """The index of the first least element, or of the first NaN."""
    return _first_extreme("min", x, axis, keepdims)


def _sorted(x: Operand, axis: int, descending: bool, count: int | None = None) -> tuple[Tile, Tile]:
    """The first `count` elements in order, or all of them, and their indices."""
    b, tile = builder(), as_tile(x)
    axis, keys = normal_axis(axis, tile.ndim), b.cast(tile.value, ordered_type(tile.dtype))
    shape, extents = list(keys.shape), list(tile.extents)
    if count is not None and count < shape[axis]:
        shape[axis], extents[axis] = count, b.extent(0, extents[axis], count)
    types = [ir.tile_type(dtype, tuple(shape)) for dtype in (keys.dtype, dtypes.int64)]
    values, places = b.add(
        "sort", [keys, tile.extents[axis]], types, axis=axis, descending=bool(descending)
    ).results
    values.facts, places.facts = keys.facts, ir.Facts(0, keys.shape[axis] - 1)
    return Tile(b.cast(values, tile.dtype), extents), Tile(places, extents)


def sort(x: Operand, axis: int = -1, *, descending: bool = False) -> Tile:
    """The elements in order along `axis`. NaN is the greatest."""
    return _sorted(x, axis, descending)[0]


def argsort(x: Operand, axis: int = -1, *, descending: bool = False) -> Tile:
    """The indices that sort `x`. Equal elements keep their order."""
    return _sorted(x, axis, descending)[1]


def topk(x: Operand, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Tile, Tile]:
    """The `k` greatest (or least) elements in order, and their indices. The lowest index wins a tie."""
    tile = as_tile(x)
    count, extent = constant_int(k, "k", 1), tile.extents[normal_axis(axis, tile.ndim)]
    if extent.host:
        current().demand(
            builder().apply("le", count, extent), f"k is {count}, but the axis has only ", extent
        )
    return _sorted(tile, axis, largest, count)
