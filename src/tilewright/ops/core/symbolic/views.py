"""The sizes and strides that torch gives to views and new tensors, worked out for symbolic sizes.

A rule takes the geometry of a tensor and the other arguments of a call that torch has accepted. It looks at
every size on which torch's acceptance rests, so that those are guarded too. No tensor here is empty.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.ops.core.tensors import Geometry


class NoRule(Exception):
    """These arguments have a form that the rule does not know."""


def _listed(items: tuple[Any, ...]) -> list[Any]:
    """Torch takes `f(2, 3)` and `f((2, 3))` alike."""
    found = list(items[0] if len(items) == 1 and isinstance(items[0], (tuple, list)) else items)
    if not all(isinstance(n, (int, torch.SymInt)) for n in found):
        raise NoRule
    return found


def _packed(shape: Sequence[Any], innermost_first: Sequence[int]) -> Geometry:
    strides, step = [0] * len(shape), 1
    for axis in innermost_first:
        strides[axis], step = step, step * shape[axis]
    return Geometry(tuple(shape), tuple(strides))


def contiguous(*size: Any) -> Geometry:
    shape = _listed(size)
    return _packed(shape, range(len(shape))[::-1])


def like(x: Geometry, found: Sequence[int]) -> Geometry:
    """For `empty_like`, whose result had the strides `found`."""
    if x.is_dense():
        return Geometry(x.shape, x.strides)
    # Torch orders the axes by these comparisons alone, so the order that it found holds while they do.
    for (m, s), (n, t) in itertools.combinations(x.axes, 2):
        _ = s and t and (s < t or s > t or m < n or m > n)
    return _packed(x.shape, sorted(range(len(found)), key=lambda axis: (found[axis], x.shape[axis] > 1)))


def _resolved(sizes: list[Any], total: Any) -> list[Any]:
    known = math.prod(n for n in sizes if n != -1)
    sizes = [total // known if n == -1 else n for n in sizes]
    if math.prod(sizes) != total:
        raise NoRule
    return sizes


def _view(x: Geometry, *shape: Any) -> Geometry:
    """Each run of axes that lie evenly in memory is cut up anew, from the innermost on."""
    sizes, runs = _resolved(_listed(shape), x.numel), list[tuple[Any, Any]]()
    for size, stride in x.axes[::-1]:
        if runs and (size == 1 or stride == math.prod(runs[-1])):
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        else:
            runs.append((size, stride))
    axes = []
    for length, stride in runs or [(1, 1)]:
        covered = 1
        while sizes and (covered != length or sizes[-1] == 1):
            axes.append((sizes[-1], covered * stride))
            covered *= sizes.pop()
        if covered != length:
            raise NoRule
    return x.with_axes(axes[::-1])


def _flatten(x: Geometry, start_dim: int = 0, end_dim: int = -1) -> Geometry:
    if not x.shape:
        return _view(x, 1)
    start, end = start_dim % len(x.shape), end_dim % len(x.shape) + 1
    if end == start + 1:
        return x
    return _view(x, (*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:]))


def _unflatten(x: Geometry, dim: int, sizes: Sequence[Any]) -> Geometry:
    dim %= len(x.shape)
    return _view(x, (*x.shape[:dim], *_resolved(_listed((sizes,)), x.shape[dim]), *x.shape[dim + 1 :]))


def _squeeze(x: Geometry, dim: int | Sequence[int] | None = None) -> Geometry:
    chosen = range(len(x.shape)) if dim is None else [i % max(len(x.shape), 1) for i in _listed((dim,))]
    return x.with_axes([axis for i, axis in enumerate(x.axes) if i not in chosen or axis[0] != 1])


def _unsqueeze(x: Geometry, dim: int) -> Geometry:
    axes, dim = x.axes, dim % (len(x.shape) + 1)
    axes.insert(dim, (1, math.prod(axes[dim]) if dim < len(axes) else 1))
    return x.with_axes(axes)


def _expand(x: Geometry, *size: Any) -> Geometry:
    old, axes = x.axes, list[tuple[Any, Any]]()
    for wanted in _listed(size)[::-1]:
        n, stride = old.pop() if old else (1, math.prod(axes[-1]) if axes else 0)
        if wanted != -1 and wanted != n and n != 1:
            raise NoRule
        axes.append((n, stride) if wanted in (-1, n) else (wanted, 0))
    return x.with_axes(axes[::-1])


def broadcast(x: Geometry, tensors: Sequence[Any]) -> Geometry:
    columns = itertools.zip_longest(*(other.shape[::-1] for other in tensors), fillvalue=1)
    return _expand(x, [next((n for n in column if n != 1), 1) for column in columns][::-1])


def _permute(x: Geometry, *dims: Any) -> Geometry:
    return x.with_axes([x.axes[dim] for dim in _listed(dims)])


def _transpose(x: Geometry, dim0: int, dim1: int) -> Geometry:
    axes = x.axes
    if axes:
        axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return x.with_axes(axes)


def _narrow(x: Geometry, dim: int, start: Any, length: Any) -> Geometry:
    axes = x.axes
    size, stride = axes[dim]
    if not 0 <= start <= size - length:
        raise NoRule
    axes[dim] = length, stride
    return x.with_axes(axes, start * stride)


def _select(x: Geometry, dim: int, index: Any) -> Geometry:
    return _squeeze(_narrow(x, dim, index + x.shape[dim] if index < 0 else index, 1), dim)


def _index(x: Geometry, index: Any) -> Geometry:
    items, dim = index if isinstance(index, tuple) else (index,), 0
    skipped = len(x.shape) - sum(item is not None and item is not ... for item in items)
    for item in items:
        if item is None:
            x, dim = _unsqueeze(x, dim), dim + 1
        elif item is ...:
            dim += skipped
        elif isinstance(item, slice) and item.step is None:
            size = x.shape[dim]
            start, stop = _clipped(item.start, size, 0), _clipped(item.stop, size, size)
            x, dim = _narrow(x, dim, start, stop - start), dim + 1
        elif isinstance(item, (int, torch.SymInt)) and not isinstance(item, bool):
            x = _select(x, dim, item)
        else:
            raise NoRule
    return x


def _clipped(end: Any, size: Any, default: Any) -> Any:
    return default if end is None else max(end + size, 0) if end < 0 else min(end, size)


def _as_strided(x: Geometry, size: Sequence[Any], stride: Sequence[Any]) -> Geometry:
    """Only the library's own functions have symbolic sizes, and their views stay within their tensors."""
    return Geometry(tuple(size), tuple(stride), x.offset)


