"""The general GEMM: any batch, layout and type, on any target."""

from typing import Any

import tilewright as tw
from tilewright.kernels.gemm.epilogue import Epilogue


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
    tile: tuple[Any, Any, Any] = (tw.auto,) * 3,
    activation: str | None = None,
    tf32: bool = False,
) -> None:
    """A broadcast operand has a stride of 0 along the batch, which costs TMA nothing."""
    *batch, M, K = a.shape
    N, (bm, bn, bk) = b.shape[-1], tile
    assert b.shape == (*batch, K, N) and out.shape == (*batch, M, N)
    epilogue = Epilogue(bias, residual, row_scale, column_scale, activation, out.dtype)
    epilogue.check(out)
    for *i, m, n in tw.parallel(out.shape, (*[None] * len(batch), bm, bn)):
        acc = tw.zeros((m, n), tw.float32)
        for k in tw.tiles(K, bk):
            acc += tw.matmul(a[*i, m, k], b[*i, k, n], tf32=tf32)
        out[*i, m, n] = epilogue.apply(acc, i, m, n)
