"""Each operation rounds once, and alike on every target."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch

import tilewright as tw
from data import random

NARROW = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


def nearest(exact, name):
    """A fraction within the type's range, rounded to even."""
    limits = ml_dtypes.finfo(getattr(ml_dtypes, name, name))
    exponent = math.frexp(exact)[1] - 1
    exponent -= abs(exact) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, limits.minexp) - limits.nmant)
    return float(round(exact / unit) * unit)


def ties(name, count):
    """Numbers of both signs, halfway between two of the type's."""
    generator, limits = np.random.default_rng(0), ml_dtypes.finfo(getattr(ml_dtypes, name, name))
    halves = 2 * generator.integers(1 << limits.nmant, 2 << limits.nmant, count) + 1
    return np.ldexp(
        halves * generator.choice([-1, 1], count), generator.integers(-4, 4, count) - limits.nmant
    )


@tw.jit
def each(x, y, z, out, *, function):
    for m in tw.parallel(x.shape[0], 64):
        out[m] = function(x[m], y[m], z[m])


def test_equal_products_cancel(target):
    x, out = random(131, dtype=torch.float32), torch.ones(131)
    target.run(each, x, x.clone(), x, out, function=lambda x, y, z: tw.sqrt(x * x - y * y))
    assert not out.any()


@tw.jit
def two_pass_softmax(x, out, scale):
    for row in tw.parallel(x.shape[0]):
        top, total = tw.full(1, -tw.inf), tw.zeros(1)
        for n in tw.tiles(x.shape[1], 64):
            top = tw.maximum(top, (x[row, n] * scale).max(keepdims=True))
        for n in tw.tiles(x.shape[1], 64):
            total += tw.exp(x[row, n] * scale - top).sum(keepdims=True)
        for n in tw.tiles(x.shape[1], 64):
            out[row, n] = tw.exp(x[row, n] * scale - top) / total


def test_a_two_pass_softmax_of_large_scaled_scores(target):
    x, out = random(9, 150, dtype=torch.float32) * 1e12, torch.full((9, 150), math.nan)
    target.run(two_pass_softmax, x, out, 0.3)
    assert torch.equal(out.double(), (x.double() * 0.3).softmax(1))


def test_a_product_is_rounded_before_it_is_added(target):
    x, y, z = (random(131, dtype=torch.float32, seed=i) for i in range(3))
    out = torch.full((131,), math.nan)
    target.run(each, x, y, z, out, function=lambda x, y, z: x * y + z)
    assert torch.equal(out, (x.double() * y).float() + z)


@pytest.mark.parametrize("name", ["float32", "float64", "float16", "bfloat16", "float8_e5m2"])
def test_fma_rounds_once(target, name):
    dtype = getattr(torch, name)
    x, y, z = (random(600, dtype=torch.float64, seed=i).to(dtype).double() for i in range(3))
    z[:200] = -(x * y).to(dtype).double()[:200]
    # Many of these products are ties, which an addend breaks that is far too small to show in float32.
    x[200:500], y[200:500] = (x[200:500] * 2**10).to(dtype).double(), 1.5
    z[200:500] = z[200:500].sign() * torch.finfo(dtype).tiny / 4
    out = torch.full((600,), math.nan, dtype=torch.float64 if name == "float64" else torch.float32)
    target.run(each, x.to(dtype), y.to(dtype), z.to(dtype), out, function=tw.fma)
    rows = zip(*(map(Fraction, v.tolist()) for v in (x, y, z)), strict=True)
    assert out.tolist() == [nearest(a * b + c, name) for a, b, c in rows]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_fma_at_the_ends_of_the_range(target, dtype):
    most, inf, nan = torch.finfo(dtype).max, math.inf, math.nan
    cases = [
        (most, 2, -most, most), (most, 2, 1, inf), (most, most, -inf, -inf), (inf, 0, 1, nan),
        (inf, 1, -inf, nan), (1, 1, nan, nan), (-0.0, 1, -0.0, -0.0), (1, -1, 1, 0.0),
    ]  # fmt: skip
    *operands, expected = torch.tensor(cases, dtype=torch.float64).to(dtype).T
    out = torch.full((len(cases),), 7, dtype=dtype)
    target.run(each, *operands, out, function=tw.fma)
    assert list(map(repr, out.tolist())) == list(map(repr, expected.tolist()))


@tw.jit
def fma_of_scalars(out, a, b, c):
    out[0], out[1], out[2] = tw.fma(a, b, c), tw.fma(0.1, 10.0, -1), tw.fma(3, 4, 5)


def test_fma_takes_scalars_and_integers(target):
    out = torch.zeros(3)
    target.run(fma_of_scalars, out, 0.1, 10.0, -1.0)
    assert out.tolist() == [2**-54, 2**-54, 17]


