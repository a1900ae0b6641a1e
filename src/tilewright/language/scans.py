"""Scans, and reductions with a function of the author's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilewright import ir
from tilewright.ir import dtypes
from tilewright.ir.ops import ELEMENTWISE
from tilewright.language import extents, indexing, reductions
from tilewright.language.arrays import Array, Axes, Operand, Tile, as_tile, describe, normal_axes, normal_axis
from tilewright.language.context import builder, current, fail

_ONLY_ELEMENTS = (
    "It is given one element of each tile. Read other scalars before the call, and put other tiles in `xs`."
)
_LOOP = "cannot have a loop that runs at run time", "Write it over tw.unroll."
_EFFECT = (
    "cannot print, stop or fail",
    "Each target gives it other elements, some from past the edge of the tile. Check its results instead.",
)
_REFUSED = {"for": _LOOP, "while": _LOOP, **dict.fromkeys(("check", "print", "breakpoint"), _EFFECT)}


def scan(combine: Callable[[Any, Any], Any], xs: Any, axis: int, *, reverse: bool = False) -> Any:
    """The running results of an associative `combine(earlier, later)` along `axis`.

    `xs` is a tile or a tuple of tiles, and `combine` takes and returns the same, one element at a time. With
    `reverse` the scan starts at the end of the axis, so `earlier` stands for the higher indices.
    """
    tiles = _parts(combine, xs)
    return _like(xs, _scan(*_traced(combine, xs, tiles), tiles, axis, reverse))


def reduce(combine: Callable[[Any, Any], Any], xs: Any, axis: Axes, *, keepdims: bool = False) -> Any:
    """The last result of `scan(combine, xs, axis)`. Several axes, or all for None, go in row-major order."""
    b, tiles = builder(), _parts(combine, xs)
    (function, captures), axes = _traced(combine, xs, tiles), normal_axes(axis, tiles[0].ndim)
    for along in axes:
        current().demand(
            b.apply("gt", tiles[0].extents[along], 0), "tw.reduce has no result for an empty axis"
        )
        tiles = _fold(function, captures, tiles, along)
    kept = [i for i in range(tiles[0].ndim) if keepdims or i not in axes]
    shape, lengths = tuple(tiles[0].value.shape[i] for i in kept), [tiles[0].extents[i] for i in kept]
    return _like(xs, [indexing.loaded(b.reshape(x.value, shape), lengths) for x in tiles])


def _fold(combine: ir.Combine, captures: Sequence[ir.Value], tiles: Sequence[Tile], axis: int) -> list[Tile]:
    first = tiles[0]
    if (
        combine.kind and reductions.ordered_type(first.dtype) is first.dtype
    ):  # these commute, which is quicker
        return [reductions.fold(combine.kind, first, axis, True)]
    shape = (*first.value.shape[:axis], 1, *first.value.shape[axis + 1 :])
    operands = [first.extents[axis], *(x.value for x in tiles), *captures]
    op = builder().add(
        "fold", operands, [ir.tile_type(x.dtype, shape) for x in tiles], combine=combine, axis=axis
    )
    return [Tile(x, [*first.extents[:axis], ir.Const(1), *first.extents[axis + 1 :]]) for x in op.results]


def cumsum(x: Operand, axis: int | None = None, *, reverse: bool = False) -> Tile:
    """The running sum, in the type that `sum` uses."""
    return _running("add", x, reductions.summed_type, axis, reverse)


def cumprod(x: Operand, axis: int | None = None, *, reverse: bool = False) -> Tile:
    """The running product, in the type that `sum` uses."""
    return _running("mul", x, reductions.summed_type, axis, reverse)


def cummax(x: Operand, axis: int | None = None, *, reverse: bool = False) -> Tile:
    """The greatest element so far, which is NaN from the first NaN on."""
    return _running("max", x, reductions.ordered_type, axis, reverse).astype(as_tile(x).dtype)


def cummin(x: Operand, axis: int | None = None, *, reverse: bool = False) -> Tile:
    """The least element so far, which is NaN from the first NaN on."""
    return _running("min", x, reductions.ordered_type, axis, reverse).astype(as_tile(x).dtype)


def _running(
    kind: str, x: Operand, widen: Callable[[ir.DType], ir.DType], axis: int | None, reverse: bool
) -> Tile:
    tile = as_tile(x) if axis is not None else as_tile(x).reshape(-1)
    tile = tile.astype(widen(tile.dtype))
    return _scan(ir.Combine.of(kind, tile.dtype), [], [tile], axis or 0, reverse)[0]


def _scan(
    combine: ir.Combine, captures: Sequence[ir.Value], tiles: Sequence[Tile], axis: int, reverse: bool
) -> list[Tile]:
    along, values = normal_axis(axis, tiles[0].ndim), [x.value for x in tiles]
    operands, types = [tiles[0].extents[along], *values, *captures], [x.type for x in values]
    op = builder().add("scan", operands, types, combine=combine, axis=along, reverse=bool(reverse))
    return [Tile(x, tiles[0].extents) for x in op.results]


def _parts(combine: object, xs: Any) -> list[Tile]:
    """The tiles of `xs`, broadcast to one shape."""
    if not callable(combine):
        fail(f"the first argument must be the function that combines two elements, not {describe(combine)}")
    tiles = [as_tile(x) for x in (xs if isinstance(xs, tuple | list) else [xs])]
    if not any(x.ndim for x in tiles):
        fail(f"expected a tile or a tuple of tiles, not {describe(xs)}")
    tiles = [x.astype(dtypes.float32) if x.weak and x.dtype.is_float else x for x in tiles]
    values, shape, lengths = extents.broadcast(tiles)
    return [Tile(builder().broadcast(x, shape), lengths) for x in values]


def _like(xs: Any, parts: Sequence[Tile]) -> Any:
    if not isinstance(xs, tuple | list):
        return parts[0]
    return type(xs)(*parts) if hasattr(xs, "_fields") else tuple(parts)


def _traced(
    combine: Callable[[Any, Any], Any], xs: Any, tiles: Sequence[Tile]
) -> tuple[ir.Combine, list[ir.Value]]:
    """The function as IR, and the kernel's scalars that it reads."""
    b, location = builder(), builder().location
    earlier, later = (
        [ir.Value(ir.tile_type(x.dtype), name=name) for x in tiles] for name in ("earlier", "later")
    )
    with b.block(*earlier, *later) as body:
        returned = combine(*(_like(xs, [Tile(x) for x in side]) for side in (earlier, later)))
        b.location, is_tuple = location, isinstance(xs, tuple | list)
        parts = returned if isinstance(returned, tuple | list) else [returned]
        are_numbers = all(isinstance(x, Array | int | float) for x in parts)
        if not are_numbers or len(parts) != len(tiles) or is_tuple != (parts is returned):
            wanted = f"a tuple of {len(tiles)} numbers" if is_tuple else "a number"
            fail(f"the function must return {wanted}, as it is given, not {describe(returned)}")
        body.yields = [_returned(as_tile(part), x.dtype) for part, x in zip(parts, tiles, strict=True)]
    closer = _Closer()
    return ir.Combine(closer.close(body)), closer.captures


