"""A mixture of experts for so few tokens that they share hardly any expert, so that sorting them is no use.

Such a layer is bound by latency. Each block routes its token for itself, and then reads a few rows of all
the token's experts at once.
"""

import tilewright as tw
from tilewright.kernels.common.activations import swiglu
from tilewright.kernels.gemm.blockscale import BLOCK
from tilewright.kernels.gemm.blockscale.quantize import quantized
from tilewright.kernels.moe.router import choose, weigh

RUN = 16  # neighbours along K that are summed before they are scaled; one thread holds them


@tw.jit
def direct_product(
    x: tw.Tensor,
    logits: tw.Tensor,
    bias: tw.Tensor | None,
    w: tw.Tensor,
    w_scale: tw.Tensor | None,
    out: tw.Tensor,
    soft_cap: float | None = None,
    *,
    k: int,
    renormalize: bool = False,
    bk: int,
    rows: int,
) -> None:
    """`x` is [T, K], or [T, k, 2 K] for a SwiGLU. `out` is [T, k, N], or [T, N] for the weighted sum."""
    T, (E, N, K), runs = x.shape[0], w.shape, bk // RUN
    assert bk == K and bk % BLOCK == 0 and BLOCK % rows == 0 and logits.shape == (T, E)
    assert x.shape in ((T, K), (T, k, 2 * K)) and out.shape in ((T, N), (T, k, N))
    tw.start_early()
    for n, t in tw.parallel((N, T), (rows, None)):
        row = logits[t, None, :].copy()
        if x.ndim == 2:
            values = x[t, None, :bk].astype(tw.float32)
        else:
            values = swiglu(x[t, :k, :bk].astype(tw.float32), x[t, :k, bk:].astype(tw.float32))
        chosen, experts = choose(row, k, soft_cap, bias)
        places = tw.minimum(n.start + tw.arange(rows), N - 1)[:, None]
        weights = w.reshape(E, N, runs, RUN)[experts, places]
        if w_scale is None:
            values, factors = values.astype(w.dtype), 1.0
        else:
            blocks = w_scale[experts.T, n.start // BLOCK, tw.arange(runs) // (BLOCK // RUN)]
            values, scales = quantized(values.reshape(-1, BLOCK))
            factors = tw.broadcast_to(scales, (scales.shape[0], BLOCK // RUN)).reshape(-1, runs) * blocks
        if out.ndim == 2:
            factors *= weigh(chosen, row, renormalize, soft_cap).T
        terms = weights.astype(tw.float32) * values.astype(tw.float32).reshape(-1, runs, RUN)
        sums = terms.sum(3) * factors
        if out.ndim == 2:
            out[t, n] = sums.reshape(rows, -1).sum(1)[: len(n)]
        else:
            out[t, :k, n] = sums.sum(2).T[:, : len(n)]