@pytest.mark.parametrize("name", NARROW)
def test_float64_is_rounded_once_to_a_narrow_float(target, name):
    x = ties(name, 90) * (1 + np.tile([-(2.0**-40), 0, 2.0**-40], 30))
    x, out = torch.from_numpy(x), torch.zeros(90, dtype=getattr(torch, name))
    target.run(each, x, x, x, out, function=lambda x, y, z: x)
    assert out.double().tolist() == [nearest(Fraction(v), name) for v in x.tolist()]


def test_float64_at_the_ends_of_a_narrow_range(target):
    x = torch.tensor([65519.99999, 65520, -1e300, 2.0**-25 * (1 + 2.0**-40), -1e-300, math.nan], dtype=float)
    out = torch.zeros(6, dtype=torch.float16)
    target.run(each, x, x, x, out, function=lambda x, y, z: x)
    assert list(map(repr, out.tolist())) == ["65504.0", "inf", "-inf", repr(2.0**-24), "-0.0", "nan"]


@pytest.mark.parametrize(("dtype", "scale"), [(torch.int32, 1 << 26), (torch.int64, 1 << 58)], ids=str)
def test_large_integers_are_rounded_once_to_bfloat16(target, dtype, scale):
    numbers = [int(tie * scale) + i % 3 - 1 for i, tie in enumerate(ties("bfloat16", 90))]
    numbers += torch.iinfo(dtype).min, torch.iinfo(dtype).max
    x, out = torch.tensor(numbers, dtype=dtype), torch.zeros(92, dtype=torch.bfloat16)
    target.run(each, x, x, x, out, function=lambda x, y, z: x)
    assert out.tolist() == [nearest(Fraction(n), "bfloat16") for n in numbers]


def test_unsigned_integers_are_rounded_once_to_bfloat16(target):
    numbers = [abs(int(tie * 2**26)) + i % 3 - 1 for i, tie in enumerate(ties("bfloat16", 90))] + [2**32 - 1]
    x, out = torch.tensor(numbers).to(torch.uint32), torch.zeros(91, dtype=torch.bfloat16)
    target.run(each, x, x, x, out, function=lambda x, y, z: x)
    assert out.tolist() == [nearest(Fraction(n), "bfloat16") for n in numbers]


@tw.jit
def integer_gemm(a, b, out):
    for m, n in tw.parallel(out.shape, (128, 256)):
        acc = tw.zeros((m, n), tw.int32)
        for k in tw.tiles(a.shape[1], 128):
            acc += a[m, k] @ b[n, k].T
        out[m, n] = acc


def test_rounding_once_takes_no_wider_registers():
    a = torch.empty(1024, 1024, dtype=torch.int8)
    assert integer_gemm.compile(a, a, a.bfloat16(), target="sm_90a").spills == 0


@tw.jit
def store_numbers(half, single, real, whole):
    half[0], half[1] = real, 65519.99999
    single[0], single[1] = whole, 2**60 + 2**36 + 1


def test_arguments_and_constants_are_rounded_once(target):
    half, single = torch.zeros(2, dtype=torch.float16), torch.zeros(2)
    target.run(store_numbers, half, single, 65519.99999, 2**60 + 2**36 + 1)
    assert (half.tolist(), single.tolist()) == ([65504] * 2, [2**60 + 2**37] * 2)


@tw.jit
def scaled_sums(a, b, scales, out):
    for m in tw.parallel(a.shape[0], 64):
        acc = tw.zeros((m, 16))
        for j, k in enumerate(tw.tiles(a.shape[1], 16)):
            acc += scales[j] * (a[m, k] @ b[k, :16])
        out[m, :] = acc


def test_a_loop_adds_a_scaled_matrix_product_in_one_rounding(target):
    """The entries are small integers, so each matrix product is exact."""
    a, b = (random(*shape, dtype=torch.float32).mul(3).round() for shape in ((70, 48), (48, 16)))
    scales, out = random(3, dtype=torch.float32), torch.full((70, 16), math.nan)
    target.run(scaled_sums, a.half(), b.half(), scales, out)
    expected = torch.zeros(70, 16)
    for scale, left, right in zip(scales, a.split(16, 1), b.split(16), strict=True):
        expected = (scale.double() * (left @ right).double() + expected).float()
    assert torch.equal(out, expected)


def test_nvrtc_fuses_nothing_by_itself():
    x = torch.ones(64)
    apart, fused = (each.compile(x, x, x, x, function=f).ptx for f in (lambda x, y, z: x * y + z, tw.fma))
    assert "mul.rn.f32" in apart and "fma" not in apart
    assert "fma.rn.f32" in fused
