"""A vector times a matrix. Memory sets the pace, so all that matters is to keep many loads in flight."""

import tilewright as tw
from tilewright.kernels.gemm.epilogue import Epilogue


@tw.jit
def gemv(
    a: tw.Tensor,
    b: tw.Tensor,
    out: tw.Tensor,
    bias: tw.Tensor | None = None,
    residual: tw.Tensor | None = None,
    row_scale: tw.Tensor | None = None,
    column_scale: tw.Tensor | None = None,
    *,
    tile: tuple[int, int] = (4, 2048),
    activation: str | None = None,
) -> None:
    """Each row of `a` by itself. `tile` is columns of `b` by a stretch of K."""
    *batch, M, K = a.shape
    N, (bn, bk) = b.shape[-1], tile
    assert b.shape == (*batch, K, N) and out.shape == (*batch, M, N)
    epilogue = Epilogue(bias, residual, row_scale, column_scale, activation)
    epilogue.check(out)
    for *i, m, n in tw.parallel(out.shape, (*[None] * len(batch), 1, bn)):
        acc = tw.zeros((n,), tw.float32)
        for k in tw.tiles(K, bk):
            acc += (b[*i, k, n].T.astype(tw.float32) * a[*i, m.start, k].astype(tw.float32)).sum(1)
        out[*i, m, n] = epilogue.apply(acc[None, :], i, m, n)


@tw.jit
def gemv_down_columns(
    a: tw.Tensor,
    b: tw.Tensor,
    out: tw.Tensor,
    bias: tw.Tensor | None = None,
    residual: tw.Tensor | None = None,
    row_scale: tw.Tensor | None = None,
    column_scale: tw.Tensor | None = None,
    *,
    tile: tuple[int, int] = (64, 256),
    activation: str | None = None,
) -> None:
    """For a `b` whose rows are contiguous. K then lies across threads, which meet only once, at the end."""
    *batch, M, K = a.shape
    N, (bn, bk) = b.shape[-1], tile
    assert b.shape == (*batch, K, N) and out.shape == (*batch, M, N)
    epilogue = Epilogue(bias, residual, row_scale, column_scale, activation)
    epilogue.check(out)
    whole = K // bk * bk
    for *i, m, n in tw.parallel(out.shape, (*[None] * len(batch), 1, bn)):
        acc = tw.zeros((bk, n), tw.float32)
        for k in tw.tiles(whole, bk):
            acc += _products(a[*i, m.start, k], b[*i, k, n])
        sums = acc.sum(0, keepdims=True)
        for k in tw.tiles(K, bk, start=whole):
            sums += _products(a[*i, m.start, k], b[*i, k, n]).sum(0, keepdims=True)
        out[*i, m, n] = epilogue.apply(sums, i, m, n)


@tw.inline
def _products(vector: tw.Tensor, matrix: tw.Tensor) -> tw.Tile:
    column: tw.Tile = vector[:, None].astype(tw.float32)
    return matrix.astype(tw.float32) * column
