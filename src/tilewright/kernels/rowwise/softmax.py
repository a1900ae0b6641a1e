"""Softmax along the last axis, and its gradient."""

import tilewright as tw
from tilewright.kernels.common.online_softmax import LOG2_E
from tilewright.kernels.common.rows import Walk, bands


@tw.inline
def shifted_exp(x: tw.Tile, row_max: tw.Tile) -> tw.Tile:
    """exp(x - row_max). Scaling only the difference keeps it exact where both are large."""
    return tw.exp2((x - row_max) * LOG2_E)


@tw.jit
def softmax(x: tw.Tensor, out: tw.Tensor, *, rows: int = 1, width: int | None = None) -> None:
    """One pass, over rows that fit in registers. Given a `width`, it serves every length up to that."""
    assert out.shape == x.shape and (width is None or x.shape[-1] <= width)
    for m in bands(x, rows):
        row = x[m][:, :width].astype(tw.float32)
        weights = shifted_exp(row, row.max(1, keepdims=True))
        out[m][:, :width] = weights * (1 / weights.sum(1, keepdims=True))


@tw.jit
def online_softmax(x: tw.Tensor, out: tw.Tensor, *, rows: int, width: int) -> None:
    """Two passes, over rows of any length."""
    assert out.shape == x.shape
    for m in bands(x, rows):
        row_max, row_sum = tw.full((m[-1], 1), -tw.inf), tw.zeros((m[-1], 1))
        for n in tw.tiles(x.shape[-1], width):
            piece = x[m][:, n].astype(tw.float32)
            new_max = tw.maximum(row_max, piece.max(1, keepdims=True))
            # A row that is masked so far must not compute inf - inf: finite values may follow.
            shift = tw.where(new_max == -tw.inf, 0, new_max)
            row_sum = row_sum * shifted_exp(row_max, shift) + shifted_exp(piece, shift).sum(1, keepdims=True)
            row_max = new_max
        scale = 1 / row_sum
        # The end of the row is the likeliest to be in the cache still.
        for n in reversed(tw.tiles(x.shape[-1], width)):
            out[m][:, n] = shifted_exp(x[m][:, n].astype(tw.float32), row_max) * scale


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