def _returned(part: Tile, dtype: ir.DType) -> ir.Value:
    if part.ndim:
        fail(f"the function must return single numbers, not {describe(part)}", hint=_ONLY_ELEMENTS)
    if part.dtype is not dtype and not (part.weak and (dtype.is_float or not part.dtype.is_float)):
        fail(
            f"the function is given {dtype}, but returns {part.dtype} in its place",
            hint=f"Cast that tile to {part.dtype} first, or the result to {dtype}.",
        )
    return part.astype(dtype).value


class _Closer(ir.Rewriter):
    """Copies a block, with selects for its branches, and arguments for what it reads from outside."""

    def __init__(self) -> None:
        super().__init__()
        self.captures: list[ir.Value] = []

    def __getitem__(self, value: ir.Value) -> ir.Value:
        if not isinstance(value, ir.Const) and value not in self.mapping:
            self.mapping[value] = self._argument(value)
            self.captures.append(value)
        return super().__getitem__(value)

    def _argument(self, value: ir.Value) -> ir.Value:
        self.b.root.args.append(argument := ir.Value(value.type, value.facts, value.name))
        argument.block = self.b.root
        return argument

    def close(self, block: ir.Block) -> ir.Block:
        self.bind(block.args, [self._argument(x) for x in block.args])
        self.visit_all(block.ops)
        self.b.root.yields = self.all(block.yields)
        return self.b.root

    def visit(self, op: ir.Op) -> None:
        if op.name == "if":
            for side in op.blocks:
                self.visit_all(side.ops)
            choices = zip(*(self.all(side.yields) for side in op.blocks), strict=True)
            self.bind(op.results, [self.b.apply("select", self[op.operands[0]], *pair) for pair in choices])
        elif op.name in ELEMENTWISE and op.result.is_scalar:
            self.copy(op)
        else:
            cause, hint = _REFUSED.get(op.name, ("can only compute with single numbers", _ONLY_ELEMENTS))
            raise ir.CompileError(f"the function of tw.scan or tw.reduce {cause}", op.location, hint=hint)
