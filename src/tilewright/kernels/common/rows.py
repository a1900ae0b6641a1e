"""Loops over the rows of a tensor of any rank."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import tilewright as tw

Band = tuple[Any, ...]
"""An index of a few neighbouring rows: an integer for each leading axis, then a span."""


@tw.inline
def patches(shape: tuple[int, ...], rows: int, width: int) -> Iterable[tuple[Any, ...]]:
    """A parallel loop over indices that take `rows` by `width` elements from the last two axes."""
    return tw.parallel(shape, (*[None] * len(shape), rows, width)[-len(shape) :])


@tw.inline
def bands(x: tw.Tensor, rows: int) -> Iterable[Band]:
    """A parallel loop over the rows of a tensor of two or more axes, `rows` at a time."""
    return tw.parallel(x.shape[:-1], (*[None] * (x.ndim - 2), rows))


class Walk(NamedTuple):
    """How a kernel passes over `rows` rows of `length` several times.

    Rows that are `held` are read once, and have one piece. Others are read again in each pass, `width` at a
    time. Either way `length` is a run-time value, so one compiled kernel serves many.
    """

    length: int
    rows: int
    width: int
    held: bool

    @tw.inline
    def open(self, band: tw.Tensor) -> Any:
        return band[:, : self.width].copy() if self.held else band

    @tw.inline
    def pieces(self) -> Iterable[Any]:
        assert not self.held or self.length <= self.width
        return (slice(self.width),) if self.held else tw.tiles(self.length, self.width)
