"""Rounding once, on NumPy arrays.

Rounding to nearest twice can go wrong: the first step may land on a tie of the second. Rounding to odd
picks, of the two neighbours of an inexact result, the one whose last bit is set. That is never a tie of a
type with at least two bits fewer, so a second rounding gives what a single one would have.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[Any]


def _to_odd(nearest: Floats, error: Floats) -> Floats:
    """`error` has the sign of the exact value less `nearest`."""
    is_even = nearest.view(f"u{nearest.itemsize}") & 1 == 0
    neighbour = np.nextafter(nearest, np.copysign(np.inf, error).astype(nearest.dtype))
    return np.where(is_even & (abs(error) > 0), neighbour, nearest)


def _sum_to_odd(x: Floats, y: Floats) -> Floats:
    total = np.asarray(x + y)
    part = total - x
    return _to_odd(total, (x - (total - part)) + (y - part))


def float32_to_odd(x: NDArray[Any]) -> Floats:
    """Any numbers in float32, ready to be rounded to a narrow float."""
    if x.itemsize < 4 or x.dtype == np.float32:
        return x.astype(np.float32, copy=False)
    if x.dtype.kind in "iu" and x.itemsize == 8:  # float64 holds each part exactly
        x = _sum_to_odd((x >> 32 << 32).astype(np.float64), (x & 0xFFFFFFFF).astype(np.float64))
    nearest = x.astype(np.float32)
    return _to_odd(nearest, x.astype(np.float64) - nearest)


def _fma_of_floats(x: float, y: float, z: float) -> float:
    if not (math.isfinite(x) and math.isfinite(y) and x and y):
        return x * y + z
    if not math.isfinite(z):
        return z
    exact = Fraction(x) * Fraction(y) + Fraction(z)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _wide_fma(x: Floats, y: Floats, z: Floats) -> Floats:
    """float64 holds a product of float32 exactly."""
    return _sum_to_odd(x.astype(np.float64) * y, z.astype(np.float64))


def fma(x: Floats, y: Floats, z: Floats) -> Floats:
    if x.dtype == np.float32:
        return _wide_fma(x, y, z).astype(np.float32)
    return np.asarray(np.frompyfunc(_fma_of_floats, 3, 1)(x, y, z), np.float64)


def fma_odd(x: Floats, y: Floats, z: Floats) -> Floats:
    return float32_to_odd(_wide_fma(x, y, z))
