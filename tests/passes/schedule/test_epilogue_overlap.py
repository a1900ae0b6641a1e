"""A finished tile's arithmetic, loads and stores run beside the next tile's MMAs."""

import math

import pytest
import torch

import tilewright as tw
from data import Output, random
from passes.lowering import lowered
from remarks import about, like, remarks_of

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


@tw.jit
def two_results(a, b, bias, addend, other, before, after, *, tile=(128, 256)):
    for m, n in tw.parallel(after.shape, tile):
        acc = tw.zeros((m, n))
        for k in tw.tiles(a.shape[1], 64):
            acc += a[m, k] @ b[n, k].T
        x = acc + bias[n]
        if before is not None:
            before[m, n] = x
        after[m, n] = tw.tanh(x) + addend[m, n] + (0 if other is None else other[m, n])


@on_hopper
@pytest.mark.parametrize(("dtype", "depth"), [(torch.bfloat16, 72), (torch.float32, 520)])
def test_two_results_of_which_only_some_strips_can_be_held(target, dtype, depth):
    rows = 20_000 if target.device == "cuda" else 264
    a, b, bias = random(rows, depth), random(264, depth, seed=1) / 16, random(264, seed=2)
    other, before, after = random(264, rows, seed=3).T, Output(rows, 264), Output(rows, 264, dtype=dtype)
    addend = random(rows, 264, seed=4)
    target.run(two_results, a, b, bias, after.tensor.copy_(addend), other, before.tensor, after.tensor)
    x = a.double() @ b.double().T + bias
    before.check(x, sums=depth)
    after.check(x.tanh() + addend + other, sums=depth)


@pytest.mark.parametrize(
    ("tile", "dtype", "share"), [((128, 128), torch.float32, 1), ((128, 256), torch.bfloat16, 1 / 2)]
)
def test_the_arithmetic_of_what_is_held_runs_beside_mmas(tile, share, dtype):
    x, out = like(4096, 4096), like(4096, 4096, dtype=dtype)
    result = lowered(two_results, x, x, like(4096), like(4096, 4096), None, None, out, tile=tile)
    is_running, hidden = False, 0
    for op in result.kernel.body.walk():
        is_running = op.attrs["pending"] > 0 if op.name == "mma_wait" else is_running
        hidden += math.prod(op.result.shape) if is_running and op.name == "tanh" else 0
    assert hidden >= share * math.prod(tile)


def test_a_store_is_said_to_overlap_only_if_it_does():
    x = like(4096, 4096)
    for tile, overlapped in ((128, 256), True), ((192, 256), False):
        (store,) = about(remarks_of(two_results, x, x, like(4096), x, None, None, x, tile=tile), "store")
        assert store.overlapped == overlapped
