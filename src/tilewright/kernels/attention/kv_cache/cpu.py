"""`attend_to_cache` for a CPU, where repeated work costs more than latency does."""

import tilewright as tw
from tilewright.kernels.attention.kv_cache.parts import check, softmax_step, turn_at
from tilewright.kernels.attention.plain import LOG2_E


@tw.jit
def attend_by_group(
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
    sharers: int,
    bn: int = 32,
) -> None:
    """An iteration owns one head of the cache, and reads it once for its `sharers` query heads."""
    check(qkv, keys, values, turns, out)
    (T, H, D), (G, S, _) = out.shape, keys.shape
    assert T == 1 and sharers * G == H
    for g in tw.parallel(G, None):
        place = position[0]
        if not 0 <= place < S:
            continue
        keys[g, place, :] = turn_at(turns, place, k_gains, eps).of(qkv[0, H + g])
        values[g, place, :] = qkv[0, H + G + g, :]
        q = turn_at(turns, place, q_gains, eps).of(qkv[0, :H].reshape(-1, sharers, D)[g]) * (scale * LOG2_E)
        top, total, acc = tw.full((sharers, 1), -tw.inf), tw.zeros((sharers, 1)), tw.zeros_like(q)
        for n in tw.tiles(place + 1, bn):
            scores = (q[:, None, :] * keys[g, n, :].astype(tw.float32)).sum(2)
            top, weights, fade = softmax_step(top, scores, 1)
            total = total * fade + weights.sum(1, keepdims=True)
            acc = acc * fade + (weights[:, :, None] * values[g, n, :].astype(tw.float32)).sum(1)
        out[0].reshape(-1, sharers, D)[g] = acc * tw.reciprocal(total)
