"""FlashAttention's forward pass at the plain level, for every target."""

import tilewright as tw
from tilewright.kernels.common.online_softmax import LOG2_E, LOWEST, inverse_sum, online_softmax_step


@tw.jit
def attention(
    q: tw.Tensor,
    k: tw.Tensor,
    v: tw.Tensor,
    out: tw.Tensor,
    scale: float,
    diagonal: int | None = None,
    mask: tw.Tensor | None = None,
    *,
    bm: int = 128,
    bn: int = 128,
) -> None:
    """`out = softmax(q @ k.T * scale + mask) @ v`. Query i sees no key past `i + diagonal`.

    A mask that is the same for all queries may leave out their axis.
    """
    (B, H, L, D), (_, G, S, E) = q.shape, v.shape
    assert k.shape == (B, G, S, D) and v.shape[0] == B and out.shape == (B, H, L, E) and H % G == 0
    assert scale > 0 if mask is None else mask.shape == ((B, H, L, S) if mask.ndim == 4 else (B, H, S))
    # A positive scale does not change which score is the greatest, so it can wait for the exponent.
    scale_log2 = LOG2_E * (scale if mask is None else 1)
    for b, h, m in tw.parallel((B, H, L), (None, None, bm)):
        query, g = q[b, h, m, :].copy(), h // (H // G)
        row_max, row_sum, acc = tw.full((m, 1), LOWEST), tw.zeros((m, 1)), tw.zeros((m, E))
        for n in tw.tiles(S if diagonal is None else min(S, m.stop + diagonal), bn):
            scores = query @ k[b, g, n, :].T
            if mask is not None:
                scores = scores * scale + as_bias(mask[b, h, m, n] if mask.ndim == 4 else mask[b, h, None, n])
            if diagonal is not None and n.stop - 1 > m.start + diagonal:
                scores = tw.where(n.indices() <= m.indices()[:, None] + diagonal, scores, -tw.inf)
            row_max, row_sum, acc = accumulate(row_max, row_sum, acc, scores, v[b, g, n, :], scale_log2)
        out[b, h, m, :] = acc * inverse_sum(row_sum)


@tw.inline
def accumulate(
    row_max: tw.Tile, row_sum: tw.Tile, acc: tw.Tile, scores: tw.Tile, values: tw.Tensor, scale_log2: float
) -> tuple[tw.Tile, tw.Tile, tw.Tile]:
    """Each row's maximum, sum and unnormalised output, after one more block of keys."""
    row_max, p, alpha = online_softmax_step(row_max, scores, 1, scale_log2)
    row_sum = row_sum * alpha + p.sum(1, keepdims=True)
    return row_max, row_sum, acc * alpha + p.astype(values.dtype) @ values


@tw.inline
def as_bias(mask: tw.Tensor) -> tw.Tile:
    return tw.where(mask, 0.0, -tw.inf) if mask.dtype == tw.bool else mask.astype(tw.float32)
