"""A tile of indices is divided by a size without a division."""

import pytest
import torch

import tilewright as tw
from passes.lowering import find, lowered
from targets import Target


@tw.jit
def pages_and_slots(places, cache, pages, slots):
    for m in tw.parallel(places.shape[0], 64):
        at = tw.maximum(places[m], 0)
        pages[m], slots[m] = at // cache.shape[0], at % cache.shape[0]


def arguments(size):
    edges = torch.tensor([0, size, 2**31 - 1, (2**31 - 1) // size * size])
    places = torch.randint(2**31, (100,), generator=torch.Generator().manual_seed(size))
    places = torch.cat([places, edges, (edges - 1).clip(0)]).int()
    return places, torch.zeros(1).expand(size), torch.full_like(places, -1), torch.full_like(places, -1)


@pytest.mark.parametrize("name", ["shim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_quotients_and_remainders_are_exact(name):
    for size in (1, 3, 16, 641, 65537, 2**29 + 1, 2**30 - 1):
        places, cache, pages, slots = arguments(size)
        Target(name).run(pages_and_slots, places, cache, pages, slots)
        assert torch.equal(pages, places // size) and torch.equal(slots, places % size), size


def test_no_tile_is_divided():
    divisions = find(lowered(pages_and_slots, *arguments(3)), "floordiv", "mod")
    assert not any(op.result.is_tile for op in divisions)
