"""Arithmetic, promotion and casts, against PyTorch and NumPy."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.ir.dtypes import DTYPES

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
PROMOTED = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(dtype)


def random_bits(name, count, seed):
    return np.random.default_rng(seed).integers(0, 256, count * np.dtype(name).itemsize, np.uint8).view(name)


@tw.jit
def each(x, y, out, *, functions):
    for m in tw.parallel(x.shape[0], 48):
        for i, function in enumerate(functions):
            out[i, m] = function(x[m], y[m])


FLOAT_FUNCTIONS = {
    (lambda x, y: x + y * 2 - 1): lambda x, y: x + y * 2 - 1,
    (lambda x, y: 1 / x - x / y): lambda x, y: 1 / x - x / y,
    (lambda x, y: x // 0.25 + x % -0.5): lambda x, y: x // 0.25 + x % -0.5,
    (lambda x, y: abs(x) ** y + x**2 - y**3): lambda x, y: abs(x) ** y + x**2 - y**3,
    (lambda x, y: tw.exp(x) + tw.exp2(-y)): lambda x, y: x.exp() + (-y).exp2(),
    (lambda x, y: tw.log(x) + tw.log2(tw.abs(y))): lambda x, y: x.log() + y.abs().log2(),
    (lambda x, y: tw.sqrt(x) + tw.rsqrt(y)): lambda x, y: x.sqrt() + y.rsqrt(),
    (lambda x, y: tw.sin(x) * tw.cos(y)): lambda x, y: x.sin() * y.cos(),
    (lambda x, y: tw.tanh(x) + tw.erf(y) + tw.sigmoid(x)): lambda x, y: x.tanh() + y.erf() + x.sigmoid(),
    (lambda x, y: tw.floor(x) + 8 * tw.ceil(y)): lambda x, y: x.floor() + 8 * y.ceil(),
    (lambda x, y: tw.round(tw.floor(x * 4) / 2)): lambda x, y: ((x * 4).floor() / 2).round(),
    (lambda x, y: tw.maximum(tw.log(x), y)): lambda x, y: torch.maximum(x.log(), y),
    (lambda x, y: tw.minimum(x, tw.sqrt(y))): lambda x, y: torch.minimum(x, y.sqrt()),
    (lambda x, y: tw.clip(x, -0.5, None) + tw.clip(y, -1, 1)): lambda x, y: x.clip(-0.5) + y.clip(-1, 1),
    (lambda x, y: tw.where((x > 0) & ~(y <= x), x, 7)): lambda x, y: torch.where((x > 0) & (y > x), x, 7),
    (lambda x, y: tw.isnan(tw.log(x)) + 2 * tw.isinf(y / 0)): lambda x, y: (x < 0) + 2.0,
    (lambda x, y: tw.isfinite(tw.where(x > 0, tw.inf, tw.log(y)))): lambda x, y: (x <= 0) & (y > 0),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-12)])
def test_float_functions(target, dtype, tolerance):
    x, y = randn(131, dtype=dtype), randn(131, dtype=dtype, seed=1)
    out = torch.full((len(FLOAT_FUNCTIONS), 131), 1e30, dtype=dtype)
    target.run(each, x, y, out, functions=tuple(FLOAT_FUNCTIONS))
    expected = torch.stack([f(x.double(), y.double()).double() for f in FLOAT_FUNCTIONS.values()])
    torch.testing.assert_close(out.double(), expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def test_approximations_keep_their_stated_accuracy_and_their_whole_range(target):
    x = torch.cat([40 * randn(500), torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, -140, 128])])
    y = torch.cat([randn(500) * x[:500].clip(-110, 110).exp2(), x[500:505], torch.tensor([5e-39, -3e38])])
    functions = (
        lambda x, y: tw.exp2(x),
        lambda x, y: tw.reciprocal(y),
        lambda x, y: tw.exp2(x, flush=True),
        lambda x, y: tw.reciprocal(y, flush=True),
    )
    out = torch.full((4, 507), 7.0)
    target.run(each, x, y, out, functions=functions)

    def flushed(x):
        return torch.where(x.abs() < 2**-126, x * 0, x)

    x, y = x.double(), y.double()
    expected = x.exp2(), 1 / y, flushed(x.exp2()), flushed(1 / flushed(y))
    for found, exact, ulps in zip(out, expected, (2, 1, 2, 1), strict=True):
        torch.testing.assert_close(found, exact.float(), rtol=ulps * 2**-23, atol=2**-149, equal_nan=True)


def test_a_sigmoid_reaches_the_subnormal_numbers(target):
    x, out = torch.linspace(-88.7, -80, 99), torch.ones(1, 99)
    target.run(each, x, x, out, functions=(lambda x, y: tw.sigmoid(x),))
    torch.testing.assert_close(out[0], x.double().sigmoid().float(), rtol=5 * 2**-23, atol=2**-149)


def test_log1p_is_accurate_near_zero(target):
    edges = torch.tensor([0.0, -1, -2, 3e38, math.inf, -math.inf, math.nan])
    x = torch.cat([randn(200) * torch.logspace(-12, 2, 200), edges])
    out = torch.full((1, 207), 7.0)
    target.run(each, x, x, out, functions=(lambda x, y: tw.log1p(x),))
    torch.testing.assert_close(out[0], x.double().log1p().float(), rtol=4 * 2**-23, atol=0, equal_nan=True)


def test_expm1_is_accurate_near_zero(target):
    edges = torch.tensor([0.0, -0.0, 88.7, 89, -200, math.inf, -math.inf, math.nan])
    x = torch.cat([randn(200) * torch.logspace(-12, 1, 200), torch.linspace(-1, 1, 201), edges])
    out = torch.full((1, 409), 7.0)
    target.run(each, x, x, out, functions=(lambda x, y: tw.expm1(x),))
    torch.testing.assert_close(out[0], x.double().expm1().float(), rtol=4 * 2**-23, atol=0, equal_nan=True)
    assert out[0, 401:403].signbit().tolist() == [False, True]


@pytest.mark.parametrize("name", ["int8", "uint8", "int64"])
def test_cdiv_rounds_up_and_never_overflows(target, name):
    x, y = random_bits(name, 100, 0), random_bits(name, 100, 1) >> 3 | 1
    x[0], out = np.iinfo(name).max, torch.zeros(3, 100, dtype=torch.int64)
    functions = tw.cdiv, lambda x, y: tw.cdiv(x, 7), lambda x, y: tw.cdiv(x.shape[0], 5) + tw.cdiv(-7, 2)
    target.run(each, torch.from_numpy(x), torch.from_numpy(y), out, functions=functions)
    assert out[0].tolist() == [math.ceil(Fraction(int(a), int(b))) for a, b in zip(x, y, strict=True)]
    assert out[1].tolist() == [math.ceil(Fraction(int(a), 7)) for a in x]
    assert out[2].tolist() == [10 - 3] * 96 + [1 - 3] * 4
    assert (tw.cdiv(9, 4), tw.cdiv(8, 4)) == (3, 2)


ALIKE_IN_TORCH = (lambda x, y: x + y, lambda x, y: x * y - x, lambda x, y: x / y, lambda x, y: x * 0.1 > y)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_round_after_each_operation(target, dtype):
    x, y = randn(131, dtype=dtype), randn(131, dtype=dtype, seed=1)
    out = torch.full((4, 131), math.nan)
    target.run(each, x, y, out, functions=ALIKE_IN_TORCH)
    assert torch.equal(out, torch.stack([f(x, y).float() for f in ALIKE_IN_TORCH]))


ALIKE_IN_NUMPY = (
    lambda x, y: x + y * x - 3,
    lambda x, y: -x ^ ~y,
    lambda x, y: (x & y) | 5,
    lambda x, y: x // (y >> 4 | 1),
    lambda x, y: x % (y >> 4 | 1),
    lambda x, y: x // 7 + x % 8,
    lambda x, y: x << (y & 7),
    lambda x, y: x >> (y & 127),
    lambda x, y: x ** (y & 3),
    lambda x, y: abs(x),
    lambda x, y: (x < y) ^ (x >= -1) ^ (y == 300),
)


@pytest.mark.parametrize("name", INTEGERS)
def test_integers_wrap_floor_and_shift(target, name):
    x, y = random_bits(name, 101, 0), random_bits(name, 101, 1)
    extra = (lambda x, y: tw.popcount(x), lambda x, y: tw.maximum(x, y))
    out = np.full((len(ALIKE_IN_NUMPY) + 2, 101), 90, name)
    target.run(each, *map(torch.from_numpy, (x, y, out)), functions=ALIKE_IN_NUMPY + extra)
    ones = np.bitwise_count(x.view(f"u{x.itemsize}"))
    expected = [*(f(x, y) for f in ALIKE_IN_NUMPY), ones, np.maximum(x, y)]
    np.testing.assert_array_equal(out, np.stack([row.astype(name) for row in expected]))


def test_a_number_beyond_a_tiles_type_is_not_wrapped_first(target):
    x, y = random_bits("uint8", 50, 0), random_bits("int8", 50, 1)
    functions = (
        lambda x, y: tw.maximum(x, -1),
        lambda x, y: tw.clip(y, -1000, 1000),
        lambda x, y: x // 256 + x % 300,
        lambda x, y: y.astype(tw.int64).view(tw.uint64) > y,
    )
    out = torch.full((4, 50), 999)
    target.run(each, torch.from_numpy(x), torch.from_numpy(y), out, functions=functions)
    np.testing.assert_array_equal(out, np.stack([x, y, x, y < 0]))


@tw.jit
def convert(x, out, *, dtypes):
    for m in tw.parallel(x.shape[0], 32):
        for i, dtype in enumerate(dtypes):
            out[i, m] = x[m].astype(dtype)


@pytest.mark.parametrize("source", ["float64", "float16", "float8_e4m3fn", "int32", "uint8", "bool"])
def test_casts_to_every_type(target, source):
    x = (randn(77) * 40).clip(-120, 120)
    x = (x.abs() if source == "uint8" else x > 0 if source == "bool" else x).to(getattr(torch, source))
    out = torch.full((len(DTYPES), 77), math.nan, dtype=torch.float64)
    target.run(convert, x, out, dtypes=tuple(DTYPES.values()))
    for row, (name, dtype) in zip(out, DTYPES.items(), strict=True):
        exact = x.double().clip(0) if name == "uint64" and x.is_floating_point() else x.double()
        through = exact.long() if dtype.is_integer else exact.float() if dtype.is_narrow_float else exact
        assert torch.equal(row, through.to(getattr(torch, name)).double()), name


@pytest.mark.parametrize("name", DTYPES)
def test_every_type_is_loaded_and_stored(target, name):
    x = (randn(2, 77).abs() * 40).to(getattr(torch, name))
    out = torch.ones(1, 77).to(x.dtype)
    target.run(each, x[0], x[1], out, functions=(lambda x, y: tw.where(x > y, x, y),))
    assert torch.equal(out[0].double(), x.double().amax(0))


def test_casts_saturate_and_views_keep_bits(target):
    x = torch.tensor([1e30, -1e30, math.nan, 500.0, -0.9])
    functions = (
        lambda x, y: x.astype(tw.int64),
        lambda x, y: x.astype(tw.float8_e4m3fn),
        lambda x, y: x.view(tw.int32),
        lambda x, y: (x.view(tw.uint32) ^ (1 << 31)).view(tw.float32),
    )
    out = torch.zeros(4, 5, dtype=torch.float64)
    target.run(each, x, x, out, functions=functions)
    expected = [[2.0**63, -(2.0**63), 0, 500, 0], [448, -448, math.nan, 448, -0.875], x.view(torch.int32), -x]
    np.testing.assert_array_equal(out, np.array([np.asarray(row, np.float64) for row in expected]))


@tw.jit
def has_type(x, y, *, function, dtype):
    assert function(x[:], y).dtype == dtype


@pytest.mark.parametrize("first", PROMOTED)
def test_promotion_follows_torch(first):
    x = torch.ones(3, dtype=getattr(torch, first))
    others = [torch.ones(shape, dtype=getattr(torch, name)) for name in PROMOTED for shape in ((3,), ())]
    functions = [lambda x, y: x * y, lambda x, y: y / x]
    for y, function in itertools.product([*others, True, 2, 2.5], functions):
        is_index = torch.is_tensor(y) and not y.ndim and type(y.item()) is int  # read as a Python integer
        has_type.on("sim")(x, y, function=function, dtype=function(x, y.item() if is_index else y).dtype)
    with pytest.raises(tw.ArgumentError, match="assert"):
        has_type.on("sim")(x, x, function=lambda x, y: x < y, dtype=tw.int32)


SCALAR_FUNCTIONS = (
    lambda a, b: a // b,
    lambda a, b: a % b,
    lambda a, b: a / b,
    lambda a, b: a * (1 << 31) + b,
    lambda a, b: divmod(a, b)[0] ** 2,
    lambda a, b: -3 < a <= b != 2,
    lambda a, b: (a and b) or 9,
    lambda a, b: bool(a > 0) + bool(b) - (not a),
    lambda a, b: (a > 0) is True,
    lambda a, b: round(a / 2) + int(a / 4) + math.floor(b / 4) + math.ceil(b / 4),
    lambda a, b: min(a, b, 1) + max([a, b]) + abs(b) + sum((a, b)),
    lambda a, b: math.sqrt(float(b * b)) + math.pow(a, 2) + math.fabs(a),
    lambda a, b: (a, b) == (7, 2) or (a, b) == [-7, 2],
    lambda a, b: a in range(-7, 8, 2),
    lambda a, b: a != 0 and b // a > 0,
)


@tw.jit
def on_scalars(pairs, out):
    for i in tw.parallel(pairs.shape[0]):
        for j, function in enumerate(SCALAR_FUNCTIONS):
            out[i, j] = function(pairs[i, 0], pairs[i, 1])


@pytest.mark.parametrize("dtype", [torch.int32, torch.float64])
def test_scalars_are_pythons(target, dtype):
    pairs = torch.tensor([[7, 2], [-7, 2], [7, -2], [-7, -2], [0, 5], [5, 5], [2.5, -1.5]]).to(dtype)
    out = torch.full((len(pairs), len(SCALAR_FUNCTIONS)), math.nan, dtype=torch.float64)
    target.run(on_scalars, pairs, out)
    assert out.tolist() == [[f(a, b) for f in SCALAR_FUNCTIONS] for a, b in pairs.tolist()]


@tw.native((tw.uint32,), tw.uint32, ptx="clz.b32 %0, %1;", c="return x ? __builtin_clz(x) : 32;")
def leading_zeros(x):
    return 32 - np.frexp(x)[1]


@tw.native(
    (tw.float32, tw.float32), tw.float32, cuda="return x > y ? x - y : 0.0f;", c="return x > y ? x - y : 0;"
)
def excess(x, y):
    return np.maximum(x - y, 0)


def test_native_code(target):
    x, y = torch.arange(60.0), randn(60) * 30
    out = torch.full((2, 60), math.nan)
    target.run(each, x, y, out, functions=(excess, lambda x, y: excess(y, 1)))
    assert torch.equal(out, torch.stack([(x - y).relu(), (y - 1).relu()]))


def test_native_ptx(target):
    if target.name.startswith("shim"):
        pytest.skip("the host cannot run PTX")
    x, out = torch.arange(60), torch.full((1, 60), -1)
    target.run(each, x, x, out, functions=(lambda x, y: leading_zeros(x),))
    assert out[0].tolist() == [32 - i.bit_length() for i in range(60)]


def test_zeros_keep_their_signs_when_a_zero_is_folded_away(target):
    @tw.jit
    def offset(x, out):
        for n in tw.parallel(x.shape[0], 8):
            out[0, n], out[1, n], out[2, n] = x[n] - tw.zeros((n,)), x[n] - -0.0, x[n] + 0.0

    x, out = torch.tensor([0.0, -0.0, 1.5]), torch.full((3, 3), torch.nan)
    target.run(offset, x, out)
    assert out.equal(x.expand(3, 3)) and out[:, 1].signbit().tolist() == [True, False, False]
