"""Elementwise functions, under NumPy's names. Narrow floats are computed in float32 and rounded back."""

from __future__ import annotations

import math
from typing import Any

from tilewright.ir import dtypes
from tilewright.language.arithmetic import binary, fma, unary, working_type
from tilewright.language.arrays import Array, Operand, Tile, as_tile, describe
from tilewright.language.context import fail


def exp(x: Operand) -> Tile:
    """e to the power `x`."""
    return unary("exp", x)


def exp2(x: Operand, *, flush: bool = False) -> Tile:
    """2 to the power `x`. With `flush`, a float32 result below 2 ** -126 is 0, which is faster on CUDA."""
    return unary("exp2_ftz" if flush else "exp2", x)


def expm1(x: Operand) -> Tile:
    """exp(x) - 1, which stays accurate where `x` is small."""
    return unary("expm1", x)


def log(x: Operand) -> Tile:
    """The natural logarithm."""
    return unary("log", x)


def log1p(x: Operand) -> Tile:
    """log(1 + x), which stays accurate where `x` is small."""
    return unary("log1p", x)


def log2(x: Operand) -> Tile:
    """The logarithm to base 2."""
    return unary("log2", x)


def sqrt(x: Operand) -> Tile:
    """The square root."""
    return unary("sqrt", x)


def rsqrt(x: Operand) -> Tile:
    """One over the square root."""
    return unary("rsqrt", x)


def reciprocal(x: Operand, *, flush: bool = False) -> Tile:
    """One over `x`, within 1 ulp. `flush` is as in `exp2`, and holds for `x` too."""
    tile = as_tile(x)
    typed = tile.astype(tile.dtype if tile.dtype.is_float else dtypes.float32)
    return unary("reciprocal_ftz" if flush else "reciprocal", typed)


def sin(x: Operand) -> Tile:
    """The sine of an angle in radians."""
    return unary("sin", x)


def cos(x: Operand) -> Tile:
    """The cosine of an angle in radians."""
    return unary("cos", x)


def tanh(x: Operand) -> Tile:
    """The hyperbolic tangent."""
    return unary("tanh", x)


def erf(x: Operand) -> Tile:
    """The error function."""
    return unary("erf", x)


def floor(x: Operand) -> Tile:
    """The greatest whole number not above `x`, in the type of `x`."""
    return unary("floor", x)


def ceil(x: Operand) -> Tile:
    """The least whole number not below `x`, in the type of `x`."""
    return unary("ceil", x)


def cdiv(x: Any, y: Any) -> Any:
    """The quotient of two integers, rounded up. It works outside a kernel too."""
    if not (isinstance(x, Array) or isinstance(y, Array)):
        return -(-x // y)
    a, b = as_tile(x), as_tile(y)
    if a.dtype.is_float or b.dtype.is_float:
        fail(f"cdiv takes integers, not {describe(x)} and {describe(y)}", hint="Use tw.ceil(x / y).")
    if a.weak and b.weak and b.value.facts.low > 0 and a.value.facts.high + b.value.facts.high < 1 << 63:
        return (a + (b - 1)) // b  # the form whose bounds the compiler knows best, where it cannot overflow
    return a // b + (a % b != 0)


def round(x: Operand) -> Tile:
    """The nearest whole number, with halves going to the even one, in the type of `x`."""
    return unary("round", x)


def abs(x: Operand) -> Tile:
    """The absolute value."""
    return unary("abs", x)


def popcount(x: Operand) -> Tile:
    """The number of bits that are set, in the type of `x`."""
    return unary("popcount", x)


def maximum(x: Operand, y: Operand) -> Tile:
    """The greater of each pair; NaN if either is."""
    return binary("max", x, y)


def minimum(x: Operand, y: Operand) -> Tile:
    """The lesser of each pair; NaN if either is."""
    return binary("min", x, y)


def clip(x: Operand, low: Operand | None, high: Operand | None) -> Tile:
    """`x` kept between `low` and `high`; None leaves a side open."""
    raised = as_tile(x) if low is None else maximum(x, low)
    return raised if high is None else minimum(raised, high)


def sigmoid(x: Operand) -> Tile:
    """1 / (1 + exp(-x))."""
    tile = as_tile(x)
    dtype = tile.dtype if tile.dtype.is_float else dtypes.float32
    # A quarter of the divisor has a reciprocal that is never subnormal, so nothing is flushed.
    quarter = fma(exp(-tile.astype(working_type(dtype))), 0.25, 0.25)
    return (reciprocal(quarter, flush=True) * 0.25).astype(dtype)


def isnan(x: Operand) -> Tile:
    """Which elements are NaN."""
    tile = as_tile(x)
    return binary("ne", tile, tile)


def isinf(x: Operand) -> Tile:
    """Which elements are infinite."""
    tile = as_tile(x)
    return binary("eq", abs(tile.astype(working_type(tile.dtype))), math.inf)


def isfinite(x: Operand) -> Tile:
    """Which elements are neither infinite nor NaN."""
    tile = as_tile(x)
    return binary("lt", abs(tile.astype(working_type(tile.dtype))), math.inf)
