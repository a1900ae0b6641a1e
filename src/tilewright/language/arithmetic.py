"""Elementwise operations, with PyTorch's promotion for tiles and Python's rules for plain scalars."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from tilewright import ir
from tilewright.ir import dtypes
from tilewright.ir.ops import BITWISE, COMPARISONS, FLOAT_UNARY, FLUSHING
from tilewright.language.arrays import Operand, Tile, as_tile, describe, is_view
from tilewright.language.context import builder, current, fail
from tilewright.language.extents import broadcast

_ON_BOOLEANS = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_WRAPPING = frozenset({"add", "sub", "mul", "and", "or", "xor"})  # the low bits of operands decide theirs
_PYTHON_TYPES: dict[object, ir.DType] = {bool: dtypes.bool_, int: dtypes.int64, float: dtypes.float64}


def as_dtype(dtype: object) -> ir.DType:
    if isinstance(dtype, type) and dtype in _PYTHON_TYPES:
        return _PYTHON_TYPES[dtype]
    if not isinstance(dtype, ir.DType):
        hint = "A shape is one tuple, as in tw.zeros((m, n))." if isinstance(dtype, int | Tile) else ""
        fail(f"expected a dtype such as tw.float32, not {describe(dtype)}", hint=hint)
    return dtype


def result_type(tiles: Sequence[Tile]) -> ir.DType:
    """Tiles outrank typed scalars, and those outrank Python's, unless the lower is of a higher category."""
    tiers = [
        [t.dtype for t in tiles if t.ndim],
        [t.dtype for t in tiles if not t.ndim and not t.weak],
        [t.dtype for t in tiles if t.weak],
    ]
    result: ir.DType | None = None
    for tier in filter(None, tiers):
        dtype = reduce(dtypes.promote, tier)
        if result is None:
            result = dtype
        elif dtypes.category(dtype) > dtypes.category(result):
            result = dtypes.float32 if dtype.is_float and tier is tiers[2] else dtype
    assert result is not None
    return result


def working_type(dtype: ir.DType) -> ir.DType:
    return dtypes.float32 if dtype.is_narrow_float else dtype


def _default_float(weak: bool) -> ir.DType:
    return dtypes.float64 if weak else dtypes.float32


def astype(x: Operand, dtype: ir.DType) -> Tile:
    tile = as_tile(x)
    return Tile(builder().cast(tile.value, as_dtype(dtype)), tile.extents)


def bitcast(x: Operand, dtype: ir.DType) -> Tile:
    tile, dtype = as_tile(x), as_dtype(dtype)
    if dtype.itemsize != tile.dtype.itemsize or dtypes.bool_ in (dtype, tile.dtype):
        fail(f"cannot view {tile.dtype} as {dtype}: both must be numbers of one width")
    type = ir.tile_type(dtype, tile.value.shape)
    result = Tile(builder().emit("bitcast", [tile.value], type), tile.extents)
    result.stands_for_view = is_view(x)
    return result


def unary(name: str, x: Operand) -> Tile:
    b, tile = builder(), as_tile(x)
    dtype = tile.dtype
    if dtype is dtypes.bool_ and (tile.weak or name == "popcount"):
        dtype = dtypes.int64
    if name in ("floor", "ceil", "round") and not dtype.is_float:
        return tile
    if name in FLOAT_UNARY and not dtype.is_float:
        dtype = _default_float(tile.weak)
    if (name in ("not", "popcount") and dtype.is_float) or (name == "neg" and dtype is dtypes.bool_):
        fail(f"this operation is not defined on {dtype}")
    if name == "abs" and dtype.kind in ("bool", "uint"):
        return tile
    if name in FLUSHING and dtype is dtypes.float64:
        name = name.removesuffix("_ftz")
    value = b.apply(name, b.cast(tile.value, working_type(dtype)))
    return Tile(b.cast(value, dtype), tile.extents, tile.weak)


def binary(name: str, x: Operand, y: Operand) -> Tile:
    b, tiles = builder(), [as_tile(x), as_tile(y)]
    weak = all(tile.weak for tile in tiles)
    dtype = _operand_type(name, tiles, weak)
    if dtype is dtypes.bool_:
        name = _ON_BOOLEANS.get(name, name)
    values, _, extents = broadcast(tiles)
    if name in COMPARISONS:
        return Tile(_compare(name, values, dtype), extents, weak)
    # As in PyTorch, a scalar meets a narrow float in float32, without being rounded first.
    working = working_type(dtype) if name in _WRAPPING else _holding(working_type(dtype), values)
    left, right = (b.cast(value, working) for value in values)
    if weak:
        _demand_defined(name, right)
    if name == "pow" and (ir.is_const(right, 2) or (ir.is_const(right, 3) and not weak)):
        square = b.apply("mul", left, left)
        value = square if ir.is_const(right, 2) else b.apply("mul", square, left)
    elif name == "add" and (operands := _scaled_dot(left, right) or _scaled_dot(right, left)):
        value = b.apply("fma", *operands)
    else:
        value = b.apply(name, left, right)
    return Tile(b.cast(value, dtype), extents, weak)


