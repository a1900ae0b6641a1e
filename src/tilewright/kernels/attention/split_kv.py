"""Attention for few queries and many keys. Blocks split the keys, and a second launch merges the parts."""

import tilewright as tw
from tilewright.kernels.attention.plain import LOG2_E, LOWEST, absorb, as_bias, reciprocal


@tw.jit
def split_attention(
    q: tw.Tensor,
    k: tw.Tensor,
    v: tw.Tensor,
    out: tw.Tensor,
    scale: float,
    lengths: tw.Tensor | None = None,
    mask: tw.Tensor | None = None,
    *,
    splits: int = 1,
    bm: int = 16,
    bn: int = 64,
) -> None:
    """`out = softmax(q @ k.T * scale + mask) @ v`, over the first `lengths[b]` keys of each batch entry.

    To decode, pass `q` and `out` as [batch, KV heads, query heads of each, width]: those heads then share
    a tile, and each key is read once. `lengths` is read on the device, so one CUDA graph serves a growing
    cache. What the cache holds past a length does not matter.
    """
    (B, H, L, D), (_, G, S, E) = q.shape, v.shape
    assert k.shape == (B, G, S, D) and v.shape[0] == B and out.shape == (B, H, L, E) and H % G == 0
    assert scale > 0 if mask is None else mask.shape == (B, H, L, S)
    assert splits > 0 and (lengths is None or lengths.shape == (B,))
    gain = LOG2_E * (scale if mask is None else 1)
    if splits > 1:
        parts = tw.workspace((B, H, L, splits, E), tw.float32)
        tops, totals = (tw.workspace((B, H, L, splits, 1), tw.float32) for _ in range(2))
    for b, h, m, part in tw.parallel((B, H, L, splits), (None, None, bm, None)):
        length = S if lengths is None else min(S, max(lengths[b], 0))
        share = -(-length // (splits * bn)) * bn
        query, g = q[b, h, m, :].copy(), h // (H // G)
        top, total, acc = tw.full((m, 1), LOWEST), tw.zeros((m, 1)), tw.zeros((m, E))
        for n in tw.tiles(min(length, (part + 1) * share), bn, start=part * share):
            scores = query @ k[b, g, n, :].T
            if mask is not None:
                scores = scores * scale + as_bias(mask[b, h, m, n])
            top, total, acc = absorb(top, total, acc, scores, v[b, g, n, :], gain)
        if splits > 1:
            parts[b, h, m, part], tops[b, h, m, part], totals[b, h, m, part] = acc, top, total
        else:
            out[b, h, m, :] = acc * reciprocal(total)
    if splits > 1:
        for b, h, i, e in tw.parallel((B, H, L, E), (None, None, None, 32)):
            fade = tw.exp2((tops[b, h, i] - tops[b, h, i].max(0, keepdims=True)) * gain, flush=True)
            merged = (parts[b, h, i, :, e] * fade).sum(0)
            out[b, h, i, e] = merged * reciprocal((totals[b, h, i] * fade).sum(0))
