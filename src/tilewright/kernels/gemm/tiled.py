"""The general GEMM: any batch, layout and type, on any target."""

from typing import Any

import tilewright as tw
from tilewright.kernels.gemm.epilogue import Epilogue


@tw.inline
def mainloop(
    a: tw.Tensor, b: tw.Tensor, m: tw.Span, n: tw.Span, steps: Any, swap: bool, tf32: bool
) -> tw.Tile:
    """Hopper's tensor cores take at least 64 rows but as few as 8 columns, so `swap` suits a few rows.

    Padding `a` instead would be slow: TMA takes longer over a row of zeros than over a real one.
    """
    acc = tw.zeros((n, m) if swap else (m, n), tw.float32)
    for k in steps:
        acc += tw.matmul(b[k, n].T, a[m, k].T, tf32=tf32) if swap else tw.matmul(a[m, k], b[k, n], tf32=tf32)
    return acc.T if swap else acc


@tw.jit
def tiled_matmul(
    a: tw.Tensor,
    b: tw.Tensor,
    out: tw.Tensor,
    bias: tw.Tensor | None = None,
    residual: tw.Tensor | None = None,
    row_scale: tw.Tensor | None = None,
    column_scale: tw.Tensor | None = None,
    *,
    tile: tuple[int, int, int] = (128, 128, 64),
    swap: bool = False,
    activation: str | None = None,
    tf32: bool = False,
) -> None:
    """A broadcast operand has a stride of 0 along the batch, which costs TMA nothing."""
    *batch, M, K = a.shape
    N, (bm, bn, bk) = b.shape[-1], tile
    assert b.shape == (*batch, K, N) and out.shape == (*batch, M, N)
    epilogue = Epilogue(bias, residual, row_scale, column_scale, activation)
    epilogue.check(out)
    for *i, m, n in tw.parallel(out.shape, (*[None] * len(batch), bm, bn)):
        acc = mainloop(a[*i, ...], b[*i, ...], m, n, tw.tiles(K, bk), swap, tf32)
        out[*i, m, n] = epilogue.apply(acc, i, m, n)
