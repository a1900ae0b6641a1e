"""Clips are dropped where they cannot clip, and only there."""

import pytest
import torch

import tilewright as tw
from passes.lowering import find, lowered


@tw.jit
def prefix_sums(x, y, ends, out, *, same: bool):
    if same:
        assert x.shape == y.shape
    for i in tw.parallel(out.shape[0]):
        total = 0.0
        for n in tw.tiles(min(ends[i], x.shape[0]), 8):
            total += x[n].sum() + y[n].sum() + min(n.stop, y.shape[0])
        out[i] = total


@pytest.mark.parametrize("length", [21, 10])
def test_a_span_is_still_cut_at_the_end_of_a_shorter_tensor(target, length):
    x, y, ends, out = torch.arange(21.0), torch.arange(99.0)[:length], [0, 5, 13, 40], torch.full((4,), -1.0)
    target.run(prefix_sums, x, y, torch.tensor(ends), out, same=length == 21)
    stops = [[min(n + 8, end, 21, length) for n in range(0, min(end, 21), 8)] for end in ends]
    assert out.tolist() == [
        x[:end].sum() + y[:end].sum() + sum(s) for end, s in zip(ends, stops, strict=True)
    ]


def test_an_assert_makes_the_extents_one():
    x, ends = torch.empty(21), torch.empty(4, dtype=torch.int64)
    built = [lowered(prefix_sums, x, x, ends, torch.empty(4), same=same) for same in (True, False)]
    assert [len(find(kernel.scheduled, "extent")) for kernel in built] == [1, 2]
