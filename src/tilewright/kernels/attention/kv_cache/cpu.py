"""`attend_to_cache` for a CPU, where repeated work costs more than latency does."""

import tilewright as tw
from tilewright.kernels.attention.kv_cache.parts import check, norm_rope_at
from tilewright.kernels.common.online_softmax import LOG2_E, online_softmax_step


@tw.jit
def attend_by_group(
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
    group_size: int,
    bn: int = 32,
) -> None:
    """An iteration owns one head of the cache, and reads it once for its `group_size` query heads."""
    check(qkv, keys, values, cos_sin, out)
    (T, H, D), (G, S, _) = out.shape, keys.shape
    assert T == 1 and group_size * G == H
    for g in tw.parallel(G, None):
        pos = position[0]
        if not 0 <= pos < S:
            continue
        keys[g, pos, :] = norm_rope_at(cos_sin, pos, k_norm, eps).apply(qkv[0, H + g])
        values[g, pos, :] = qkv[0, H + G + g, :]
        q = norm_rope_at(cos_sin, pos, q_norm, eps).apply(qkv[0, :H].reshape(-1, group_size, D)[g])
        q *= scale * LOG2_E
        row_max, row_sum = tw.full((group_size, 1), -tw.inf), tw.zeros((group_size, 1))
        acc = tw.zeros_like(q)
        for n in tw.tiles(pos + 1, bn):
            scores = (q[:, None, :] * keys[g, n, :].astype(tw.float32)).sum(2)
            row_max, p, alpha = online_softmax_step(row_max, scores, 1)
            row_sum = row_sum * alpha + p.sum(1, keepdims=True)
            acc = acc * alpha + (p[:, :, None] * values[g, n, :].astype(tw.float32)).sum(1)
        out[0].reshape(-1, group_size, D)[g] = acc * tw.reciprocal(row_sum)
