"""Scalar operations on Python numbers: what folding and the host compute."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.ir import dtypes
from tilewright.ir.dtypes import DType
from tilewright.ir.functions import numpy_function
from tilewright.ir.nodes import Number, Op
from tilewright.ir.ops import FMAS
from tilewright.ir.rounding import float32_to_odd

_FLOAT8_MAX = {dtypes.float8_e4m3fn: 448.0, dtypes.float8_e5m2: 57344.0}


def convert(number: Number, dtype: DType) -> Number:
    """`number` as the `cast` operation converts it."""
    if dtype is dtypes.bool_:
        return bool(number)
    if dtype is dtypes.float64:
        return float(number)
    if dtype.is_float:
        if dtype in _FLOAT8_MAX and abs(number) > _FLOAT8_MAX[dtype]:
            number = math.copysign(_FLOAT8_MAX[dtype], number)
        with np.errstate(all="ignore"):
            x = np.array(number if isinstance(number, float) or abs(number) < 1 << 63 else float(number))
            return float((float32_to_odd(x) if dtype.is_narrow_float else x).astype(dtype.numpy))
    if isinstance(number, float):
        low, high = (dtype if dtype is dtypes.uint64 else dtypes.int64).bounds
        number = 0 if math.isnan(number) else int(min(max(number, low), high))
    low, high = dtype.bounds
    return (int(number) - low) % (high - low + 1) + low


def identity(kind: str, dtype: DType) -> Number:
    """The value that a fold of `kind` starts from."""
    if kind in ("add", "mul"):
        return convert(kind == "mul", dtype)
    low, high = (-math.inf, math.inf) if dtype.is_float else dtype.bounds
    return low if kind == "max" else high


def _power(base: int, exponent: int) -> int:
    if exponent >= 0:
        return pow(base, exponent, 1 << 64)
    return int(base ** (exponent % 2)) if abs(base) == 1 else 0


_AS_IN_PYTHON = ("add", "sub", "mul", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")
_INTEGER: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _AS_IN_PYTHON},
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "min": min,
    "max": max,
    "pow": _power,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "shl": lambda a, b: a << b if 0 <= b < 64 else 0,
    "shr": lambda a, b: a >> (b if 0 <= b < 64 else 64),
}


def compute(name: str, operands: Sequence[Any], source: DType, result: DType) -> Number:
    """An elementwise operation on numbers whose type is `source`."""
    x = operands[0]
    if not source.is_float and name in _INTEGER:
        return convert(_INTEGER[name](*operands), result)
    match name:
        case "select":
            return convert(operands[1] if x else operands[2], result)
        case "cast" | "broadcast":
            return convert(x, result)
        case "not":
            return not x if source is dtypes.bool_ else convert(~x, result)
        case "popcount":
            return int(x % (1 << 8 * source.itemsize)).bit_count()
        case "bitcast":
            return convert(np.array(x, source.numpy).view(result.numpy).item(), result)
    with np.errstate(all="ignore"):
        working = source.numpy if name in FMAS else np.float64
        return convert(float(numpy_function(name)(*(np.array(x, working) for x in operands))), result)


def evaluate(op: Op, operands: Sequence[Any]) -> Number:
    """The result of a scalar `extent` or elementwise operation."""
    if op.name == "extent":
        return int(min(max(operands[1] - operands[0], 0), op.attrs["capacity"]))
    return compute(op.name, operands, op.operands[-1].dtype, op.result.dtype)
