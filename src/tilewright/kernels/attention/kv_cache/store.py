"""Fills the cache for any number of tokens. A kernel for attention follows."""

import tilewright as tw
from tilewright.kernels.attention.kv_cache.parts import check, turn_at


@tw.jit(warps=1)
def rope_and_store(
    qkv: tw.Tensor,
    q_gains: tw.Tensor | None,
    k_gains: tw.Tensor | None,
    turns: tw.Tensor,
    position: tw.Tensor,
    keys: tw.Tensor,
    values: tw.Tensor,
    queries: tw.Tensor,
    eps: float,
) -> None:
    """Norms and turns Q and K. Q goes to `queries`, K and V to the cache. A token outside it is left out."""
    check(qkv, keys, values, turns, queries)
    (T, H, _), (G, S, _) = queries.shape, keys.shape
    tw.start_early()
    for t, h in tw.parallel((T, H + G), (None, None)):
        place = position[0] + t
        if not 0 <= place < S:
            continue
        if h < H:
            queries[t, h, :] = turn_at(turns, place, q_gains, eps).of(qkv[t, h])
        else:
            keys[h - H, place, :] = turn_at(turns, place, k_gains, eps).of(qkv[t, h])
            values[h - H, place, :] = qkv[t, h + G, :]
