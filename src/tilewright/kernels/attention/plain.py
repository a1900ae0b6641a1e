"""Attention on [batch, heads, length, width] views, with an online softmax: the scores never reach memory."""

import tilewright as tw

LOG2_E = 1.4426950408889634
# Where the running maximum starts. From -inf, a row that has seen only masked keys would compute inf - inf.
LOWEST = -3.4028234663852886e38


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
    gain = LOG2_E * (scale if mask is None else 1)
    for b, h, m in tw.parallel((B, H, L), (None, None, bm)):
        query, g = q[b, h, m, :].copy(), h // (H // G)
        top, total, acc = tw.full((m, 1), LOWEST), tw.zeros((m, 1)), tw.zeros((m, E))
        for n in tw.tiles(S if diagonal is None else min(S, m.stop + diagonal), bn):
            scores = query @ k[b, g, n, :].T
            if mask is not None:
                scores = scores * scale + as_bias(mask[b, h, m, n] if mask.ndim == 4 else mask[b, h, None, n])
            if diagonal is not None and n.stop - 1 > m.start + diagonal:
                scores = tw.where(n.indices() <= m.indices()[:, None] + diagonal, scores, -tw.inf)
            top, total, acc = absorb(top, total, acc, scores, v[b, g, n, :], gain)
        out[b, h, m, :] = acc * reciprocal(total)


@tw.inline
def absorb(
    top: tw.Tile, total: tw.Tile, acc: tw.Tile, scores: tw.Tile, values: tw.Tensor, gain: float
) -> tuple[tw.Tile, tw.Tile, tw.Tile]:
    """Each row's greatest score, sum of weights and weighted sum of values, after one more tile of keys."""
    new_top = tw.maximum(top, scores.max(1, keepdims=True))
    weights, fade = (tw.exp2((x - new_top) * gain, flush=True) for x in (scores, top))
    total = total * fade + weights.sum(1, keepdims=True)
    return new_top, total, acc * fade + weights.astype(values.dtype) @ values


@tw.inline
def as_bias(mask: tw.Tensor) -> tw.Tile:
    return tw.where(mask, 0.0, -tw.inf) if mask.dtype == tw.bool else mask.astype(tw.float32)


@tw.inline
def reciprocal(total: tw.Tile) -> tw.Tile:
    """A row with every key masked has no weight, and comes out as zeros."""
    return tw.reciprocal(tw.where(total == 0, 1.0, total), flush=True)
