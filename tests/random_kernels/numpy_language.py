"""A stand-in for `tw` on NumPy: loops are Python's, and spans are slices. It shares nothing with `tw`."""

import builtins
import functools
import itertools
import math

import numpy as np

import philox
from random_kernels import bounded, dtypes
from random_kernels.bounded import Array, Span, boxed

auto = 40  # any size gives the same result
inf, matmul = math.inf, bounded.matmul
maximum = functools.partial(bounded.binary, "maximum")
minimum = functools.partial(bounded.binary, "minimum")
_LIBRARY = ("exp", "exp2", "expm1", "log", "log2", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf")
_ATOMICS = {
    "add": np.add, "min": np.minimum, "max": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip


def __getattr__(name):
    if name in dtypes.ALL:
        return name
    if name in _LIBRARY:
        return functools.partial(bounded.library_function, name)
    if name in ("floor", "ceil", "round"):
        return lambda x: Array(getattr(np, name)(x.keys)).astype(x.dtype)
    if name in ("isnan", "isinf", "isfinite"):
        return lambda x: Array(getattr(np, name)(x.wide))
    if name.removeprefix("atomic_") in _ATOMICS:
        return functools.partial(_atomic, _ATOMICS[name.removeprefix("atomic_")])
    raise AttributeError(name)


def jit(function=None, **_):
    return function or jit


def tiles(stop, size, start=0):
    start, stop = (stop.start, stop.stop) if isinstance(stop, Span) else (start, stop)
    return [Span(at, min(at + size, stop)) for at in range(start, stop, size)]


def parallel(sizes, widths):
    if type(sizes) is not tuple:
        return tiles(sizes, widths) if widths else range(sizes)
    return itertools.product(*map(parallel, sizes, widths))


def unroll(loop):
    return loop


def workspace(shape, dtype):
    return zeros(shape, dtype)


def full(shape, value, dtype):
    return broadcast_to(boxed(value).astype(dtype), shape)


def zeros(shape, dtype):
    return full(shape, 0, dtype)


def arange(*bounds):
    return Array(np.arange(*bounds))


def broadcast_to(x, shape):
    return x.moved(lambda v: np.broadcast_to(v, bounded.lengths(shape)).copy())


def pad(x, widths):
    return x.moved(lambda v: np.pad(v, widths))


def _joined(function, *operands):
    arrays = [boxed(x).astype(bounded.result_type(*operands)) for x in operands]
    return Array(function([x.value for x in arrays]), function([x.radius for x in arrays]))


def concatenate(arrays, axis):
    return _joined(lambda xs: np.concatenate(xs, axis), *arrays)


def stack(arrays, axis):
    return _joined(lambda xs: np.stack(xs, axis), *arrays)


def where(condition, x, y):
    return _joined(lambda xs: np.where(condition.value, *xs), x, y)


def take_along_axis(x, indices, axis):
    return x.moved(lambda v: np.take_along_axis(v, indices.value, axis))


def abs(x):
    return builtins.abs(x)


def clip(x, low, high):
    return minimum(maximum(x, low), high)


def fma(x, y, z):
    dtype = bounded.result_type(x, y, z)
    x, y, z = (boxed(v).astype(dtypes.working(dtype)).certain.astype(np.longdouble) for v in (x, y, z))
    exact = x * y + z
    if np.any((exact.astype(np.float64) != exact) & np.isfinite(exact)):
        raise bounded.Ambiguous("the reference would round twice")
    return Array(dtypes.convert(exact.astype(np.float64), dtype))


def sigmoid(x):
    return (1 / (1 + bounded.library_function("exp", -x.astype(dtypes.working(x.dtype))))).astype(x.dtype)


def cdiv(x, y):
    dtype = bounded.result_type(x, y)
    x, y = (boxed(v).astype(dtype).value.astype(object) for v in (x, y))
    return Array(np.asarray(-(-x // y) % (1 << 64)).astype(np.uint64)).astype(dtype)


def random_bits(seed, counter):
    return Array(philox.random_bits(boxed(seed).value, counter.value))


def rand(seed, counter):
    return Array(philox.rand(boxed(seed).value, counter.value))


def randn(seed, counter):
    value, radius = philox.randn(boxed(seed).value, counter.value)
    return Array(value.astype(np.float32), radius)


def popcount(x):
    return Array(np.bitwise_count(x.value.view(f"u{x.value.itemsize}")).astype(x.dtype))


def flip(x, axis):
    return x.moved(lambda v: np.flip(v, axis))


def scan(combine, xs, axis, reverse=False):
    """One element after another."""
    shape, order = np.broadcast_shapes(*(x.shape for x in xs)), -1 if reverse else 1
    if not shape[axis]:
        raise bounded.Ambiguous("an empty axis")
    xs, keys = [broadcast_to(x, shape) for x in xs], [slice(i, i + 1) for i in range(shape[axis])]
    lines = [tuple(x[(*[slice(None)] * axis, key)] for x in xs) for key in keys[::order]]
    running = list(itertools.accumulate(lines, combine))[::order]
    return [concatenate(part, axis) for part in zip(*running, strict=True)]


def reduce(combine, xs, axis, keepdims):
    return [x.moved(lambda v: v.take([-1] if keepdims else -1, axis)) for x in scan(combine, xs, axis)]


def argsort(x, axis, descending=False):
    if not descending:
        return Array(np.argsort(x.keys, axis, kind="stable"))
    return Array(x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x.keys, axis), axis, kind="stable"), axis))


def sort(x, axis, descending=False):
    return take_along_axis(x, argsort(x, axis, descending), axis)


def topk(x, k, axis, largest=True):
    places = Array(argsort(x, axis, largest).value.take(range(k), axis))
    return take_along_axis(x, places, axis), places


def store(x, index, value, *, where):
    """Indices that are not picked are first moved inside. Then each element's number leads to its place."""
    index = index if type(index) is tuple else (index,)
    inside = [
        Array(i.value.clip(-n, n - 1)) if type(i) is Array else i
        for i, n in zip(index, x.shape, strict=False)
    ]
    numbers = Array(np.arange(x.value.size).reshape(x.shape))[tuple(inside)].value
    picked, value = np.broadcast_to(boxed(where).certain, numbers.shape), boxed(value).astype(x.dtype)
    places = np.unravel_index(numbers[picked], x.shape)
    for to, source in ((x.value, value.value), (x.radius, value.radius)):
        to[places] = np.broadcast_to(source, numbers.shape)[picked]


def _atomic(function, target, x, order=None):
    """On a gather, NumPy has only a copy; `origin` leads back to the tensor."""
    (tensor, key), old = target.origin, target.copy()
    function.at(tensor.value, key, boxed(x).astype(tensor.dtype).certain)
    return old


def atomic_exchange(target, x, order=None):
    (tensor, key), old = target.origin, target.copy()
    tensor[key] = x
    return old


def atomic_cas(target, expected, x, order=None):
    return atomic_exchange(target, where(target == expected, x, target))
