"""Elementwise work on tensors of any rank and strides."""

from collections.abc import Iterable
from typing import Any

import tilewright as tw


@tw.inline
def patches(shape: tuple[int, ...], rows: int, width: int) -> Iterable[tuple[Any, ...]]:
    """A parallel loop over indices that take `rows` by `width` elements from the last two axes."""
    return tw.parallel(shape, (*[None] * len(shape), rows, width)[-len(shape) :])


@tw.jit
def add(x: tw.Tensor, y: tw.Tensor, out: tw.Tensor, *, rows: int = 1, width: int = 2048) -> None:
    assert out.shape == x.shape == y.shape
    for i in patches(out.shape, rows, width):
        out[i] = x[i] + y[i]