def _scaled_dot(acc: ir.Value, term: ir.Value) -> list[ir.Value]:
    """The operands of an `fma`, for `acc + scale * (a @ b)` on a tile that a loop carries.

    No other sum is fused. This one goes on with the sum inside `@`, whose rounding is the target's own.
    """
    scaling = term.made_by("mul") if acc.op is None and acc.is_tile and acc.type == term.type else None
    if scaling and acc.dtype.is_float and any(x.made_by("dot", "mma") for x in scaling.operands):
        return [*scaling.operands, acc]
    return []


def fma(a: Operand, b: Operand, c: Operand) -> Tile:
    """`a * b + c`, rounded once. Written with operators, the product is rounded first."""
    build, tiles = builder(), [as_tile(a), as_tile(b), as_tile(c)]
    dtype = result_type(tiles)
    if not dtype.is_float:
        return binary("add", binary("mul", tiles[0], tiles[1]), tiles[2])
    values, _, extents = broadcast(tiles)
    operands = [build.cast(value, working_type(dtype)) for value in values]
    value = build.apply("fma_odd" if dtype.is_narrow_float else "fma", *operands)
    return Tile(build.cast(value, dtype), extents, all(tile.weak for tile in tiles))


def _holding(dtype: ir.DType, values: Sequence[ir.Value]) -> ir.DType:
    """`dtype`, or int64 if it is a narrower integer type that would change one of the values."""
    is_narrow = dtype.is_integer and dtype.itemsize < 8
    return dtypes.int64 if is_narrow and not all(value.facts.fits(dtype) for value in values) else dtype


def _compare(name: str, values: Sequence[ir.Value], dtype: ir.DType) -> ir.Value:
    b, kinds = builder(), [value.dtype for value in values]
    is_unsigned = dtype.is_integer and dtypes.uint64 in kinds
    dtype = dtypes.uint64 if is_unsigned else _holding(dtype, values)
    holds = b.apply(name, *(b.cast(b.cast(value, dtype), working_type(dtype)) for value in values))
    for side, value in enumerate(values):
        if is_unsigned and value.facts.low < 0:  # no type holds both operands
            is_negative = b.apply("lt", value, ir.constant(0, value.dtype))
            holds = b.apply("select", is_negative, b.apply(name, side, 1 - side), holds)
    return holds


def _operand_type(name: str, tiles: Sequence[Tile], weak: bool) -> ir.DType:
    dtype = result_type(tiles)
    if name in BITWISE and dtype.is_float:
        fail(f"bit operations need integers or booleans, not {dtype}")
    if not dtype.is_float and (name == "div" or (name == "pow" and weak and tiles[1].value.facts.high < 0)):
        return _default_float(weak)
    if dtype is dtypes.bool_ and name not in COMPARISONS | {"and", "or", "xor", "min", "max"}:
        if name == "sub" and not weak:
            fail("booleans cannot be subtracted", hint="Use ^, or convert them with .astype(tw.int32).")
        return dtype if name in _ON_BOOLEANS and not weak else dtypes.int64
    return dtype


def _demand_defined(name: str, right: ir.Value) -> None:
    """What Python raises an error for."""
    zero = ir.constant(0, right.dtype)
    if name in ("div", "floordiv", "mod"):
        current().demand(builder().apply("ne", right, zero), "division by zero")
    elif name in ("shl", "shr", "pow") and right.dtype.is_integer:
        what = "an integer power" if name == "pow" else "a shift"
        current().demand(builder().apply("ge", right, zero), f"{what} cannot be negative, but is ", right)


def where(condition: Operand, x: Operand, y: Operand) -> Tile:
    """`x` where the condition holds, and `y` elsewhere."""
    b, tiles = builder(), [as_tile(condition), as_tile(x), as_tile(y)]
    weak = all(tile.weak for tile in tiles)
    dtype = result_type(tiles[1:])
    if dtype.is_float and tiles[1].weak and tiles[2].weak:
        dtype = _default_float(weak)
    for tile in tiles[1:]:
        if dtype.is_integer and isinstance(tile.value, ir.Const) and not tile.value.facts.fits(dtype):
            fail(f"{tile.value} does not fit in {dtype}", hint="Convert the other operand with .astype(...).")
    (test, first, second), _, extents = broadcast(tiles)
    value = b.apply("select", b.cast(test, dtypes.bool_), b.cast(first, dtype), b.cast(second, dtype))
    return Tile(value, extents, weak)
