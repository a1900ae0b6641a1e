"""The binary GEMV, with its weights waiting in registers."""

import tilewright as tw
from tilewright.kernels.lowbit.binary import (
    ANYHOW,
    SUM_SCALE,
    Overlap,
    Vector,
    Weights,
    in_chunks,
    left_over,
    partial_sums,
    rounded,
)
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
    matrices = [(codes, scales)]
    if gate_codes is not None and gate_scales is not None:
        matrices += [(gate_codes, gate_scales)]
    for m, n in tw.parallel((M, N), (None, strips * STRIP)):
        strip = tw.minimum(n.start // STRIP + tw.arange(strips), max(codes.shape[1] - 1, 0))[None, :]
        held = [_loaded(*matrix, strip, chunks, padded, warps, form) for matrix in matrices]
        added = 0.0 if residual is None else residual[m, n].astype(tw.float32)
        values = in_chunks(x[m], chunks, padded)
        vector = rounded(values if norm is None else values * in_chunks(norm, chunks, padded), warps, chunks)
        factor = 1.0 if norm is None else tw.rsqrt((values * values).sum() * (1 / (chunks * CHUNK)) + eps)
        sums = [_dots(vector, weights, form) for weights in held]
        out[m, n] = gated([each * (factor * SUM_SCALE) for each in sums])[: len(n)] + added
        if vector.is_coarse.any():
            for first in range(0, padded, warps):
                rest = left_over(vector, x[m], norm, chunks, first)
                again = [_loaded(*matrix, strip, chunks, warps, warps, form, first) for matrix in matrices]
                sums = [each + _dots(rest, weights, form) for each, weights in zip(sums, again, strict=True)]
            out[m, n] = gated([each * (factor * SUM_SCALE) for each in sums])[: len(n)] + added


@tw.inline
def _dots(x: Vector, weights: Weights, form: Format) -> tw.Tile:
    terms = partial_sums(x, weights, form).transpose(1, 0, 2)
    by_row: tw.Tile = terms.reshape(terms.shape[0], -1).sum(1)
    return by_row


@tw.inline
def _loaded(
    codes: tw.Tensor,
    scales: tw.Tensor,
    strip: tw.Tile,
    chunks: int,
    count: int,
    warps: int,
    form: Format,
    first: int = 0,
) -> Weights:
    """The weights for `count` chunks. The last chunk stands in for those past it."""
    chunk, groups = tw.minimum(first + tw.arange(count), chunks - 1)[:, None], CHUNK // form.group
    turns = [tw.minimum(first + c + tw.arange(warps), chunks - 1)[:, None] for c in range(0, count, warps)]
    words = codes.reshape(form.bits, -1, chunks, WORDS, STRIP)
    steps = scales.reshape(-1, chunks, groups, STRIP)
    return Weights(
        [words[p][strip, chunk] for p in range(form.bits)],
        [[steps[strip, turn, g] for turn in turns] for g in range(groups)],
    )
