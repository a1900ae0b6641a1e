"""Loads stay pipelined where tiles steer a loop, and none leaves its tensor in a step that is not taken."""

import pytest
import torch

import tilewright as tw
from data import random
from remarks import about, hows, remarks_of

CHIPS = [("sm_90a", "tma"), ("sm_80", "cp.async")]


@tw.jit
def stops_early(a, w, picks, weights, out, *, first: bool):
    """`picks` has no valid index for the steps after the last one that is taken."""
    for m in tw.parallel(a.shape[0], 64):
        acc, spent, j = tw.zeros((m, 32)), tw.zeros(8), 0
        while True:
            if first and spent.max() >= 1:
                break
            acc += a[m, :] @ w[picks[m.start // 64, j]]
            spent += weights[m.start // 64, j, :]
            if not first and spent.max() >= 1:
                break
            j += 1
        out[m, :] = acc + j


@tw.jit
def skips(a, w, picks, weights, out):
    for m in tw.parallel(a.shape[0], 64):
        acc = tw.zeros((m, 32))
        for j in range(weights.shape[1]):
            acc += a[m, :] @ w[j]
            if weights[m.start // 64, j, :].max() > 0:
                acc += a[m, :] @ w[picks[m.start // 64, j]]
        out[m, :] = acc


@tw.jit
def counts_first(a, w, picks, weights, out):
    for m in tw.parallel(a.shape[0], 64):
        acc = tw.zeros((m, 32))
        for j in range((weights[m.start // 64, :, 0] > 0).sum()):
            acc += a[m, :] @ w[picks[m.start // 64, j]]
        out[m, :] = acc


@tw.jit
def best_first(a, w, picks, weights, out):
    for m in tw.parallel(a.shape[0], 64):
        acc, (_, best) = tw.zeros((m, 32)), tw.topk(weights[m.start // 64, :8, 0] - tw.arange(8) / 64, 8)
        for j in range((picks[m.start // 64, :8] < 9).sum()):
            acc += a[m, :] @ w[picks[m.start // 64, best[j]]]
        out[m, :] = acc


COUNTS = [1, 2, 8]  # the steps that each tile takes: fewer than there are stages, and all that the table has


def arguments():
    a, w = random(150, 32).round(), random(9, 32, 32, seed=1).round()
    picks, weights = torch.full((3, 8), 10**6, dtype=torch.int32), torch.zeros(3, 8, 8)
    products = []
    for i, count in enumerate(COUNTS):
        picks[i, :count], weights[i, :count] = torch.arange(count).flip(0) - 3, 1 / count
        products.append(a[64 * i : 64 * i + 64].double() @ w[picks[i, :count]].double().sum(0))
    return (a, w, picks, weights, torch.full((150, 32), torch.nan)), torch.cat(products)


@pytest.mark.parametrize("first", [False, True])
def test_a_loop_that_a_tile_ends(target, first):
    inputs, expected = arguments()
    target.run(stops_early, *inputs, first=first)
    steps = torch.tensor(COUNTS).repeat_interleave(64)[:150, None]
    assert torch.equal(inputs[-1].double(), expected + steps - int(not first))


def test_a_branch_that_a_tile_decides(target):
    (a, w, *rest), expected = arguments()
    target.run(skips, a, w, *rest)
    assert torch.equal(rest[-1].double(), expected + a.double() @ w[:8].double().sum(0))


@pytest.mark.parametrize("kernel", [counts_first, best_first], ids=["range", "order"])
def test_steps_that_an_earlier_tile_gives(target, kernel):
    inputs, expected = arguments()
    target.run(kernel, *inputs)
    assert torch.equal(inputs[-1].double(), expected)


@pytest.mark.parametrize(("chip", "how"), CHIPS)
@pytest.mark.parametrize(
    ("kernel", "constants"),
    [
        (stops_early, {"first": False}),
        (stops_early, {"first": True}),
        (skips, {}),
        (counts_first, {}),
        (best_first, {}),
    ],
)
def test_the_operands_are_fetched_ahead(kernel, constants, chip, how):
    remarks = remarks_of(kernel, *arguments()[0], target=chip, **constants)
    assert hows(remarks, "load")["w"] == (how if kernel is skips else "cp.async")
    assert [one.how for one in about(remarks, "loop")] == ["pipelined"]
