"""Finds the tensors among an operator's arguments, and describes how one lies in memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})
SCALAR_TYPES = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device, torch.memory_format})


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for x in values:
        if isinstance(x, Tensor):
            found.append(x)
        elif type(x) not in SCALAR_TYPES and isinstance(x, (tuple, list, slice)):
            found += tensors_in((x.start, x.stop, x.step) if isinstance(x, slice) else x)
    return found


def storage_span(x: Tensor) -> int:
    """How many elements of its storage lie from its first to its last."""
    return x.numel() and 1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))


class Geometry(NamedTuple):
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any = 0  # in elements, from the start of the tensor that it is a view of

    @property
    def axes(self) -> list[tuple[Any, Any]]:
        return list(zip(self.shape, self.strides, strict=True))

    @property
    def numel(self) -> Any:
        return math.prod(self.shape)

    def with_axes(self, axes: Sequence[tuple[Any, Any]], skipped: Any = 0) -> Geometry:
        return Geometry(tuple(n for n, _ in axes), tuple(s for _, s in axes), self.offset + skipped)

    def is_contiguous(self) -> bool:
        return not self.numel or _is_packed(self.axes[::-1])

    def is_dense(self) -> bool:
        """Whether it holds each element of a stretch of memory once."""
        return _is_packed(sorted((axis for axis in self.axes if axis[0] != 1), key=lambda axis: axis[1]))


def _is_packed(axes: Sequence[tuple[Any, Any]]) -> bool:
    expected = 1
    for size, stride in axes:
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def geometry_of(x: Tensor) -> Geometry:
    return Geometry(tuple(x.shape), x.stride())
