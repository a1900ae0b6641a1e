"""Split-K, for GEMMs with too few tiles to fill the chip."""

import tilewright as tw
from tilewright.kernels.gemm.epilogue import Epilogue
from tilewright.kernels.gemm.tiled import mainloop


@tw.jit
def split_matmul(
    a: tw.Tensor,
    b: tw.Tensor,
    out: tw.Tensor,
    bias: tw.Tensor | None = None,
    residual: tw.Tensor | None = None,
    row_scale: tw.Tensor | None = None,
    column_scale: tw.Tensor | None = None,
    *,
    parts: int = 4,
    tile: tuple[int, int, int] = (64, 64, 64),
    activation: str | None = None,
    tf32: bool = False,
) -> None:
    """`parts` blocks take turns along K. A second pass adds them in order, so results repeat."""
    *batch, M, K = a.shape
    N, (bm, bn, bk) = b.shape[-1], tile
    assert b.shape == (*batch, K, N) and out.shape == (*batch, M, N)
    epilogue = Epilogue(bias, residual, row_scale, column_scale, activation)
    epilogue.check(out)
    whole = [None] * len(batch)
    partial = tw.workspace((parts, *batch, M, -(-N // 4) * 4))  # rows of whole 16-byte pieces
    for part, *i, m, n in tw.parallel((parts, *out.shape), (None, *whole, bm, bn)):
        steps = tw.tiles(K, bk, start=part * bk, step=parts * bk)
        partial[part, *i, m, n] = mainloop(a[*i, ...], b[*i, ...], m, n, steps, bm < 64, tf32)
    for *i, m, n in tw.parallel(out.shape, (*whole, 4, 128)):
        acc = tw.zeros((m, n), tw.float32)
        for part in tw.unroll(range(parts)):
            acc += partial[part, *i, m, n]
        out[*i, m, n] = epilogue.apply(acc, i, m, n)
