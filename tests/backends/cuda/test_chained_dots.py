"""What a loop needs whose dots feed each other, as attention's do."""

import pytest
import torch

import tilewright as tw
from data import random
from passes.lowering import find, lowered


@tw.jit
def alternate(x, w, out, steps):
    """Two tiles change places in a loop, and each in turn is an MMA's left operand."""
    with tw.launch(blocks=1):
        sw = tw.shared((32, 32), w.dtype)
        sw[...] = w[:, :]
        first, second = x[0, :, :].copy(), (x[1, :, :] * 2).astype(x.dtype)
        for step in range(steps):
            product = tw.mma_async(first, sw)
            doubled = second.astype(tw.float32) * 2
            tw.mma_wait()
            first, second = second, first
            if step % 3:
                first = (product + doubled).astype(x.dtype)
        out[0, :, :], out[1, :, :] = first, second


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_left_operands_survive_loops_and_branches(target, dtype):
    # Small integers and a signed permutation keep every step exact.
    x = (2 * random(2, 64, 32)).round().clip(-2, 2).to(dtype)
    w = (torch.eye(32).roll(5, 0) * random(32).sign()).to(dtype)
    for steps in (0, 1, 5):
        out = torch.full_like(x, float("nan"))
        target.run(alternate, x, w, out, steps)
        first, second = x[0].double(), 2 * x[1].double()
        for step in range(steps):
            first, second = first @ w.double() + 2 * second if step % 3 else second, first
        assert torch.equal(out.double(), torch.stack([first, second]))


def test_arithmetic_stays_before_the_wait_that_it_overlaps():
    x, w = random(2, 64, 32), random(32, 32)
    source = alternate.compile(x, w, x.clone(), 3, target="sm_90a").source
    body = source[source.index("mma_commit();") :]
    assert body.index("end_schedule();") < body.index("mma_wait<0>();")


@tw.jit
def bands(out, shift):
    for m, n in tw.parallel(out.shape[1:], (24, 40)):
        rows, columns = m.indices()[:, None], n.indices()
        out[0, m, n] = columns <= rows + shift
        out[1, m, n] = shift + rows > columns + 3
        out[2, m, n] = rows + columns == shift


@pytest.mark.parametrize("shift", [-7, 20, (1 << 30) - 1, -(1 << 62)])
def test_comparisons_of_indices(target, shift):
    out = torch.full((3, 50, 70), 9, dtype=torch.int32)
    target.run(bands, out, shift)
    rows, columns = torch.arange(50)[:, None], torch.arange(70)
    expected = [columns <= rows + shift, shift + rows > columns + 3, rows + columns == shift]
    assert torch.equal(out, torch.stack(expected).int())


@tw.jit
def has_large(x, out, *, rows):
    for m in tw.parallel(x.shape[0], rows):
        if (x[m, :] > 9).any():
            out[m.start // rows] = 1 + (x[m, :] < -9).any()


@pytest.mark.parametrize(("rows", "columns"), [(1, 3000), (24, 40), (3, 5)])
def test_any_finds_one_element_and_ignores_the_padding(target, rows, columns):
    whole = random(6 * rows, columns + 1, dtype=torch.float32)
    x, out = whole[: 5 * rows + 1, :columns], torch.zeros(6, dtype=torch.int32)
    whole[5 * rows + 1 :], whole[:, columns] = 10, 10
    x[0, 0] = x[3 * rows - 1, -1] = x[4 * rows, columns // 2] = 10
    x[rows, 1] = x[2 * rows, 1] = -10
    target.run(has_large, x, out, rows=rows)
    assert out.tolist() == [1, 0, 2, 0, 1, 0]
    if target.name == "shim" and rows == 1:  # the other tiles might be empty, and are folded in the usual way
        (plan,) = lowered(has_large, x, out, rows=rows).plans.values()
        assert [op.attrs.get("vote") for op in plan.scratch] == [True, True]
        assert "shfl.sync.bfly" not in has_large.compile(x, out, rows=rows, target="sm_90a").ptx


@tw.jit
def rally(x, steps):
    """Two roles of unequal size change one array in turn, each reading what other threads wrote."""
    with tw.launch(blocks=1):
        ball, turn = tw.shared((32, 32), x.dtype), tw.events(2, arrivals=1)
        with tw.role("server", warps=4):
            ball[...] = x[:, :]
            for _ in range(steps):
                turn[1].arrive()
                turn[0].wait()
                ball[...] = ball[::-1].copy() + 1
            x[:, :] = ball
        with tw.role("receiver", warps=2):
            for _ in range(steps):
                turn[1].wait()
                ball[...] = ball.T.copy() * 2
                turn[0].arrive()


def test_events_between_two_roles_are_named_barriers(target):
    x = expected = random(32, 32, dtype=torch.float32)
    for _ in range(5):
        expected = (expected.T * 2).flip(0) + 1
    target.run(rally, x, 5)
    assert torch.equal(x, expected)
    if target.name == "shim":
        barriers = {op.attrs["named_barrier"] for op in find(lowered(rally, x, 5), "wait", "arrive")}
        assert [threads for _, threads in barriers] == [192, 192]
        assert "mbarrier.try_wait" not in rally.compile(x, 5, target="sm_90a").ptx
