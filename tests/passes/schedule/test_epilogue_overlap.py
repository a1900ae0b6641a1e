"""A finished tile leaves during the next one's MMAs, and that tile's addend arrives behind them."""

import pytest
import torch

import tilewright as tw
from data import Output, random
from remarks import about, compiled_remarks, like

on_hopper = pytest.mark.parametrize(
    "target", ["sim:sm_90a", "shim", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@tw.jit
def scaled_sum(a, b, scale, addend, out, *, bn=160):
    for i, m, n in tw.parallel(out.shape, (None, 64, bn)):
        acc = tw.zeros((m, n))
        for k in tw.tiles(a.shape[2], 16):
            acc += a[i, m, k] @ b[k, n]
        out[i, m, n] = acc * scale[n] + (0 if addend is None else addend[i, m, n])


def is_overlapped(*args, **constants):
    (store,) = about(compiled_remarks(scaled_sum, *args, **constants), "store")
    return store.overlapped


# Five subtiles need five steps to leave, and the addend's three rounds share those after the sixth.
@on_hopper
@pytest.mark.parametrize(
    ("depth", "addend", "cluster"),
    [(64, "other", 1), (72, None, 2), (120, "out", 1), (248, "other", 2)],
)
def test_every_tile_is_stored_whatever_the_number_of_steps(target, depth, addend, cluster):
    # Enough tiles for each block to take several, and for the blocks to take unequally many.
    batch = 101 if target.device == "cuda" else 3
    a, b, scale = random(batch, 72, depth), random(depth, 168, seed=1), random(168, seed=2)
    whole, other = Output(batch * 72, 168), random(batch, 72, 168, seed=3)
    out = whole.tensor.unflatten(0, (batch, 72))
    given = out.copy_(other) if addend == "out" else other if addend else None
    target.run(tw.jit(cluster=cluster)(scaled_sum), a, b, scale, given, out)
    expected = a.double() @ b.double() * scale.double() + (other.double() if addend else 0)
    whole.check(expected.flatten(0, 1), sums=depth)


@tw.jit
def counting_down(a, b, bias, out):
    for m, n in tw.parallel(out.shape, (64, 64)):
        acc = tw.zeros((m, n))
        for i in range(a.shape[0] - 1, -1, -1):
            acc += a[i, m, :] @ b[i, :, n]
        out[m, n] = acc + bias[n]


@on_hopper
def test_a_loop_that_counts_down(target):
    a, b, bias, out = random(7, 200, 16), random(7, 16, 136, seed=1), random(136, seed=2), Output(200, 136)
    target.run(counting_down, a, b, bias, out.tensor)
    out.check((a.double() @ b.double()).sum(0) + bias, sums=7 * 16)


def test_a_tile_is_held_only_in_16_bits_and_with_an_addend_that_suits_the_staging():
    a, b, scale, wide = like(2, 512, 512), like(512, 512), like(512), like(2, 512, 512, dtype=torch.float32)
    assert is_overlapped(a, b, scale, a, like(2, 512, 512), bn=64)
    assert not is_overlapped(a, b, scale, None, wide, bn=64)
    assert not is_overlapped(a, b, scale, a.mT, like(2, 512, 512), bn=64)
