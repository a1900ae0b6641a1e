"""Fills the cache for any number of tokens. A kernel for attention follows."""

import tilewright as tw
from tilewright.kernels.attention.kv_cache.parts import check, norm_rope_at


@tw.jit(warps=1)
def rope_and_store(
    qkv: tw.Tensor,
    q_norm: tw.Tensor | None,
    k_norm: tw.Tensor | None,
    cos_sin: tw.Tensor,
    position: tw.Tensor,
    keys: tw.Tensor,
    values: tw.Tensor,
    queries: tw.Tensor,
    eps: float,
) -> None:
    """Normalises and rotates Q and K. Q goes to `queries`, and K and V to the cache, if they fit in it."""
    check(qkv, keys, values, cos_sin, queries)
    (T, H, _), (G, S, _) = queries.shape, keys.shape
    tw.start_early()
    for t, h in tw.parallel((T, H + G), (None, None)):
        pos = position[0] + t
        if not 0 <= pos < S:
            continue
        if h < H:
            queries[t, h, :] = norm_rope_at(cos_sin, pos, q_norm, eps).apply(qkv[t, h])
        else:
            keys[h - H, pos, :] = norm_rope_at(cos_sin, pos, k_norm, eps).apply(qkv[t, h])
            values[h - H, pos, :] = qkv[t, h + G, :]
