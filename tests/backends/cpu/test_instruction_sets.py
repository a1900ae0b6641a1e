"""Every instruction set computes the same, with either compiler."""

import math
import re
import shutil
import subprocess

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from random_kernels import cases
from tilewright.backends import cpu
from tilewright.kernels.rowwise.softmax import softmax
from tilewright.runtime.jit import specialise

FAMILIES = ["avx512", "avx2", "neon", "portable"]
PRODUCTS = [
    ("avx512+bf16", "bfloat16", "vdpbf16ps"), ("avx512+vnni", "int8", "vpdpbusd"),
    ("avx512+vnni", "uint8", "vpdpbusd"), ("avx512", "uint8", "vpmaddwd"),
    ("avx512", "float32", "vfmadd231ps"), ("avx2", "float64", "vfmadd231pd"),
    ("avx512", "float64", "vfmadd231pd"), ("avx2+vnni", "int8", "vpdpbusd"), ("avx2", "int8", "vpmaddwd"),
    ("avx2", "int16", "vpmaddwd"), ("avx2", "bfloat16", "vfmadd231ps"), ("avx2", "float32", "vfmadd231ps"),
    ("neon+bf16", "bfloat16", "bfdot"), ("neon+dotprod", "int8", "sdot"), ("neon+dotprod", "uint8", "udot"),
    ("neon", "float16", "fmla"), ("neon", "float64", "fmla"), ("portable", "float32", "sums += a * b"),
    ("portable", "int8", "sums += a * b"), ("portable", "int64", "sums += a * b"),
]  # fmt: skip


@tw.jit
def products(a, a_columns, a_stepped, b, b_columns, b_stepped, out, *, tile):
    for m, n in tw.parallel(out.shape[1:], tile[:2]):
        for i, (x, y) in enumerate([(a, b), (a_columns, b_columns), (a_stepped, b_stepped)]):
            acc = tw.zeros((m, n), out.dtype)
            for k in tw.tiles(a.shape[1], tile[2]):
                acc += x[m, k] @ y[k, n]
            out[i, m, n] = acc


def check_products(target, name, sizes=(61, 157, 309), tile=(51, 83, 299)):
    (m, n, k), generator = sizes, np.random.default_rng(0)
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    if dtype.kind in "iu":
        limits, result = np.iinfo(dtype), np.int64 if dtype.itemsize == 8 else np.int32
        a, b = (generator.integers(limits.min, limits.max, s, dtype, True) for s in [(m, k), (k, n)])
        expected, error = (a.astype(np.int64) @ b.astype(np.int64)).astype(result), 0
    else:
        a, b = (generator.standard_normal(s).astype(dtype) for s in [(m, k), (k, n)])
        result = np.float64 if dtype.itemsize == 8 else np.float32
        expected, error = a.astype(np.float64) @ b.astype(np.float64), 4 * k * np.finfo(result).eps
    operands = [y for x in (a, b) for y in (x, np.asfortranarray(x), np.repeat(x, 2, 1)[:, ::2])]
    arguments = [*operands, np.full((3, m, n), 77777, result)]
    products.on(target)(*arguments, tile=tile)
    assert np.abs(arguments[-1] - expected).max() <= error
    return arguments, tile


@pytest.mark.parametrize(("instructions", "dtype", "instruction"), PRODUCTS)
def test_products(target_for, instructions, dtype, instruction):
    arguments, tile = check_products(target_for(instructions), dtype)
    kernel = specialise(products, arguments, {"tile": tile})
    assert instruction in cpu.emit(kernel, cpu.instruction_set(instructions)).source


def test_a_product_too_large_to_pack_at_once():
    check_products("cpu", "float32", (601, 590, 300), (600, 580, 290))


@pytest.mark.parametrize(
    ("instructions", "dtype"),
    [("avx512", "float32"), ("avx2", "float32"), ("neon", "float64"), ("portable", "float32")],
)
def test_few_rows_or_columns_read_the_other_operand_in_place(target_for, instructions, dtype):
    for sizes, tile, names in [
        ((10, 157, 309), (7, 83, 299), ["gemv_.*_0", "gemm_.*_in_place"]),
        ((61, 4, 309), (51, 3, 299), ["gemv_.*_1"]),
    ]:
        arguments, _ = check_products(target_for(instructions), dtype, sizes, tile)
        source = cpu.emit(specialise(products, arguments, {"tile": tile}), cpu.instruction_set(instructions))
        assert all(re.search(rf"{name}\(", source.source) for name in names)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", FAMILIES[1:])
