"""What the compiler does so that a loop with dots can be written in the obvious way."""

import pytest
import torch

import tilewright as tw
from data import Output, random
from remarks import hows, remarks_of, scheduled_ops
from tilewright import passes
from tilewright.passes.remarks import tensor_name
from tilewright.passes.schedule.tile_scheduler import causal_axis
from tilewright.runtime import jit


@tw.jit
def repeated(a, b, steps, rows, out):
    for i in tw.parallel(out.shape[0]):
        acc, row = tw.zeros((64, 64)), rows[i]
        for j in range(steps[i]):
            acc += a[row, :, :] @ b[j, :, :]
        out[i] = acc


def repeated_arguments():
    steps, rows = torch.tensor([3, 0, 1, 5, 2]), torch.tensor([1, 1 << 20, 0, 1, 0])
    return random(2, 64, 32), random(5, 32, 64), steps, rows, torch.full((5, 64, 64), torch.nan)


def test_an_unchanging_operand_is_fetched_before_the_loop():
    tiles, steps, *_ = scheduled_ops(repeated, *repeated_arguments(), name="for")  # the producer's
    copied = [[tensor_name(op) for op in loop.walk() if op.name == "copy_in"] for loop in (tiles, steps)]
    assert copied == [["a", "b"], ["b"]]


def test_an_operand_is_not_fetched_for_a_loop_that_does_not_run(target):
    a, b, steps, rows, out = arguments = repeated_arguments()
    target.run(repeated, *arguments)
    expected = [a[row % 2].double() @ b[:n].double().sum(0) for n, row in zip(steps, rows, strict=True)]
    torch.testing.assert_close(out.double(), torch.stack(expected), rtol=0, atol=1e-4)


def test_an_operand_that_the_loop_writes_is_read_each_time():
    @tw.jit
    def power(a, b):
        for i in tw.parallel(1):
            for _ in range(3):
                a[i] = a[i, :, :] @ b[:, :]

    a, b = random(1, 64, 64), torch.eye(64).roll(1, 1).bfloat16()
    expected = a.roll(3, 2)
    power.on("sim:sm_90a")(a, b)
    assert torch.equal(a, expected)


MASKS = {
    "window": lambda i, j, w: (i >= j) & (i - j < w),
    "either side": lambda i, j, w: (j > i + w) | (i - w >= j),
    "negated": lambda i, j, w: ~((j <= i - w) | (j * 2 > i + 300)),
    "blocks": lambda i, j, w: (i // 48 >= j // 48) & (w > 0),
}


@tw.jit
def masked(a, b, w, out, *, mask, hides):
    for m in tw.parallel(a.shape[0], 64):
        for n in tw.tiles(b.shape[1], 32):
            scores, chosen = a[m, :] @ b[:, n], mask(m.indices()[:, None], n.indices(), w)
            out[m, n] = tw.where(chosen, -7, scores) if hides else tw.where(chosen, scores, -7)


@pytest.mark.parametrize("hides", [False, True])
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_skipped_only_where_it_hides_nothing(name, hides):
    a, b, out = random(150, 16), random(16, 200), torch.empty(150, 200)
    constants, scores = {"mask": MASKS[name], "hides": hides}, a.double() @ b.double()
    branches = scheduled_ops(masked, a, b, 1, out, name="if", **constants)
    assert any(
        op.name == "select" and op.result.shape == (64, 32) for x in branches for op in x.blocks[1].ops
    )
    for w in (1, 2, 33, 34, 95, 96, 127, 128):  # around the corners of tiles
        masked.on("sim:sm_90a")(a, b, w, out.fill_(torch.nan), **constants)
        chosen = MASKS[name](torch.arange(150)[:, None], torch.arange(200), w)
        torch.testing.assert_close(out.double(), scores.where(chosen != hides, -7), rtol=0, atol=1e-5)


@tw.jit
def exponential(x, out):
    for i in tw.parallel(x.shape[0], 1024):
        out[i] = tw.exp(x[i].astype(tw.float32) + 0.125)


@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "exp2_ftz"), (torch.float32, "exp")])
def test_only_the_exponential_of_narrow_floats_is_shortened(dtype, name):
    args = torch.ones(8, dtype=dtype), torch.ones(8)
    assert [x for x in ("exp", "exp2_ftz") if scheduled_ops(exponential, *args, name=x)] == [name]


