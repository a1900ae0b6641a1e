"""The binary GEMV, with its weights waiting in registers."""

import tilewright as tw
from tilewright.kernels.lowbit.binary import ANYHOW, Overlap, Weights, in_chunks, partial_sums, rounded
from tilewright.kernels.lowbit.layout import CHUNK, STRIP, WORDS, Format, check_packed
from tilewright.kernels.lowbit.rows import gated


@tw.jit
def gemv(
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
    chunks: int,
    tile: tuple[int, int],
    warps: int,
    overlap: Overlap = ANYHOW,
) -> None:
    """K is `chunks` chunks. `tile` is a block's strips, and `chunks` rounded up to fill its warps."""
    (M, K), N, (strips, padded) = x.shape, out.shape[1], tile
    assert out.shape[0] == M and chunks * CHUNK == K and padded >= chunks and padded % warps == 0
    check_packed(codes, scales, N, K, form)
    overlap.start(codes, scales, gate_codes, gate_scales)
    for m, n in tw.parallel((M, N), (None, strips * STRIP)):
        matrices = [_loaded(codes, scales, n.start // STRIP, chunks, tile, warps, form)]
        if gate_codes is not None and gate_scales is not None:
            matrices += [_loaded(gate_codes, gate_scales, n.start // STRIP, chunks, tile, warps, form)]
        added = 0.0 if residual is None else residual[m, n].astype(tw.float32)
        values = in_chunks(x[m], chunks, padded)
        vector = rounded(values if norm is None else values * in_chunks(norm, chunks, padded))
        factor = 1.0 if norm is None else tw.rsqrt((values * values).sum() * (1 / (chunks * CHUNK)) + eps)
        terms = [partial_sums(vector, weights, form).transpose(1, 0, 2) for weights in matrices]
        sums = [each.reshape(strips * STRIP, -1).sum(1) * factor for each in terms]
        out[m, n] = gated(sums)[: len(n)] + added


@tw.inline
def _loaded(
    codes: tw.Tensor,
    scales: tw.Tensor,
    first: int,
    chunks: int,
    tile: tuple[int, int],
    warps: int,
    form: Format,
) -> Weights:
    # Past the edges, the last strip and chunk stand in.
    strip = tw.minimum(first + tw.arange(tile[0]), max(codes.shape[1] - 1, 0))[None, :]
    groups, padded = CHUNK // form.group, tile[1]
    chunk = tw.minimum(tw.arange(padded), chunks - 1)[:, None]
    turns = [tw.minimum(first + tw.arange(warps), chunks - 1)[:, None] for first in range(0, padded, warps)]
    words = codes.reshape(form.bits, -1, chunks, WORDS, STRIP)
    steps = scales.reshape(-1, chunks, groups, STRIP)
    return Weights(
        [words[p][strip, chunk] for p in range(form.bits)],
        [[steps[strip, turn, g] for turn in turns] for g in range(groups)],
    )
