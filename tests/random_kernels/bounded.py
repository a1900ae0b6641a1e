"""NumPy arrays in which each element has a radius: how far from it a correct implementation may land."""

import functools
import math
import operator

import numpy as np

from random_kernels import dtypes

_FUNCTION_ULPS = 4  # CUDA states at most 2 for the functions here
_FUNCTIONS = {"rsqrt": lambda x: 1 / np.sqrt(x), "erf": np.vectorize(math.erf, otypes=[float])}
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


class Ambiguous(Exception):
    """Correct implementations could disagree by too much for this kernel and data to be a test."""


class Span:
    def __init__(self, start, stop):
        self.start, self.stop = start, stop

    def __len__(self):
        return self.stop - self.start

    def indices(self):
        return Array(np.arange(self.start, self.stop))


def lengths(shape):
    return [
        n.stop - n.start if isinstance(n, Span) else n for n in (shape if type(shape) is tuple else [shape])
    ]


def _plain_key(key):
    def plain(item):
        if isinstance(item, Span):
            return slice(item.start, item.stop)
        return item.value if isinstance(item, Array) else item

    return tuple(map(plain, key if type(key) is tuple else [key]))


class Array:
    """Tiles are values, so there are no in-place operators."""

    products = None  # for a result of `@`: what `_summing_error` needs, should a sum take it in

    def __init__(self, value, radius=None):
        self.value = np.asarray(value)
        self.radius = np.zeros(self.value.shape) if radius is None else np.asarray(radius)
        self.dtype, self.shape = dtypes.NAMES[self.value.dtype], self.value.shape

    @property
    def wide(self):
        return self.value.astype(np.float64)

    @property
    def certain(self):
        if self.radius.any():
            raise Ambiguous("a step function of an inexact value")
        return self.value

    @property
    def T(self):
        return self.moved(np.transpose)

    def moved(self, function):
        return Array(function(self.value), function(self.radius))

    def __getitem__(self, key):
        key = _plain_key(key)
        part = self.moved(operator.itemgetter(key))
        part.origin = self, key
        return unboxed(part)

    def __setitem__(self, key, x):
        x, key = boxed(x).astype(self.dtype), _plain_key(key)
        self.value[key], self.radius[key] = x.value.copy(), x.radius.copy()

    def copy(self):
        return self.moved(np.copy)

    def transpose(self, *axes):
        return self.moved(lambda x: x.transpose(axes))

    def reshape(self, *shape):
        return self.moved(lambda x: x.reshape(lengths(shape)))

    def view(self, dtype):
        return Array(self.certain.copy().view(dtypes.NUMPY[dtype]))

    def astype(self, dtype):
        if dtype == self.dtype:
            return self.copy()
        value = dtypes.convert(self.value, dtype)
        if not self.radius.any():
            return Array(value)
        ends = [dtypes.convert(np.asarray(self.wide + side * self.radius), dtype) for side in (-1, 1)]
        result = _within(value, _spread(value, ends) * (self.radius > 0))
        if dtype == "bool" and np.any((self.radius > 0) & (abs(self.wide) <= self.radius)):
            raise Ambiguous("the truth of a value that may be zero")
        return result if dtype in dtypes.FLOATS else Array(result.certain)

    def __bool__(self):
        return bool(self.certain)

    def __neg__(self):
        return self._mirrored(np.negative)

    def __abs__(self):
        return self._mirrored(np.abs)

    def _mirrored(self, function):
        value = function(dtypes.convert(self.value, dtypes.working(self.dtype)))
        return Array(dtypes.convert(np.asarray(value), self.dtype), self.radius.copy())

    def __invert__(self):
        return Array(~self.value)

    def __matmul__(self, other):
        return matmul(self, other)

    def _summed(self, function):
        x = self.astype(dtypes.summed(self.dtype))
        if x.dtype not in dtypes.FLOATS:
            return unboxed(Array(function(x.value)))
        terms = function(np.ones(x.shape))
        error = _summing_error(function(abs(x.wide)), terms, _quantum(x), x.dtype)
        return _within(np.asarray(function(x.wide)).astype(x.dtype), function(x.radius) + error)

    def _multiplied(self, function):
        x = self.astype(dtypes.summed(self.dtype))
        if x.dtype in dtypes.FLOATS and np.any(abs(x.certain) != 1):
            raise Ambiguous("a product of floats could overflow in one order and not in another")
        return unboxed(Array(function(x.value)))

    def _extreme(self, function, axis, keepdims):
        x = dtypes.convert(self.value, dtypes.working(self.dtype))
        value = dtypes.convert(np.asarray(function(x, axis, keepdims=keepdims)), self.dtype)
        return unboxed(_within(value, self.radius.max(axis, keepdims=keepdims)))

    def sum(self, axis=None, keepdims=False):
        return self._summed(lambda x: x.sum(axis, keepdims=keepdims))

    def cumsum(self, axis=None):
        return self._summed(lambda x: x.cumsum(axis))

    def _running(self, function, axis, reverse):
        order = _plain_key((*[slice(None)] * axis, slice(None, None, -1 if reverse else 1)))
        x = dtypes.convert(self.certain, dtypes.working(self.dtype))
        return Array(dtypes.convert(function.accumulate(x[order], axis)[order], self.dtype))

    def cummax(self, axis, reverse):
        return self._running(np.maximum, axis, reverse)

    def cummin(self, axis, reverse):
        return self._running(np.minimum, axis, reverse)

    def prod(self, axis=None, keepdims=False):
        return self._multiplied(lambda x: x.prod(axis, keepdims=keepdims))

    def cumprod(self, axis=None):
        return self._multiplied(lambda x: x.cumprod(axis))

    def mean(self, axis=None, keepdims=False):
        total = boxed(self.sum(axis, keepdims))
        return total / (self.value.size // total.value.size)

    def var(self, axis=None, keepdims=False):
        centre = self.mean(axis, True)
        return ((self.astype(centre.dtype) - centre) ** 2).mean(axis, keepdims)

    def max(self, axis=None, keepdims=False):
        return self._extreme(np.max, axis, keepdims)

    def min(self, axis=None, keepdims=False):
        return self._extreme(np.min, axis, keepdims)

    def any(self, axis=None, keepdims=False):
        return self.astype("bool").max(axis, keepdims)

    def all(self, axis=None, keepdims=False):
        return self.astype("bool").min(axis, keepdims)

    @property
    def keys(self):
        return dtypes.convert(self.certain, dtypes.working(self.dtype))

    def argmax(self, axis=None, keepdims=False):
        return unboxed(Array(self.keys.argmax(axis, keepdims=keepdims)))

    def argmin(self, axis=None, keepdims=False):
        return unboxed(Array(self.keys.argmin(axis, keepdims=keepdims)))


def boxed(x):
    return x if isinstance(x, Array) else Array(x)


def unboxed(x):
    """One integer is a Python integer."""
    return int(x.value) if not x.shape and x.dtype in dtypes.INTEGERS and x.dtype != "uint64" else x


def _spread(value, ends):
    centre = value.astype(np.float64)
    low, high = (np.where(end == value, 0, abs(end.astype(np.float64) - centre)) for end in ends)
    return np.where(np.isnan(centre), 0, np.maximum(low, high))


def _within(value, radius):
    radius = np.where(np.isfinite(value.astype(np.float64)), radius, 0)
    if not np.isfinite(radius).all():
        raise Ambiguous("a value is on the edge of overflow, or of a function's domain")
    return Array(value, radius)


def _quantum(x):
    """The greatest power of two that divides every element; 0 if some are inexact."""
    if x.radius.any():
        return 0.0
    wide = x.wide
    fractions, exponents = np.frexp(wide[np.isfinite(wide) & (wide != 0)])
    digits = np.ldexp(fractions, 53).astype(np.int64)
    return np.ldexp((digits & -digits).astype(float), exponents - 53).min(initial=2.0**100)


def _summing_error(magnitude, terms, quantum, dtype):
    """For any order, and for adders that truncate. It is none if every partial sum is representable."""
    epsilon = float(np.finfo(dtype).eps)
    return np.where(magnitude * epsilon < quantum, 0, terms * epsilon * magnitude)


def result_type(*operands):
    """Tiles outrank typed scalars, and those Python's, unless the lower is of a higher category."""
    arrays = [x for x in operands if isinstance(x, Array)]
    numbers = [
        {bool: "bool", int: "int64", float: "float32"}[type(x)] for x in operands if type(x) is not Array
    ]
    tiers = [x.dtype for x in arrays if x.shape], [x.dtype for x in arrays if not x.shape], numbers
    return max((functools.reduce(dtypes.promote, tier) for tier in tiers if tier), key=dtypes.category)


def binary(name, x, y):
    dtype, function = result_type(x, y), getattr(operator, f"__{name}__", None) or getattr(np, name)
    if name == "truediv" and dtype not in dtypes.FLOATS:
        dtype = "float32"
    if name in _COMPARISONS:
        keep = dtype in dtypes.INTEGERS
        return Array(
            function(*(v if keep and type(v) is int else boxed(v).astype(dtype).keys for v in (x, y)))
        )
    a, b = (boxed(v).astype(dtypes.working(dtype)) for v in (x, y))
    if dtype not in dtypes.FLOATS or name in ("floordiv", "mod"):
        return Array(function(a.certain, b.certain)).astype(dtype)
    if name == "pow" and type(y) is int and y == 2:
        name, function, b = "mul", operator.mul, a
    u, v = a.wide, b.wide
    exact = np.asarray(function(u, v))
    value, radius = exact.astype(a.dtype), np.zeros(exact.shape)
    if a.radius.any() or b.radius.any():
        pole = {"truediv": b, "pow": a}.get(name)
        if pole is not None and np.any(abs(pole.wide) < pole.radius):
            raise Ambiguous("a divisor or a base may be zero")
        corners = [[function(u + i * a.radius, v + j * b.radius) for j in (-1, 1)] for i in (-1, 1)]
        radius = np.maximum(*(_spread(exact, ends) for ends in corners))
    if name not in ("maximum", "minimum"):
        # Exact operands round alike everywhere, but a loop may add a scaled `@` without rounding it.
        is_scaled = name == "mul" and any(getattr(v, "products", None) for v in (x, y))
        rounds = (a.radius + b.radius > 0) | (is_scaled & (exact.astype(a.dtype) != exact)) | (name == "pow")
        ulps = _FUNCTION_ULPS if name == "pow" else 1
        radius = radius + rounds * ulps * float(np.finfo(a.dtype).eps) * (abs(exact) + radius)
    for product, other in ((x, b), (y, a)):
        if name in ("add", "sub") and getattr(product, "products", None):
            # The other operand may be the accumulator into which the products are summed.
            magnitude, terms, quantum = product.products
            quantum = min(quantum, _quantum(other))
            radius = radius + _summing_error(magnitude + abs(other.wide), terms, quantum, product.dtype)
    return _within(value, radius).astype(dtype)


def _define_operators():
    for name in (*_COMPARISONS, *"add sub mul truediv floordiv mod pow and or xor lshift rshift".split()):  # noqa: SIM905
        setattr(Array, f"__{name}__", lambda x, y, name=name: binary(name, x, y))
        if name not in _COMPARISONS:
            setattr(Array, f"__r{name}__", lambda x, y, name=name: binary(name, y, x))


_define_operators()


def library_function(name, x):
    dtype = x.dtype if x.dtype in dtypes.FLOATS else "float32"
    x, function = x.astype(dtypes.working(dtype)), _FUNCTIONS.get(name) or getattr(np, name)
    exact, limits = function(x.wide), np.finfo(x.dtype)
    ends = [function(x.wide + side * x.radius) for side in (-1, 1)] if x.radius.any() else [exact, exact]
    radius = x.radius if name in ("sin", "cos") else _spread(exact, ends)
    # exp may go by way of exp2, which rounds its argument. Near their zeros, the others' errors are absolute.
    ulps = _FUNCTION_ULPS + (np.minimum(abs(x.wide), 1000) if name == "exp" else 0)
    scale = abs(exact) + radius + (name in ("log", "log2", "sin", "cos"))
    return _within(
        exact.astype(x.dtype), radius + ulps * float(limits.eps) * scale + float(limits.tiny)
    ).astype(dtype)


def matmul(a, b, tf32=False):
    dtype = dtypes.accumulator(a.dtype)
    if dtype not in dtypes.FLOATS:
        return Array(a.value.astype(dtype) @ b.value.astype(dtype))
    if tf32:
        a, b = (_within(x.value, x.radius + _lost_to_tf32(x)) for x in (a, b))
    u, v = abs(a.wide), abs(b.wide)
    products = u @ v, a.shape[-1], _quantum(a) * _quantum(b)
    if a.dtype in dtypes.FLOAT8 and np.any(products[0] >= products[2] * 2**13):
        raise Ambiguous("Hopper sums products of 8-bit floats in fewer bits than float32 has")
    radius = _summing_error(*products, dtype)
    if not products[2]:
        radius = radius + a.radius @ (v + b.radius) + u @ b.radius
    result = _within((a.wide @ b.wide).astype(dtype), radius)
    result.products = products
    return result


def _lost_to_tf32(x):
    return np.where((x.radius > 0) | (x.value.view(np.uint32) & 0x1FFF > 0), abs(x.wide) * 2.0**-10, 0)
