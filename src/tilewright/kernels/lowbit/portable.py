"""The GEMM for any number of rows on any device: weights are unpacked, and nothing is rounded."""

import tilewright as tw
from tilewright.kernels.common.activations import silu
from tilewright.kernels.lowbit.layout import CHUNK, STRIP, WORDS, Format, check_packed

_BK = 64  # columns of a step, which lie in one group in every format


@tw.jit
def unpacking_product(
    x: tw.Tensor,
    codes: tw.Tensor,
    scales: tw.Tensor,
    gate_codes: tw.Tensor | None,
    gate_scales: tw.Tensor | None,
    norm: tw.Tensor | None,
    residual: tw.Tensor | None,
    out: tw.Tensor,
    eps: float,
    *,
    form: Format,
    tile: tuple[int, int] = (16, 32),
) -> None:
    (M, K), N = x.shape, out.shape[1]
    assert out.shape[0] == M and K % _BK == 0 and tile[1] % STRIP == 0
    check_packed(codes, scales, N, K, form)
    for m, n in tw.parallel((M, N), tile):
        acc, gate = tw.zeros((m, n), tw.float32), tw.zeros((m, n), tw.float32)
        squares = tw.zeros((m, 1), tw.float32)
        for k in tw.tiles(K, _BK):
            a = x[m, k].astype(tw.float32)
            if norm is not None:
                squares += (a * a).sum(1, keepdims=True)
                a *= norm[k].astype(tw.float32)
            acc += a @ _transposed_weights(codes, scales, k, n, tile[1], form)
            if gate_codes is not None and gate_scales is not None:
                gate += a @ _transposed_weights(gate_codes, gate_scales, k, n, tile[1], form)
        if norm is not None:
            factor = tw.rsqrt(squares / K + eps)
            acc, gate = acc * factor, gate * factor
        if gate_codes is not None:
            acc *= silu(gate)
        out[m, n] = acc if residual is None else acc + residual[m, n].astype(tw.float32)


@tw.inline
def _transposed_weights(
    codes: tw.Tensor, scales: tw.Tensor, k: tw.Span, n: tw.Span, width: int, form: Format
) -> tw.Tile:
    """Rows lie along the last axis, as in memory, so that all of a vector is shifted by one amount."""
    rows = tw.minimum(n.start + tw.arange(width), n.stop - 1)
    strip, row = rows // STRIP, rows % STRIP
    word = k.start // CHUNK * WORDS + tw.arange(WORDS)[:, None, None]
    first = k.start % CHUNK // 8
    bit = (first + tw.arange(_BK // 8)[:, None, None, None] + 16 * tw.arange(2)[:, None]).astype(tw.int32)
    level = 2 * (codes[form.bits - 1, strip, word, row] >> bit & 1) - 1
    if form.bits == 2:
        level += codes[0, strip, word, row] >> bit & 1
    weights = level.astype(tw.float32) * scales[strip, k.start // form.group, row].astype(tw.float32)
    matrix: tw.Tile = weights.reshape(_BK, width)[: len(k), : len(n)]
    return matrix
