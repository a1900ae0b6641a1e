"""The best floats of each row, along the last axis.

The best k lie in the k groups of neighbours whose own best are best. So a row that is too long for a tile is
summarised by the best of each group, and that again, until a tile holds it. The whole chip shares this one
pass over the data. Then a block works its way back down, and reads only k groups at each level.
"""

import tilewright as tw
from tilewright.kernels.common.rows import patches

Shape = tuple[int, int]  # rows and columns of a tile


@tw.inline
def _best(x: tw.Tensor, largest: bool) -> tw.Tile:
    """Along the last axis. NaN is the greatest, so it is the least only where there is nothing else."""
    if largest:
        return x.max(-1)
    return tw.where(tw.isnan(x).all(-1), tw.nan, tw.where(tw.isnan(x), tw.inf, x).min(-1))


@tw.inline
def _summary(x: tw.Tensor, size: int, largest: bool, tile: Shape) -> tw.Tensor:
    """The best of each `size` columns. The last group is short, or empty."""
    others, whole = x.shape[:-1], x.shape[-1] // size
    groups = x[..., : whole * size].reshape(*others, whole, size)
    out = tw.workspace((*others, whole + 1), x.dtype)
    for at in patches((*others, whole), tile[0], max(tile[1] // size, 1)):
        m, g = at[:-1], at[-1]
        out[m][:, g] = _best(groups[m][:, g], largest)
        if g.stop == whole:
            out[m][:, whole] = _best(x[m][:, whole * size : whole * size + size], largest)
    return out


@tw.jit
def topk(
    x: tw.Tensor,
    values: tw.Tensor | None,
    indices: tw.Tensor,
    *,
    max_k: int,
    largest: bool = True,
    tile: Shape,
    sizes: tuple[int, ...] = (),
    summary_tile: Shape = (1, 4096),
) -> None:
    """Fills the outputs, which may be up to `max_k` wide. With one column and no `values` it is `argmax`.

    `sizes` are those of the groups at each level, and `tile` must hold a row of the last summary.
    """
    k = indices.shape[-1]
    assert x.shape[:-1] == indices.shape[:-1] and k <= max_k
    assert (max_k == 1 and largest) if values is None else values.shape == indices.shape

    def choose(candidates: tw.Tile) -> tuple[tw.Tile, tw.Tile]:
        if values is None:
            return candidates.max(1, keepdims=True), candidates.argmax(1, keepdims=True)
        best, chosen = tw.topk(candidates, max_k, largest=largest)
        return best[:, :k], chosen[:, :k]

    levels = [x]
    for size in sizes:
        assert levels[-1].shape[-1] >= size
        levels.append(_summary(levels[-1], size, largest, summary_tile))
    assert k <= levels[-1].shape[-1] <= tile[1]
    for at in patches(levels[-1].shape, *tile):
        m = at[:-1]
        best, chosen = choose(levels[-1][at].copy())
        for level, size in list(zip(levels, sizes, strict=False))[::-1]:
            # `chosen` numbers k groups of this level. They are gathered in the row's order, so that the
            # lowest index wins a tie, and what lies past the row's end is replaced by a value that loses.
            starts, last = tw.sort(chosen) * size, level.shape[-1] - 1
            columns = starts[:, :, None] + tw.arange(size)
            candidates = level[m[:-1]][m[-1].indices()[:, None, None], tw.minimum(columns, last)]
            candidates = tw.where(columns <= last, candidates, -tw.inf if largest else tw.nan)
            best, chosen = choose(candidates.reshape(candidates.shape[0], -1))
            # From an index among the k * size candidates to a column of this level.
            chosen = tw.take_along_axis(starts, chosen // size, 1) + chosen % size
        if values is not None:
            values[m][:, : best.shape[1]] = best
        indices[m][:, : chosen.shape[1]] = chosen


@tw.jit
def topk_backward(grad: tw.Tensor, indices: tw.Tensor, out: tw.Tensor, *, tile: Shape) -> None:
    assert grad.shape == indices.shape and grad.shape[:-1] == out.shape[:-1]
    for at in patches(out.shape, *tile):
        out[at] = 0
    for at in patches(grad.shape, 8, 32):
        out[at[:-2]][at[-2].indices()[:, None], indices[at]] = grad[at]
