"""The grouped GEMM at the plain level."""

import tilewright as tw
from tilewright.kernels.gemm.blockscale import BLOCK
from tilewright.kernels.gemm.blockscale.matmul import scaled_tile
from tilewright.kernels.moe.tile_table import read_entry


@tw.jit
def grouped_matmul(
    a: tw.Tensor,
    w: tw.Tensor,
    table: tw.Tensor,
    out: tw.Tensor,
    *,
    bm: int = 128,
    bn: int = 256,
    bk: int = 64,
    swap: bool = False,
) -> None:
    """`out[start:stop] = a[start:stop] @ w[expert].T` for each tile in the table.

    Hopper's tensor cores take at least 64 rows but as few as 16 columns, so `swap` suits a few rows.
    """
    (M, K), N = a.shape, w.shape[1]
    assert w.shape[2] == K and out.shape == (M, N)
    for t, n in tw.parallel((table.shape[0], N), (None, bn)):
        expert, start, stop = read_entry(table, t)
        for m in tw.tiles(stop, bm, start=start):
            acc = tw.zeros((n, m) if swap else (m, n), tw.float32)
            for k in tw.tiles(K, bk):
                acc += w[expert, n, k] @ a[m, k].T if swap else a[m, k] @ w[expert, n, k].T
            out[m, n] = acc.T if swap else acc


@tw.jit
def grouped_blockscale_matmul(
    a: tw.Tensor,
    w: tw.Tensor,
    a_scale: tw.Tensor,
    w_scale: tw.Tensor,
    table: tw.Tensor,
    out: tw.Tensor,
    *,
    bm: int = 128,
    bn: int = 128,
    swap: bool = False,
    operands: tw.DType = tw.float8_e4m3fn,
) -> None:
    (M, K), (E, N, _) = a.shape, w.shape
    assert w.shape[2] == K and out.shape == (M, N) and BLOCK % bn == 0
    assert a_scale.shape == (M, -(-K // BLOCK)) and w_scale.shape == (E, -(-N // BLOCK), -(-K // BLOCK))
    for t, n in tw.parallel((table.shape[0], N), (None, bn)):
        expert, start, stop = read_entry(table, t)
        for m in tw.tiles(stop, bm, start=start):
            out[m, n] = scaled_tile(a, w[expert], a_scale, w_scale[expert], m, n, K, swap, operands)
