"""Tiles whose elements move within a warp use no shared memory, and still get the right elements."""

import pytest
import torch

import tilewright as tw
from data import random
from passes.lowering import find, lowered


@tw.jit(warps=4)
def rearranged(x, out, *, function):
    for m in tw.parallel(x.shape[0], 32):
        out[m, :] = function(x[m, :] + 1)


@tw.inline
def butterflies(x):
    for bit in tw.unroll([0, 3, 6]):
        pairs = x.reshape(len(x), -1, 2, 1 << bit)
        x = tw.stack([pairs[:, :, 1], pairs[:, :, 0]], 2).reshape(x.shape)
    return x


@tw.inline
def substituted(x):
    for row in range(1, len(x)):
        x[row, :] = x[row - 1, :] - x[row, :]
    return x


def by_rows(x):
    x = x.clone()
    for row in range(1, len(x)):
        x[row] = x[row - 1] - x[row]
    return x


MOVES = {
    "token shift": (lambda x: tw.concatenate([x[-1:], x[:-1]]), lambda x: x.roll(1, 0)),
    "repeated edge": (lambda x: tw.concatenate([x[:1], x[:-1]]), lambda x: torch.cat([x[:1], x[:-1]])),
    "shift along a row": (lambda x: tw.concatenate([x[:, 3:], x[:, :3]], 1), lambda x: x.roll(-3, 1)),
    "rotate half": (lambda x: tw.concatenate([x[:, 64:], x[:, :64]], 1), lambda x: x.roll(64, 1)),
    "swapped pairs": (
        lambda x: tw.stack([x[:, 1::2], x[:, ::2]], 2).reshape(x.shape),
        lambda x: x[:, torch.arange(128) ^ 1],
    ),
    "flip": (lambda x: tw.flip(x, 1), lambda x: x.flip(1)),
    "constant indices": (lambda x: x[:, tw.arange(128) ^ 20], lambda x: x[:, torch.arange(128) ^ 20]),
    "butterflies": (butterflies, lambda x: x[:, torch.arange(128) ^ 73]),
    "run-time rows": (substituted, by_rows),
    "cumsum": (lambda x: x.cumsum(0) - x.cumsum(0)[-1], lambda x: x.cumsum(0) - x.sum(0)),
}


@pytest.mark.parametrize("name", MOVES)
def test_needs_no_shared_memory(name):
    x = torch.empty(50, 128, device="meta")
    assert not find(lowered(rearranged, x, x, function=MOVES[name][0]), "shared", "barrier")


@tw.jit(warps=4)
def in_every_way(x, out, *, functions):
    for m in tw.parallel(x.shape[0], 32):
        for i, function in enumerate(functions):
            out[i, m, :] = function(x[m, :] + 1)


def test_values(target):
    x, out = (50 * random(50, 128, dtype=torch.float32)).round(), torch.full((len(MOVES), 50, 128), torch.nan)
    target.run(in_every_way, x, out, functions=tuple(function for function, _ in MOVES.values()))
    for got, (name, (_, reference)) in zip(out, MOVES.items(), strict=True):
        assert torch.equal(got, torch.cat([reference(tile + 1) for tile in x.split(32)])), name


@pytest.mark.parametrize(("dtype", "shuffles"), [(torch.bfloat16, 16), (torch.int8, 8)])
def test_narrow_elements_share_a_shuffle(target, dtype, shuffles):
    x, out = (9 * random(50, 128, dtype=torch.float32)).to(dtype), torch.full((50, 128), 99, dtype=dtype)
    function, reference = MOVES["flip"]
    target.run(rearranged, x, out, function=function)
    assert torch.equal(out, reference(x + 1))
    if target.name == "shim":
        source = rearranged.compile(x, out, function=function, target="sm_90a").source
        assert source.count("= shuffle_from(") == shuffles


@tw.jit
def shifted_operand(a, b, out):
    for m in tw.parallel(a.shape[0], 64):
        acc = tw.zeros((m, 16))
        for k in tw.tiles(a.shape[1], 16):
            inverse = 1 / a[m, k]  # infinite past the edge
            acc += tw.concatenate([inverse[:32], inverse[32:]]) @ b[k, :]
        out[m, :] = acc


def test_a_dot_finds_zeros_past_the_edge_of_a_shuffled_operand(target):
    a, b = random(64, 24).sign().half(), (4 * random(24, 16)).round().half()
    target.run(shifted_operand, a, b, out := torch.full((64, 16), torch.nan))
    assert torch.equal(out.double(), a.double() @ b.double())


@tw.jit
def decayed_scores(q, g, out):
    for c in tw.parallel(q.shape[0], 64):
        decay = g[c].cumsum(0)
        out[c, c] = q[c, :] @ q[c, :].T * (decay[:, None] - decay) + decay[-1]


def test_a_short_scan_reaches_rows_and_columns_of_an_accumulator_by_shuffles():
    q, g = torch.empty(256, 64, dtype=torch.bfloat16, device="meta"), torch.empty(256, device="meta")
    result = lowered(decayed_scores, q, g, torch.empty(256, 256, device="meta"))
    assert find(result, "gather") and not any(
        plan.transfers or plan.scratch for plan in result.plans.values()
    )


@tw.jit
def forward_substitution(a, out):
    for b in tw.parallel(a.shape[0]):
        t = a[b, :, :] @ a[b, :, :].T
        for r in range(1, 64):
            t[r, :] += (t[r, :][:, None] * t).sum(0)
        out[b, :, :] = t


def test_only_the_row_that_a_loop_takes_goes_between_warps():
    a = torch.empty(4, 64, 64, dtype=torch.bfloat16, device="meta")
    (loop,) = (op for op in find(lowered(forward_substitution, a, a.float()), "for") if op.results)
    assert [op.result.type.size for op in find(loop, "shared")] == [2 * 64]


@tw.jit(warps=1)
def tickets(counters, out):
    for _ in tw.parallel(1):
        out[:, :] = tw.atomic_add(counters[:], 1)[:, None] + out[:, :]


def test_every_holder_learns_what_an_atomic_gave(target):
    counters, out = torch.arange(4, dtype=torch.int32) + 5, torch.zeros(4, 32, dtype=torch.int32)
    target.run(tickets, counters, out)
    assert out.tolist() == [[5 + i] * 32 for i in range(4)] and counters.tolist() == [6, 7, 8, 9]
