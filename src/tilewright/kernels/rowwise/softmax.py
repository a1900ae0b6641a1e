"""Softmax along the last axis, and its gradient."""

import math

import tilewright as tw
from tilewright.kernels.common.rows import Walk, bands

_LOG2_E = math.log2(math.e)


@tw.inline
def decay(x: tw.Tile, top: tw.Tile) -> tw.Tile:
    """exp(x - top). Scaling only the difference keeps it exact where both are large."""
    return tw.exp2((x - top) * _LOG2_E)


@tw.jit
def softmax(x: tw.Tensor, out: tw.Tensor, *, rows: int = 1, width: int | None = None) -> None:
    """One pass, over rows that fit in registers. Given a `width`, it serves every length up to that."""
    assert out.shape == x.shape and (width is None or x.shape[-1] <= width)
    for m in bands(x, rows):
        row = x[m][:, :width].astype(tw.float32)
        weights = decay(row, row.max(1, keepdims=True))
        out[m][:, :width] = weights * (1 / weights.sum(1, keepdims=True))


@tw.jit
def online_softmax(x: tw.Tensor, out: tw.Tensor, *, rows: int, width: int) -> None:
    """Two passes, over rows of any length."""
    assert out.shape == x.shape
    for m in bands(x, rows):
        top, total = tw.full((m[-1], 1), -tw.inf), tw.zeros((m[-1], 1))
        for n in tw.tiles(x.shape[-1], width):
            piece = x[m][:, n].astype(tw.float32)
            new_top = tw.maximum(top, piece.max(1, keepdims=True))
            # A row that is masked so far must not compute inf - inf: finite values may follow.
            shift = tw.where(new_top == -tw.inf, 0, new_top)
            total = total * decay(top, shift) + decay(piece, shift).sum(1, keepdims=True)
            top = new_top
        scale = 1 / total
        # The end of the row is the likeliest to be in the cache still.
        for n in reversed(tw.tiles(x.shape[-1], width)):
            out[m][:, n] = decay(x[m][:, n].astype(tw.float32), top) * scale


@tw.jit
def softmax_backward(
    y: tw.Tensor, grad: tw.Tensor, out: tw.Tensor, *, rows: int, width: int, held: bool
) -> None:
    """`y` is the softmax's result."""
    assert out.shape == y.shape == grad.shape
    walk = Walk(y.shape[-1], rows, width, held)
    for m in bands(y, rows):
        p, g, expected = walk.open(y[m]), walk.open(grad[m]), tw.zeros((m[-1], 1))
        for n in walk.pieces():
            expected += (p[:, n].astype(tw.float32) * g[:, n]).sum(1, keepdims=True)
        for n in walk.pieces():
            out[m][:, n] = (g[:, n].astype(tw.float32) - expected) * p[:, n]
