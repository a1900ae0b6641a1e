"""Kernels as a newcomer would write them, with every tile size left to the compiler."""

import tilewright as tw


def matmul(a, b, out):
    M, K = a.shape
    N = b.shape[1]
    assert b.shape[0] == K and out.shape == (M, N)
    for m, n in tw.parallel((M, N), tw.auto):
        acc = tw.zeros((m, n), tw.float32)
        for k in tw.tiles(K, tw.auto):
            acc += a[m, k] @ b[k, n]
        out[m, n] = acc


def gated(a, w, v, bias, out):
    """Two accumulators, of which one starts from a bias; a sum without a dot; and an update in place."""
    B, M, K = a.shape
    N = w.shape[0]
    assert w.shape == v.shape == (N, K) and out.shape == (B, M, N) and bias.shape == (N,)
    for i, m, n in tw.parallel((B, M, N), (None, tw.auto, tw.auto)):
        gate, up = tw.zeros((m, n), tw.float32) + bias[n], tw.zeros((m, n), tw.float32)
        peak = tw.zeros((m,), tw.float32)
        for k in tw.tiles(K, tw.auto):
            gate += a[i, m, k] @ w[n, k].T
            up -= a[i, m, k] @ v[n, k].T
            peak = tw.maximum(peak, a[i, m, k].astype(tw.float32).max(1))
        out[i, m, n] += tw.maximum(gate, 0) + up * peak[:, None]


def row_totals(a, b, out):
    """What a tile adds to `out` depends on all of its columns."""
    M, K = a.shape
    N = b.shape[1]
    assert b.shape[0] == K and out.shape == (M,)
    for m, n in tw.parallel((M, N), tw.auto):
        acc = tw.zeros((m,), tw.float32)
        for k in tw.tiles(K, tw.auto):
            acc += (a[m, k] @ b[k, n]).sum(1)
        tw.atomic_add(out[m], acc)


def decaying(a, b, out):
    """Its loop does more than accumulate."""
    for m, n in tw.parallel(out.shape, tw.auto):
        acc = tw.zeros((m, n), tw.float32)
        for k in tw.tiles(a.shape[1], 64):
            acc = acc * 0.5 + a[m, k] @ b[k, n]
        out[m, n] = acc


def attention(q, k, v, out):
    H, S, D = q.shape
    assert k.shape == v.shape == out.shape == q.shape
    for h, m in tw.parallel((H, S), (None, tw.auto)):
        row_max, row_sum = tw.full((m,), -tw.inf, tw.float32), tw.zeros((m,), tw.float32)
        acc = tw.zeros((m, D), tw.float32)
        for n in tw.tiles(m.stop, tw.auto):
            s = q[h, m, :] @ k[h, n, :].T * D**-0.5
            s = tw.where(m.indices()[:, None] >= n.indices(), s, -tw.inf)
            new_max = tw.maximum(row_max, s.max(1))
            p, alpha = tw.exp(s - new_max[:, None]), tw.exp(row_max - new_max)
            row_max, row_sum = new_max, row_sum * alpha + p.sum(1)
            acc = acc * alpha[:, None] + p.astype(v.dtype) @ v[h, n, :]
        out[h, m, :] = acc / row_sum[:, None]


def batched(a, b, out):
    for i, m, n in tw.parallel(out.shape, tw.auto):
        acc = tw.zeros((i, m, n), tw.float32)
        for k in tw.tiles(a.shape[2], tw.auto):
            acc += a[i, m, k] @ b[i, k, n]
        out[i, m, n] = acc
