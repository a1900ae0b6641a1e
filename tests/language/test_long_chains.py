"""Nothing in the compiler recurses once for each operation of a kernel."""

import pytest
import torch

import tilewright as tw
from data import random
from targets import Target

STEPS = 600  # of two or more calls each, which is past Python's limit


@tw.jit
def repeated(x, out, shift, *, step):
    for m in tw.parallel(x.shape[0], 64):
        v, start = x[m, :32] @ x[:32, :32], shift
        for j in tw.unroll(range(STEPS)):
            v, start = step(v, start, j)
        out[m, :32] = v + x[start % 7, :32]


# Each step, and what all of them add to the product and to the index.
CHAINS = {
    "arithmetic": (lambda v, i, j: (v * -1 + j, i), STEPS // 2, 0),
    "index": (lambda v, i, j: (v, i + j + 1), 0, sum(range(STEPS + 1))),
    "transposes": (lambda v, i, j: (v.T, i), 0, 0),
    "views": (lambda v, i, j: (v.view(tw.int32).view(tw.float32), i), 0, 0),
}


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("place", ["shim", "cpu"])
def test_a_long_chain(place, name):
    x, out = random(70, 32).mul(2).round().half(), torch.full((70, 32), torch.nan)
    step, addend, shift = CHAINS[name]
    Target(place).run(repeated, x, out, 3, step=step)
    assert torch.equal(out.double(), x.double() @ x[:32].double() + addend + x[(3 + shift) % 7])


@tw.jit
def halved_and_raised(x):
    for i in tw.parallel(x.shape[0], 128):
        v = x[i] + i.indices()
        for j in tw.unroll(range(400)):
            v = v * 0.5 + j
        x[i] = v


def test_nvrtc_takes_a_long_chain():
    assert halved_and_raised.compile(torch.ones(1000)).ptx.count("mul.rn.f32") >= 400


@tw.inline
def to_half(v):
    return v.astype(tw.float16)


@tw.jit
def between_two_gemms(x, identity, out, *, first, step, count):
    for m in tw.parallel(x.shape[0], 64):
        v = first(x[m, :32] @ identity[:32, :32])
        for j in tw.unroll(range(count)):
            v = step(v, j)
        out[m, :32] = to_half(v) @ identity[:32, :32]


# What a chain starts with, its step, their count, and its result. A step that reads its operand twice must
# not double the compiler's work.
OPERAND_CHAINS = {
    "halves": (to_half, lambda v, j: 1 - v, 401, lambda x: 1 - x),
    "squares": (to_half, lambda v, j: v * v - 1, 40, lambda x: -abs(x)),
    "table": (
        lambda v: v.astype(tw.int32) & 3,
        lambda v, j: tw.where(v == 2, v, v & 3),
        400,
        lambda x: x % 4,
    ),
}


@pytest.mark.parametrize("name", OPERAND_CHAINS)
def test_a_long_chain_makes_an_mmas_operand(name):
    x, out = random(70, 32).round().clip(-1, 1).half(), torch.full((70, 32), torch.nan)
    first, step, count, expected = OPERAND_CHAINS[name]
    Target("shim").run(between_two_gemms, x, torch.eye(32).half(), out, first=first, step=step, count=count)
    assert torch.equal(out.double(), expected(x.double()))


def branches(x, out, n):
    for m in tw.parallel(x.shape[0], 2):
        v = x[m, :128].copy()
        for j in tw.unroll(range(400)):
            if m.start + n > j:  # noqa: SIM102
                if m.start != j:
                    v = -v
        out[m, :128] = v


def masks(x, out, n):
    for m in tw.parallel(x.shape[0], 64):
        for k in tw.tiles(x.shape[1], 64):
            keep = k.indices() < 0
            for j in tw.unroll(range(300)):
                flip = k.indices() > n + j
                keep = keep & ~flip | ~keep & flip
            out[m, k] = tw.where(keep, x[m, :16] @ x[:16, k], 0)


def held_across_a_reduction(x, out, n):
    for m in tw.parallel(x.shape[0], 2):
        v = x[m, :4096].astype(tw.float32)
        for _ in tw.unroll(range(STEPS)):
            v = 1 - v
        out[m, :4096] = v * v.max(1, keepdims=True)


def stored_after_a_reduction(x, out, n):
    for m in tw.parallel(x.shape[0], 2):
        v = x[m, :4096].astype(tw.float32)
        v = v * v.max(1, keepdims=True) + x[0, :4096]
        for _ in tw.unroll(range(STEPS)):
            v = 1 - v
        out[m, :4096] = v


def fibonacci_index(x, out, n):
    i, k = n % 2, n % 3
    for _ in tw.unroll(range(60)):
        i, k = k, i + k
    out[:16, :8] = x[:16, i : i + 8]


@pytest.mark.parametrize(
    "function", [branches, masks, held_across_a_reduction, stored_after_a_reduction, fibonacci_index]
)
def test_a_pass_that_follows_operands_takes_a_long_chain(function):
    x = random(16, 128 if function in (branches, masks) else 4096).round().half()
    expected, out = torch.full((2, *x.shape), 7.0)
    Target("sim").run(tw.jit(function), x, expected, 6)
    Target("shim").run(tw.jit(function), x, out, 6)
    assert torch.equal(out, expected) and (out != 7).any()
