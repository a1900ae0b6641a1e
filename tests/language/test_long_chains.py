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