def _already_contiguous(x: Geometry) -> Geometry:
    if not x.is_contiguous():
        raise NoRule
    return x


def _already_converted(x: Geometry, to: torch.dtype | torch.device | None = None) -> Geometry:
    return x


def _size(x: Geometry, dim: int | None = None) -> Any:
    return torch.Size(x.shape) if dim is None else x.shape[dim]


def _stride(x: Geometry, dim: int | None = None) -> Any:
    return x.strides if dim is None else x.strides[dim]


QUERIES: dict[str, Callable[..., Any]] = {
    "shape": _size,
    "size": _size,
    "stride": _stride,
    "numel": lambda x: x.numel,
    "nelement": lambda x: x.numel,
    "__len__": lambda x: x.shape[0],
    "is_contiguous": Geometry.is_contiguous,
}
VIEWS: dict[str, Callable[..., Geometry]] = {
    "view": _view,
    "reshape": _view,
    "flatten": _flatten,
    "unflatten": _unflatten,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "expand": _expand,
    "broadcast_to": _expand,
    "permute": _permute,
    "transpose": _transpose,
    "mT": lambda x: _transpose(x, -2, -1),
    "T": lambda x: x.with_axes(x.axes[::-1]),
    "t": lambda x: x.with_axes(x.axes[::-1]),
    "narrow": _narrow,
    "select": _select,
    "__getitem__": _index,
    "as_strided": _as_strided,
    "contiguous": _already_contiguous,
    "detach": lambda x: x,
    "to": _already_converted,
    "float": _already_converted,
}
