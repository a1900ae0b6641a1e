"""Element types by name, with the language's stated rules for them, written apart from the compiler's."""

import ml_dtypes
import numpy as np

SIGNED = ["int8", "int16", "int32", "int64"]
UNSIGNED = ["uint8", "uint16", "uint32", "uint64"]
INTEGERS = SIGNED + UNSIGNED
FLOAT8 = ["float8_e4m3fn", "float8_e5m2"]
NARROW = [*FLOAT8, "float16", "bfloat16"]
FLOATS = [*NARROW, "float32", "float64"]
ALL = ["bool", *INTEGERS, *FLOATS]
NUMPY = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in ALL}
NAMES = {dtype: name for name, dtype in NUMPY.items()}


def itemsize(dtype):
    return NUMPY[dtype].itemsize


def category(dtype):
    return 2 if dtype in FLOATS else int(dtype != "bool")


def promote(a, b):
    if a == b or category(a) != category(b):
        return max(a, b, key=category)
    if a in INTEGERS:
        common = NAMES[np.promote_types(a, b)]
        return common if common in INTEGERS else "int64"
    if itemsize(a) == itemsize(b):
        return "float16" if a in FLOAT8 else "float32"
    return max(a, b, key=itemsize)


def working(dtype):
    return "float32" if dtype in NARROW else dtype


def summed(dtype):
    return working(dtype) if dtype in FLOATS or dtype == "uint64" else "int64"


def accumulator(dtype):
    return "int32" if dtype in INTEGERS and itemsize(dtype) < 4 else working(dtype)


def _nearest(x, dtype):
    """Rounded to the digits that `dtype` has, but still wide."""
    x, limits = np.asarray(x, np.longdouble), ml_dtypes.finfo(NUMPY[dtype])
    last_digit = np.maximum(np.frexp(x)[1] - 1, limits.minexp) - limits.nmant
    return np.ldexp(np.rint(np.ldexp(x, -last_digit)), last_digit)


def convert(x, dtype):
    source = NAMES[x.dtype]
    if source == dtype:
        return x
    if source in NARROW or dtype in NARROW:
        x = (_nearest(x, dtype) if dtype in NARROW and itemsize(source) >= 4 else x).astype(np.float32)
    if dtype in FLOAT8:
        top = float(ml_dtypes.finfo(NUMPY[dtype]).max)
        x = np.clip(x, -top, top)
    if source in FLOATS and dtype in INTEGERS:
        wide = np.iinfo("uint64" if dtype == "uint64" else "int64")
        x = np.nan_to_num(x.astype(np.float64))
        high = x >= float(wide.max)
        x = np.where(high, wide.max, np.where(high, 0, np.maximum(x, wide.min)).astype(wide.dtype))
    return np.asarray(x).astype(NUMPY[dtype])
