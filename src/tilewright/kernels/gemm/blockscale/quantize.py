"""Rounding to block-scaled e4m3."""

import tilewright as tw
from tilewright.kernels.gemm.blockscale import BLOCK

_E4M3_MAX = 448.0
_MIN_AMAX = 2.0**-100  # gives a block of zeros a scale whose reciprocal is finite


@tw.inline
def quantized(x: tw.Tile, *, by_row: bool = True) -> tuple[tw.Tile, tw.Tile]:
    """The e4m3 values of a tile, and a column with the scale of each row, or of the whole."""
    wide = x.astype(tw.float32)
    amax = tw.abs(wide).max(1, keepdims=True)
    scale = tw.maximum(amax if by_row else amax.max(0, keepdims=True), _MIN_AMAX) / _E4M3_MAX
    return (wide * (1 / scale)).astype(tw.float8_e4m3fn), scale


@tw.jit
def quantize_rows(x: tw.Tensor, values: tw.Tensor, scales: tw.Tensor, *, rows: int = 32) -> None:
    M, K = x.shape
    assert values.shape == (M, K) and scales.shape == (M, -(-K // BLOCK))
    for m, k in tw.parallel((M, K), (rows, BLOCK)):
        values[m, k], scales[m, k.start // BLOCK, None] = quantized(x[m, k].copy())


@tw.jit
def quantize_blocks(x: tw.Tensor, values: tw.Tensor, scales: tw.Tensor) -> None:
    E, N, K = x.shape
    assert values.shape == (E, N, K) and scales.shape == (E, -(-N // BLOCK), -(-K // BLOCK))
    for e, n, k in tw.parallel((E, N, K), (None, BLOCK, BLOCK)):
        values[e, n, k], scale = quantized(x[e, n, k].copy(), by_row=False)
        scales[e, n.start // BLOCK, k.start // BLOCK] = scale[0, 0]
