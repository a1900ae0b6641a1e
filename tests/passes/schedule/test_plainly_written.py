"""What the compiler does so that a loop with products can be written in the obvious way."""

import re

import pytest
import torch

import tilewright as tw
from data import Output, random


def scheduled(kernel, *args, **constants):
    return kernel.compile(*args, target="sm_90a", **constants).scheduled_ir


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
    steps = re.findall(r"\bfor |copy_in", scheduled(repeated, *repeated_arguments()))
    assert steps[:4] == ["for ", "copy_in", "for ", "copy_in"]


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
    assert re.search(r"else:\n.*\[64, 32\] = select", scheduled(masked, a, b, 1, out, **constants))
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
    kernel = scheduled(exponential, torch.ones(8, dtype=dtype), torch.ones(8))
    assert re.findall(r"= (exp\w*) ", kernel) == [name]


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


def test_each_tile_of_a_loop_has_one_copy_and_its_table_is_filled_once():
    text = scheduled(biased, *biased_arguments(torch.bool))
    assert sorted(re.findall(r"%(\w+?)_stages\d*: shared", text)) == ["a", "b", "bias"]
    source = biased.compile(*biased_arguments(torch.bool), target="sm_90a").source
    assert source.rindex("expf(") < source.rindex("for (int n")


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


def test_a_result_that_is_split_by_columns_leaves_by_the_copy_engine(target):
    a, b, out = random(150, 32), random(32, 296), Output(150, 296)
    assert "copy_out" in scheduled(short_and_wide, a, b, out.tensor)
    target.run(short_and_wide, a, b, out.tensor)
    out.check(a.double() @ b.double(), sums=32)


@pytest.mark.parametrize(("is_held", "expected"), [(True, "wave"), (False, "tile_id")])
def test_a_window_that_meets_the_edge_is_balanced(is_held, expected):
    @tw.jit
    def banded(a, b, out):
        for m in tw.parallel(a.shape[0], 64):
            acc = tw.zeros((m, 64))
            for k in tw.tiles(m.stop, 64, start=max(m.start - 128, 0) if is_held else m.start):
                acc += a[m, k] @ b[k, :]
            out[m, :] = acc

    assert f"as %{expected}" in scheduled(banded, random(256, 256), random(256, 64), torch.empty(256, 64))