def test_random_kernels(target_for, family, seed):
    cases.generate(1000 + 10 * FAMILIES.index(family) + seed).check(target_for(family))


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_clang(monkeypatch):
    monkeypatch.setenv("CC", "clang")
    check_products("cpu", "bfloat16", tile=(32, 64, 64))
    for seed in (1100, 1101):
        cases.generate(seed).check("cpu")


FUNCTIONS = {"exp": 2, "exp2": 2, "log": 2, "log2": 3, "tanh": 3, "erf": 3}  # units in the last place


@tw.jit
def functions(x, out):
    for m in tw.parallel(x.shape[0], 1000):
        for i, name in enumerate(tuple(FUNCTIONS)):
            out[i, m] = getattr(tw, name)(x[m])


@pytest.mark.parametrize("family", FAMILIES)
def test_functions_are_accurate_over_their_whole_range(target_for, family):
    generator = np.random.default_rng(0)
    edges = [
        0.0,
        -0.0,
        1,
        math.inf,
        -math.inf,
        math.nan,
        88.72,
        88.73,
        127.99,
        128,
        -103.9,
        -149,
        -150,
        1e-45,
    ]
    anything = generator.integers(1 << 32, size=30000, dtype=np.uint32).view(np.float32)
    ordinary = [generator.uniform(-size, size, 20000).astype(np.float32) for size in (2, 5, 160)]
    x = np.concatenate([np.float32(edges), anything, *ordinary])
    out = np.full((len(FUNCTIONS), len(x)), 777, np.float32)
    functions.on(target_for(family))(x, out)
    for (name, allowed), got in zip(FUNCTIONS.items(), out, strict=True):
        with np.errstate(all="ignore"):
            exact = (np.vectorize(math.erf) if name == "erf" else getattr(np, name))(x.astype(np.float64))
            rounded = exact.astype(np.float32)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(got[~finite], rounded[~finite], name)
        assert (np.abs(got[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))).max() <= allowed, (
            name
        )
        assert (np.signbit(got) == np.signbit(rounded))[finite].all(), name


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("family", ["avx512", "avx2"])
def test_softmax_is_vectorised(target_for, family, dtype):
    x, tool = np.zeros((2, 4096), dtype), cpu.find_compiler()
    source = softmax.compile(x, x.copy(), target=target_for(family)).source
    command = [*tool.command, *tool.flags, *cpu.instruction_set(family).flags, "-S", "-xc", "-", "-o", "-"]
    assembly = subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
    assert set(re.findall(r"\bv(?:fmadd\d+|mul)([ps])s\b", assembly)) == {"p"}


@pytest.mark.parametrize("width", [256, 1000, 4096])
def test_rows_long_enough_to_be_prefetched(width):
    x = np.random.default_rng(0).standard_normal((19, width + 3)).astype(np.float32)[::-1, 3:]
    out = np.full(x.shape, np.nan, np.float32)
    assert "prefetch" in softmax.compile(x, out, target="cpu").source
    softmax(x, out)
    weights = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(out, weights / weights.sum(1, keepdims=True), rtol=2e-6)


@tw.jit
def convert(x, narrowed, narrow, widened):
    for m in tw.parallel(x.shape[0], 1000):
        narrowed[m] = x[m]
    for m in tw.parallel(narrow.shape[0], 1000):
        widened[m] = narrow[m]


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_every_narrow_float_and_every_tie_between_two_converts_exactly(name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    narrow = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    with np.errstate(all="ignore"):
        wide = narrow.astype(np.float32)
        ties = np.concatenate([wide[:-1] + (wide[1:] - wide[:-1]) / 2, np.float32([65520, 1e30, -np.inf])])
        x = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        top = float(ml_dtypes.finfo(dtype).max) if dtype.itemsize == 1 else np.inf
        expected = np.clip(x, -top, top).astype(dtype)
        narrowed, widened = np.ones(len(x), dtype), np.ones_like(wide)
        convert.on("cpu")(x, narrowed, narrow, widened)
        for got, wanted in [(widened, wide), (narrowed.astype(np.float32), expected.astype(np.float32))]:
            np.testing.assert_array_equal(got, wanted)
            assert (np.signbit(got) == np.signbit(wanted))[~np.isnan(wanted)].all()
