"""`tw.topk` for each way that the compiler deals rows to threads, narrows them and packs their keys."""

import math

import pytest
import torch

import tilewright as tw
from tilewright.passes.expand.lower_topk import group_sizes


def select(x, values, places, *, k, tile, axis, largest):
    for a, b, c in tw.parallel(x.shape, tile):
        key = [(slice(None), b, c), (a, slice(None), c), (a, b, slice(None))][axis]
        values[key], places[key] = tw.topk(x[a, b, c], k, axis, largest=largest)


def awkward(shape, dtype, axis):
    """Many ties, the type's extremes, and a row each that rises, is constant, or is the worst value."""
    generator = torch.Generator().manual_seed(sum(shape))
    x = torch.randn(shape, generator=generator, dtype=torch.float64).mul(20).round().to(dtype)
    if dtype.is_floating_point:
        extremes = [-math.inf, math.nan, -math.nan, math.inf, 0.0, -0.0, torch.finfo(dtype).tiny / 4]
    else:
        extremes = [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    at = torch.randint(x.numel(), (x.numel() // shape[axis] * 4,), generator=generator)
    x.view(-1)[at] = torch.tensor(extremes, dtype=dtype)[torch.arange(len(at)) % len(extremes)]
    rows = x.movedim(axis, -1)[0]
    zeros = torch.tensor([-0.0, 0.0]).repeat(shape[axis])[: shape[axis]]
    for row, value in zip(rows[1:], [rows[0].sort().values, *extremes[:2], zeros], strict=False):
        row[:] = value
    return x


def check(target, dtype, shape, tile, axis, k, largest, warps, cluster=None):
    x = awkward(shape, dtype, axis)
    order = x.argsort(dim=axis, stable=True, descending=largest).narrow(axis, 0, k)
    values, places = torch.full(order.shape, 77, dtype=dtype), torch.full(order.shape, -1)
    kernel = tw.jit(warps=warps, cluster=cluster)(select)
    target.run(kernel, x, values, places, k=k, tile=tile, axis=axis, largest=largest)
    assert torch.equal(places, order)
    # As bytes, which tell the two zeros apart. The bits of a NaN are not kept.
    expected = x.gather(axis, order)
    assert torch.equal(values.isnan(), expected.isnan())
    assert torch.equal(*(v.masked_fill(v.isnan(), 1).view(torch.uint8) for v in (values, expected)))


CASES = {
    "rows share a warp": (torch.float32, (1, 19, 250), (1, 16, 256), 2, 8, True, 4),
    "warps share a row": (torch.bfloat16, (1, 5, 3001), (1, 1, 3072), 2, 50, True, 4),
    "least of floats": (torch.float16, (1, 5, 1008), (1, 2, 1024), 2, 3, False, 2),
    "a thread has many rows": (torch.uint8, (3, 21, 70), (2, 24, 64), 1, 5, False, 1),
    "three warps and wide keys": (torch.int64, (100, 2, 5), (100, 1, 5), 0, 100, True, 3),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_topk_is_the_start_of_a_stable_sort(target, case):
    check(target, *case)


def test_rows_may_be_spread_over_a_cluster(target):
    check(target, torch.float32, (1, 5, 1000), (1, 1, 1024), 2, 9, True, 2, cluster=2)


def test_a_short_tile_gives_all_that_it_has(target):
    @tw.jit
    def best_of_tiles(x, places):
        for n in tw.parallel(x.shape[0], 512):
            found = tw.topk(x[n], 8)[1]
            places[n.start // 512, : found.shape[0]] = found

    x, places = awkward((1, 1, 515), torch.float32, 2)[0, 0], torch.full((2, 8), -1)
    target.run(best_of_tiles, x, places)
    whole, short = (part.argsort(stable=True, descending=True).tolist() for part in x.split(512))
    assert places.tolist() == [whole[:8], [*short, *[-1] * 5]]


def test_only_long_rows_are_narrowed_in_rounds():
    assert group_sizes(64, 64, 32) == group_sizes(32, 8, 32) == [1]
    sizes = group_sizes(4096, 32, 64)
    assert sizes == sorted(sizes, reverse=True) and sizes[0] >= 8 and sizes[-1] == 1
