"""The block-scaled GEMM at the plain level."""

import tilewright as tw
from tilewright.kernels.gemm.blockscale import BLOCK


@tw.jit
def blockscale_matmul(
    a: tw.Tensor,
    b: tw.Tensor,
    a_scale: tw.Tensor,
    b_scale: tw.Tensor,
    out: tw.Tensor,
    *,
    bm: int = 128,
    bn: int = 128,
    swap: bool = False,
    operands: tw.DType = tw.float8_e4m3fn,
) -> None:
    """`out = a @ b.T`, where `a` has a scale for each 1x128 block and `b` for each 128x128."""
    (M, K), N = a.shape, b.shape[0]
    assert b.shape[1] == K and out.shape == (M, N) and BLOCK % bn == 0
    assert a_scale.shape == (M, -(-K // BLOCK)) and b_scale.shape == (-(-N // BLOCK), -(-K // BLOCK))
    for m, n in tw.parallel((M, N), (bm, bn)):
        out[m, n] = scaled_tile(a, b, a_scale, b_scale, m, n, K, swap, operands)


@tw.inline
def scaled_tile(
    a: tw.Tensor,
    b: tw.Tensor,
    a_scale: tw.Tensor,
    b_scale: tw.Tensor,
    m: tw.Span,
    n: tw.Span,
    K: int,
    swap: bool,
    operands: tw.DType,
) -> tw.Tile:
    """One tile of the result. Each block's partial sum is scaled and added in float32.

    An MMA has at least 64 rows but as few as 8 columns, so `swap` suits an `a` with few rows.
    `operands` is a 16-bit type where the tensor cores do not take e4m3; widening is exact.
    """
    acc = tw.zeros((n, m) if swap else (m, n), tw.float32)
    for j, k in enumerate(tw.tiles(K, BLOCK)):
        # Asked for ahead of the MMA, which hides their latency.
        rows, block = a_scale[m, j].copy(), b_scale[n.start // BLOCK, j]
        left, right = a[m, k].astype(operands), b[n, k].astype(operands)
        acc += (right @ left.T) * (rows * block) if swap else (left @ right.T) * (rows[:, None] * block)
    return acc.T if swap else acc
