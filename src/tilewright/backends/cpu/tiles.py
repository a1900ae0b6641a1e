"""Operations that compute and rearrange tiles. Most only build an expression, which its user fuses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright import ir
from tilewright.backends.cpu.float16 import widened
from tilewright.backends.cpu.function import (
    COSTLY,
    Function,
    Index,
    Place,
    Reader,
    Rule,
    Tile,
    dense_strides,
    place_of,
)
from tilewright.backends.expressions import c_type, total
from tilewright.ir import dtypes
from tilewright.ir.ops import ELEMENTWISE, FLOAT_UNARY

_FUNCTIONS = FLOAT_UNARY | {"div", "floordiv", "mod", "pow", "native"}


def _cost(op: ir.Op) -> int:
    if op.name in ("broadcast", "bitcast"):
        return 0
    if op.name == "cast":
        source, result = op.operands[0].dtype, op.result.dtype
        is_by_hand = result.is_narrow_float or (source.is_narrow_float and source is not dtypes.bfloat16)
        return 8 if is_by_hand or (source.is_float and result.is_integer) else 1
    return COSTLY if op.name in _FUNCTIONS else 1 if op.result.dtype.is_integer else 2


def _expression(f: Function, op: ir.Op, read: Reader, cost: int) -> None:
    tiles = [(x, f.tile(x)) for x in op.operands]
    tile = Tile(
        read,
        cost=cost + sum(tile.cost for _, tile in tiles),
        arrays=frozenset().union(*(tile.arrays for _, tile in tiles)),
        is_aligned=all(tile.is_aligned and x.shape == op.result.shape for x, tile in tiles if tile.arrays),
        depth=1 + max(tile.depth for _, tile in tiles),
    )
    f.define(op.result, tile)


def _elementwise(f: Function, op: ir.Op) -> None:
    readers = [f.reader(x) for x in op.operands]

    _expression(f, op, lambda index: f.expression(op, [read(index) for read in readers]), _cost(op))


def _cast(f: Function, op: ir.Op) -> None:
    if tile := widened(f, op):
        f.tiles[op.result] = tile
    else:
        _elementwise(f, op)


def _mask(f: Function, op: ir.Op) -> None:
    x, fill, *extents = op.operands
    read = f.reader(x)

    def masked(index: Index) -> str:
        cut = zip(index, extents, x.shape, strict=True)
        inside = " & ".join(f"({i} < {f.scalar(n)})" for i, n, size in cut if not ir.is_const(n, size))
        return f"({c_type(op.result)})({inside or 'true'} ? {read(index)} : {f.scalar(fill)})"

    _expression(f, op, masked, 2)


def _extent(f: Function, op: ir.Op) -> None:
    f.define_scalar(op.result, f"extent({', '.join(map(f.scalar, op.operands))}, {op.attrs['capacity']})")


def _undefined(f: Function, op: ir.Op) -> None:
    f.define(op.result, Tile(lambda _: f"({c_type(op.result)})0"))


def _iota(f: Function, op: ir.Op) -> None:
    f.define(op.result, Tile(lambda index: f"({c_type(op.result)}){index[op.attrs['axis']]}"))


def _moved(f: Function, op: ir.Op, source: Callable[[Index], Index], axes: Sequence[int | None]) -> None:
    """The result reads its operand at `source(index)`, and each of its axes runs along one of `axes`."""
    tile, place = f.tile(op.operands[0]), None
    if old := tile.place:
        pointer = total([old.pointer, old.offset(source(["0"] * len(axes)))])
        place = Place(pointer, old.type, tuple("0" if axis is None else old.strides[axis] for axis in axes))
    moved = Tile(lambda i: tile.read(source(i)), place, tile.cost, tile.arrays, False, depth=tile.depth + 1)
    f.define(op.result, moved)


def _transpose(f: Function, op: ir.Op) -> None:
    order = op.attrs["order"]
    _moved(f, op, lambda index: [index[order.index(axis)] for axis in range(len(order))], order)


def _slice(f: Function, op: ir.Op) -> None:
    starts = op.attrs["starts"]

    def source(index: Index) -> Index:
        return [total([i, str(start)]) for i, start in zip(index, starts, strict=True)]

    _moved(f, op, source, range(len(starts)))


def _reshape(f: Function, op: ir.Op) -> None:
    (x,), shape = op.operands, op.result.shape
    old, new = ([axis for axis, size in enumerate(s) if size > 1] for s in (x.shape, shape))
    if [x.shape[axis] for axis in old] == [shape[axis] for axis in new]:
        forward, back = dict(zip(old, new, strict=True)), dict(zip(new, old, strict=True))

        def source(index: Index) -> Index:
            return [index[forward[axis]] if axis in forward else "0" for axis in range(len(x.shape))]

        return _moved(f, op, source, [back.get(axis) for axis in range(len(shape))])
    tile = f.tile(x)
    if tile.place is None or tile.place.strides != dense_strides(x.shape):
        tile = f.copied(x, tile.read)
    place = replace(place_of(tile), strides=dense_strides(shape))
    f.define(op.result, Tile(place.read, place, arrays=tile.arrays, is_aligned=False))


RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    "cast": _cast, "mask": _mask, "extent": _extent, "undefined": _undefined, "iota": _iota,
    "transpose": _transpose, "slice": _slice, "reshape": _reshape,
}  # fmt: skip