def test_a_shortened_exponential_keeps_its_bound_and_its_range(target):
    x = torch.cat(
        [torch.linspace(-110, 88, 1500), torch.tensor([-torch.inf, -3e38, 3e38, torch.inf, torch.nan])]
    )
    x, out = x.bfloat16(), torch.zeros(len(x))
    target.run(exponential, x, out)
    exact = (x.float() + 0.125).double().exp()
    allowed = (2 + x[:1500].double().abs()) * 2**-23 * exact[:1500] + 2**-149
    assert ((out - exact)[:1500].abs() <= allowed).all()
    torch.testing.assert_close(out[1500:].double(), exact[1500:], rtol=0, atol=0, equal_nan=True)


@tw.jit
def biased(a, b, bias, out):
    for m in tw.parallel(a.shape[0], 64):
        total = tw.zeros((m, 1))
        for n in tw.tiles(b.shape[1], 32):
            i = tw.arange(len(n))
            scores = a[m, :] @ b[:, n] * tw.exp(-0.125 * i) + bias[m, n] + a[m, :] @ b[:, n]
            total += scores.sum(1, keepdims=True)
        out[m, :] = total


def biased_arguments(dtype, rows=150):
    bias = random(rows, 208) > 0 if dtype == torch.bool else random(rows, 208, dtype=dtype)
    return random(150, 16), random(16, 208), bias.expand(150, 208), torch.full((150, 1), torch.nan)


def _has(loop, name):
    return any(op.name == name for op in loop.walk())


def test_each_tile_of_a_loop_has_one_copy_and_its_table_is_filled_once():
    args = biased_arguments(torch.bool)
    assert hows(remarks_of(biased, *args), "load") == dict.fromkeys(["a", "b", "bias"], "tma")
    assert len(scheduled_ops(biased, *args, name="copy_in")) == 3
    loops = [loop for name in ("for", "while") for loop in scheduled_ops(biased, *args, name=name)]
    tiles, *steps = (loop for loop in loops if _has(loop, "mma"))
    assert _has(tiles, "exp") and steps and not any(_has(loop, "exp") for loop in steps)


@pytest.mark.parametrize(("dtype", "rows"), [(torch.bool, 150), (torch.bfloat16, 1)])
def test_a_bias_that_is_fetched_ahead(target, dtype, rows):
    a, b, bias, out = arguments = biased_arguments(dtype, rows)
    target.run(biased, *arguments)
    factors = 1 + (-0.125 * (torch.arange(208) % 32).double()).exp()
    expected = (a.double() @ b.double() * factors + bias).sum(1, keepdim=True)
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=1e-4)


@tw.jit(warps=8)
def short_and_wide(a, b, out):
    for m, n in tw.parallel(out.shape, (64, 128)):
        out[m, n] = a[m, :] @ b[:, n]


def test_a_result_that_is_split_by_columns_leaves_by_tma(target):
    a, b, out = random(150, 32), random(32, 296), Output(150, 296)
    assert hows(remarks_of(short_and_wide, a, b, out.tensor), "store") == {"out": "tma"}
    target.run(short_and_wide, a, b, out.tensor)
    out.check(a.double() @ b.double(), sums=32)


@pytest.mark.parametrize(("is_held", "expected"), [(True, (0, True)), (False, None)])
def test_a_window_that_meets_the_edge_is_balanced(is_held, expected):
    @tw.jit
    def banded(a, b, out):
        for m in tw.parallel(a.shape[0], 64):
            acc = tw.zeros((m, 64))
            for k in tw.tiles(m.stop, 64, start=max(m.start - 128, 0) if is_held else m.start):
                acc += a[m, k] @ b[k, :]
            out[m, :] = acc

    kernel = jit.specialise(banded, (random(256, 256), random(256, 64), torch.empty(256, 64)), {})
    lowered = passes.lower(kernel, passes.architecture("sm_90a"))
    (grid,) = (op for op in lowered.plain.body.ops if op.name == "parallel")
    assert causal_axis(grid) == expected
