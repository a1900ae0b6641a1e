"""What each arithmetic operation or comparison computes, as a function of NumPy arrays.

The simulator applies these to tiles, and constant folding to floats.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.ir import rounding

Function = Callable[..., Any]


def _erf(x: NDArray[Any]) -> NDArray[Any]:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def _power(base: NDArray[Any], exponent: NDArray[Any]) -> Any:
    if base.dtype.kind == "f":
        # np.power turns a scalar exponent of 0.5 into a square root, which differs at -inf.
        return np.float_power(base, exponent).astype(base.dtype)
    result = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, result)


def _popcount(x: NDArray[Any]) -> Any:
    return np.bitwise_count(x.view(f"u{x.itemsize}")).astype(x.dtype)


def _rsqrt(x: NDArray[Any]) -> Any:
    return 1 / np.sqrt(x)


def _flushed(x: NDArray[Any]) -> Any:
    return np.where(abs(x) < 2.0**-126, x * 0, x)


_NUMPY_NAMES = {
    "neg": "negative", "not": "invert", "round": "rint", "sub": "subtract", "mul": "multiply",
    "div": "divide", "floordiv": "floor_divide", "min": "minimum", "max": "maximum", "and": "bitwise_and",
    "or": "bitwise_or", "xor": "bitwise_xor", "shl": "left_shift", "shr": "right_shift", "eq": "equal",
    "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal",
}  # fmt: skip
_OWN: dict[str, Function] = {
    "erf": _erf, "pow": _power, "popcount": _popcount, "rsqrt": _rsqrt,
    "fma": rounding.fma, "fma_odd": rounding.fma_odd,
    "exp2_ftz": lambda x: _flushed(np.exp2(x)), "reciprocal_ftz": lambda x: _flushed(1 / _flushed(x)),
}  # fmt: skip


def numpy_function(name: str) -> Function:
    """An operation that neither table lists is NumPy's function of the same name."""
    return _OWN.get(name) or getattr(np, _NUMPY_NAMES.get(name, name))
