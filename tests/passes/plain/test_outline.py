"""Branches around launches, on conditions that only the device can see."""

import pytest
import torch

import tilewright as tw


@tw.jit
def unless_done(state, x, out):
    if state[0] > 0:
        return
    state[0] = 1  # the condition was read before this
    for m in tw.parallel(x.shape[0], 64):
        out[m] = 2 * x[m]
    if x[0] > 0:
        for m in tw.parallel(x.shape[0], 64):
            out[m] += x[1]
    else:
        out[0] = -1


@pytest.mark.parametrize("first", [3, -3])
def test_a_return_that_depends_on_data(target, first):
    state, x, out = torch.zeros(1, dtype=torch.int32), torch.arange(200.0), torch.zeros(200)
    x[0] = first
    expected = 2 * x + 1 if first > 0 else (2 * x).index_fill(0, torch.tensor(0), -1)
    target.run(unless_done, state, x, out)
    assert torch.equal(out, expected) and state.item() == 1
    target.run(unless_done, state, x, out.zero_())
    assert not out.any()


def test_a_loop_around_launches_cannot_depend_on_data():
    @tw.jit
    def repeat(count, x):
        for _ in range(count[0]):
            for m in tw.parallel(x.shape[0], 64):
                x[m] += 1

    with pytest.raises(tw.CompileError, match=r"(?s)this statement launches work.*range\(count\[0\]\)"):
        repeat.compile(torch.zeros(1, dtype=torch.int32), torch.zeros(8))
