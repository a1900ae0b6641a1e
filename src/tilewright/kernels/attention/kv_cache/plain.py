"""One token's step at the plain level."""

import tilewright as tw
from tilewright.kernels.attention.kv_cache.parts import check, norm_rope_at
from tilewright.kernels.common.online_softmax import LOG2_E, online_softmax_step


@tw.jit
def attend_to_cache(
    qkv: tw.Tensor,
    q_norm: tw.Tensor | None,
    k_norm: tw.Tensor | None,
    cos_sin: tw.Tensor,
    position: tw.Tensor,
    keys: tw.Tensor,
    values: tw.Tensor,
    out: tw.Tensor,
    eps: float,
    scale: float,
    *,
    bn: int = 64,
    be: int = 256,
) -> None:
    """`rope_and_store` and attention for one token, in one launch. A token outside the cache is left out.

    A short cache is bound by latency, so blocks repeat work rather than wait for each other: each takes `be`
    columns of one query head, and makes the new key for itself.
    """
    check(qkv, keys, values, cos_sin, out)
    (T, H, D), (G, S, _) = out.shape, keys.shape
    assert T == 1
    tw.start_early()
    for h, e in tw.parallel((H, D), (None, be)):
        pos, g = position[0], h // (H // G)
        if not 0 <= pos < S:
            continue
        query = norm_rope_at(cos_sin, pos, q_norm, eps).apply(qkv[0, h]) * (scale * LOG2_E)
        key = norm_rope_at(cos_sin, pos, k_norm, eps).apply(qkv[0, H + g]).astype(keys.dtype)
        value = qkv[0, H + G + g, e].astype(values.dtype)
        # The softmax starts from the token itself, so no block reads the row that another is writing.
        row_max, row_sum, acc = (query * key).sum(keepdims=True), tw.ones((1,)), value.astype(tw.float32)
        for n in tw.tiles(pos, bn):
            old_keys, old_values = keys[g, n, :].copy(), values[g, n, e].copy()
            row_max, p, alpha = online_softmax_step(row_max, (old_keys * query).sum(1), 0)
            row_sum = row_sum * alpha + p.sum(keepdims=True)
            acc = acc * alpha + (p[:, None] * old_values).sum(0)
        out[0, h, e] = acc * tw.reciprocal(row_sum, flush=True)
        if h % (H // G) == 0:
            values[g, pos, e] = value
            if e.start == 0:
                keys[g, pos, :] = key
