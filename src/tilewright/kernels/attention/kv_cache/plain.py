"""One token's step at the plain level."""

import tilewright as tw
from tilewright.kernels.attention.kv_cache.parts import check, softmax_step, turn_at
from tilewright.kernels.attention.plain import LOG2_E


@tw.jit
def attend_to_cache(
    qkv: tw.Tensor,
    q_gains: tw.Tensor | None,
    k_gains: tw.Tensor | None,
    turns: tw.Tensor,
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
    check(qkv, keys, values, turns, out)
    (T, H, D), (G, S, _) = out.shape, keys.shape
    assert T == 1
    tw.start_early()
    for h, e in tw.parallel((H, D), (None, be)):
        place, g = position[0], h // (H // G)
        if not 0 <= place < S:
            continue
        query = turn_at(turns, place, q_gains, eps).of(qkv[0, h]) * (scale * LOG2_E)
        key = turn_at(turns, place, k_gains, eps).of(qkv[0, H + g]).astype(keys.dtype)
        value = qkv[0, H + G + g, e].astype(values.dtype)
        # The softmax starts from the token itself, so no block reads the row that another is writing.
        top, total, acc = (query * key).sum(keepdims=True), tw.ones((1,)), value.astype(tw.float32)
        for n in tw.tiles(place, bn):
            old_keys, old_values = keys[g, n, :].copy(), values[g, n, e].copy()
            top, weights, fade = softmax_step(top, (old_keys * query).sum(1), 0)
            total = total * fade + weights.sum(keepdims=True)
            acc = acc * fade + (weights[:, None] * old_values).sum(0)
        out[0, h, e] = acc * tw.reciprocal(total, flush=True)
        if h % (H // G) == 0:
            values[g, place, e] = value
            if e.start == 0:
                keys[g, place, :] = key
