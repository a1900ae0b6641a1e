"""Python's own functions and comparisons, on values that are known only at run time."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from tilewright.frontend import evaluation
from tilewright.frontend.evaluation import evaluate
from tilewright.frontend.flow import truth
from tilewright.frontend.messages import holds_run_time
from tilewright.ir import dtypes
from tilewright.ir.ops import FLOAT_UNARY
from tilewright.language import arithmetic, maths
from tilewright.language.arrays import Array, Tile, as_tile, describe, scalar
from tilewright.language.context import builder, fail
from tilewright.language.loops import Span, serial_range

BINARY: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow,
    ast.MatMult: operator.matmul, ast.BitAnd: operator.and_, ast.BitOr: operator.or_,
    ast.BitXor: operator.xor, ast.LShift: operator.lshift, ast.RShift: operator.rshift,
}  # fmt: skip


def negate(x: Any) -> Any:
    return scalar(builder().apply("not", truth(x)))


def _invert(x: Any) -> Any:
    if _is_instance(x, bool):
        fail("~ on a Python boolean gives -1 or -2, which are both true", hint="Use not.")
    return evaluate(operator.invert, x)


def _combine(name: str, items: Any) -> Any:
    return scalar(reduce(partial(builder().apply, name), map(truth, items), truth(name == "and")))


def equal(a: Any, b: Any) -> Any:
    if isinstance(a, tuple | list) and isinstance(b, tuple | list) and holds_run_time([a, b]):
        is_alike = isinstance(a, list) == isinstance(b, list) and len(a) == len(b)
        return is_alike and _combine("and", map(equal, a, b))
    for x, other in ((a, b), (b, a)):
        if isinstance(x, Array) and (other is None or isinstance(other, str | dtypes.DType)):
            return False
        if isinstance(x, Array) and not x.ndim and isinstance(other, tuple | list):
            return False
        if isinstance(x, Span) and x is not other and isinstance(other, Span | Array | int):
            raise TypeError("a span cannot be compared")
    return evaluate(operator.eq, a, b)


def identical(a: Any, b: Any) -> Any:
    for x, other in ((a, b), (b, a)):
        if isinstance(x, Tile) and not x.ndim and x.dtype is dtypes.bool_ and isinstance(other, bool):
            return x == other
    return a is b


def _unequal(a: Any, b: Any) -> Any:
    return a != b if all(isinstance(x, Array | int | float) for x in (a, b)) else negate(equal(a, b))


def _contains(item: Any, items: Any) -> Any:
    if isinstance(items, Span):
        return _combine("and", [items.start <= item, item < items.stop])
    if not holds_run_time([item, items]):
        return evaluate(operator.contains, items, item)
    if isinstance(items, range):
        low, high = sorted((items[0], items[-1])) if items else (0, -1)
        return _combine("and", [low <= item, item <= high, (item - low) % abs(items.step) == 0])
    if isinstance(items, Array):
        return scalar(truth((items == item).any()))
    return _combine("or", (equal(item, x) for x in evaluation.items(items)))


UNARY: dict[type[ast.unaryop], Callable[[Any], Any]] = {
    ast.USub: partial(evaluate, operator.neg), ast.UAdd: partial(evaluate, operator.pos),
    ast.Invert: _invert, ast.Not: negate,
}  # fmt: skip
COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], Any]] = {
    ast.Lt: partial(evaluate, operator.lt), ast.LtE: partial(evaluate, operator.le),
    ast.Gt: partial(evaluate, operator.gt), ast.GtE: partial(evaluate, operator.ge),
    ast.Eq: equal, ast.NotEq: _unequal, ast.Is: identical, ast.In: _contains,
    ast.IsNot: lambda a, b: negate(identical(a, b)),
    ast.NotIn: lambda item, items: negate(_contains(item, items)),
}  # fmt: skip


def _scalar_only(x: Any, name: str, instead: str) -> Tile:
    tile = as_tile(x)
    if tile.value.type.size > 1:
        fail(f"Python's {name} takes scalars, not {describe(x)}", hint=f"Use {instead}.")
    return Tile(builder().reshape(tile.value, ()), weak=tile.weak)


def _converter(
    name: str, dtype: dtypes.DType, first: Callable[[Tile], Tile] = as_tile
) -> Callable[[Any], Any]:
    def convert(x: Any, *more: Any) -> Any:
        if more:
            fail(f"{name} takes one argument in a kernel")
        return scalar(builder().cast(first(_scalar_only(x, name, ".astype(...)")).value, dtype))

    return convert


def _extreme(name: str, beats: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def better(a: Tile, b: Tile) -> Tile:
        # For floats, Python keeps the first unless the second beats it, also where one is NaN.
        is_float = a.dtype.is_float or b.dtype.is_float
        return arithmetic.where(beats(b, a), b, a) if is_float else arithmetic.binary(name, a, b)

    def extreme(*items: Any) -> Any:
        if len(items) == 1 and isinstance(items[0], Array):
            fail(f"Python's {name} does not take {describe(items[0])}", hint=f"Use .{name}().")
        candidates = items[0] if len(items) == 1 else items
        return reduce(better, [_scalar_only(x, name, f"tw.{name}imum") for x in candidates])

    return extreme


def _length(x: Any) -> Any:
    if isinstance(x, Span):
        return scalar(x.extent)
    return x.shape[0] if isinstance(x, Array) else len(x)


def _is_instance(x: Any, kinds: Any) -> bool:
    is_number = isinstance(x, Tile) and x.weak
    return isinstance({"float": 0.0, "bool": False}.get(x.dtype.kind, 0) if is_number else x, kinds)


def _as_float(x: Any) -> Any:
    tile = _scalar_only(x, "math module", "the functions in tw")
    return tile if tile.dtype.is_float else scalar(builder().cast(tile.value, dtypes.float64))


def _on_float(function: Callable[[Tile], Tile], x: Any) -> Tile:
    return function(_as_float(x))


# `math.floor` and `math.ceil` give integers, so they have stand-ins of their own.
_MATHS = (FLOAT_UNARY & vars(math).keys()) - {"floor", "ceil"} | {"isnan", "isinf", "isfinite"}

# What stands in for a Python function when an argument is a run-time value.
STAND_INS: dict[Any, Callable[..., Any]] = {
    range: serial_range,
    len: _length,
    isinstance: _is_instance,
    min: _extreme("min", operator.lt),
    max: _extreme("max", operator.gt),
    all: partial(_combine, "and"),
    any: partial(_combine, "or"),
    divmod: lambda a, b: (a // b, a % b),
    bool: lambda x: scalar(truth(x)),
    int: _converter("int", dtypes.int64),
    float: _converter("float", dtypes.float64),
    round: _converter("round", dtypes.int64, maths.round),
    math.floor: _converter("floor", dtypes.int64, maths.floor),
    math.ceil: _converter("ceil", dtypes.int64, maths.ceil),
    math.trunc: _converter("trunc", dtypes.int64),
    math.fabs: lambda x: abs(_as_float(x)),
    math.pow: lambda x, y: _as_float(x) ** y,
    **{getattr(math, name): partial(_on_float, getattr(maths, name)) for name in _MATHS},
}
