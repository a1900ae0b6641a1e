"""Dispatch and combine: what stands around the grouped GEMMs in a mixture of experts.

A token's `k` copies are sorted by expert, multiplied, and summed again. The order within an expert
depends on timing, but no result depends on that order.
"""

import tilewright as tw
from tilewright.kernels.common.activations import swiglu
from tilewright.kernels.gemm.blockscale import BLOCK
from tilewright.kernels.gemm.blockscale.quantize import quantized
from tilewright.kernels.moe.router import route
from tilewright.kernels.moe.tile_table import entries_at_once, write_entries

_MAX_UNROLLED = 16


@tw.jit
def assign(
    logits: tw.Tensor,
    bias: tw.Tensor | None,
    weights: tw.Tensor,
    experts: tw.Tensor,
    ranks: tw.Tensor,
    counts: tw.Tensor,
    soft_cap: float | None = None,
    *,
    k: int,
    renormalize: bool = False,
    rows: int,
) -> None:
    """Routes each token, and draws its rank among the tokens of each of its experts.

    `counts` must start as zeros, unless all tokens are in one tile, which then saves a launch.
    """
    assert weights.shape == experts.shape == ranks.shape == (logits.shape[0], k)
    tw.start_early()
    for m in tw.parallel(logits.shape[0], rows):
        if logits.shape[0] <= rows:
            counts[:] = 0
        weights[m, :], chosen = route(logits[m, :].copy(), k, renormalize, soft_cap, bias)
        experts[m, :], ranks[m, :] = chosen, tw.atomic_add(counts[chosen], 1)


@tw.jit
def dispatch(
    x: tw.Tensor,
    experts: tw.Tensor,
    ranks: tw.Tensor,
    counts: tw.Tensor,
    places: tw.Tensor,
    table: tw.Tensor,
    out: tw.Tensor,
    scales: tw.Tensor | None,
    *,
    bm: int,
    rows: int = 16,
) -> None:
    """Copies each token to its `places` in `out`, rounded to e4m3 if there are `scales`. Lists the tiles."""
    (T, K), E = x.shape, counts.shape[0]
    assert experts.shape == ranks.shape == places.shape and out.shape == (T * places.shape[1], K)
    across, entries = -(-K // BLOCK), entries_at_once(E)
    stride = -(-T // rows) * across * entries
    tw.start_early()
    for m, k in tw.parallel((T, K), (rows, BLOCK)):
        values, sizes = x[m, k].copy(), counts.copy()
        starts = (sizes.cumsum(0) - sizes).astype(tw.int32)
        found = starts[experts[m, :]] + ranks[m, :]
        if k.start == 0:
            places[m, :] = found
        if scales is not None:
            values, scale = quantized(values)
            scales[found, k.start // BLOCK] = scale
        for j in _each(found.shape[1]):
            out[found[:, j], k] = values
        # The iterations share out the table too, which saves a launch.
        first = (m.start // rows * across + k.start // BLOCK) * entries
        for t in tw.tiles(table.shape[0], entries, start=first, step=stride):
            write_entries(table, t, starts, sizes, bm)


@tw.jit
def gate(x: tw.Tensor, out: tw.Tensor, scales: tw.Tensor | None, *, rows: int = 16) -> None:
    """SwiGLU of the two halves of each row, rounded to e4m3 if there are `scales`."""
    M, N = out.shape
    assert x.shape == (M, 2 * N)
    tw.start_early()
    for m, n in tw.parallel((M, N), (rows, BLOCK)):
        hidden = swiglu(x[m, n].astype(tw.float32), x[m, N:][:, n].astype(tw.float32))
        if scales is not None:
            hidden, scales[m, n.start // BLOCK, None] = quantized(hidden)
        out[m, n] = hidden


@tw.jit
def combine(
    y: tw.Tensor, weights: tw.Tensor, places: tw.Tensor, out: tw.Tensor, *, rows: int = 2, width: int = 512
) -> None:
    """Each token's weighted sum of its rows of `y`, in the order of the router's choice."""
    T, N = out.shape
    assert weights.shape == places.shape and y.shape == (T * places.shape[1], N)
    tw.start_early()
    for m, n in tw.parallel((T, N), (rows, width)):
        total = tw.zeros((m, n), tw.float32)
        for j in _each(places[m, :].copy().shape[1]):
            total += weights[m, j, None] * y[places[m, j], n]
        out[m, n] = total


@tw.inline
def _each(k: int) -> tuple[int, ...] | range:
    """Unrolled, the accesses of all `k` iterations are in flight together."""
    return tw.unroll(range(k)) if k <= _MAX_UNROLLED else range(k)
