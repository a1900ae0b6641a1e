"""Packed products, float16 widening and the low-bit kernel that uses both, on every instruction set."""

import shutil

import numpy as np
import pytest
import torch

import tilewright as tw
from lowbit_data import fused, random_blocks
from packed_data import packed_case, packed_product
from tilewright import ops
from tilewright.backends import cpu
from tilewright.kernels.lowbit.bytewise import bytewise_product
from tilewright.kernels.lowbit.layout import FORMATS
from tilewright.runtime.jit import specialise

INSTRUCTIONS = {
    "avx512+vnni": "vpdpbusd", "avx512": "vpmaddubsw", "avx2+vnni": "vpdpbusd", "avx2": "vpmaddubsw",
    "neon+dotprod": "sdot", "neon": "(shorts)a >> 8", "portable": "(shorts)a >> 8",
}  # fmt: skip


@tw.jit
def products(a1, b1, a2, b2, a4, b4, out):
    for _ in tw.parallel(1, 1):
        out[0, :1] = tw.packed_matmul(a1[:1], b1[:, :], 1)
        out[1, :2] = tw.packed_matmul(a2[:2], b2[:, :], 2)
        out[2] = tw.packed_matmul(a4[:, :], b4[:, :], 4)


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_packed_products(target_for, name):
    cases = [packed_case(17, 19, words, bits) for words, bits in [(4, 1), (3, 2), (9, 4)]]
    out = torch.full((3, 17, 19), -1, dtype=torch.int32)
    arguments = [*(x for case in cases for x in case[:2]), out]
    products.on(target_for(name))(*arguments)
    for got, (*_, expected), rows in zip(out, cases, (1, 2, 17), strict=True):
        assert torch.equal(got[:rows], expected[:rows])
    assert (
        INSTRUCTIONS[name] in cpu.emit(specialise(products, arguments, {}), cpu.instruction_set(name)).source
    )


def test_operands_of_any_strides():
    a, b, expected = packed_case(5, 20, 6, 2)
    out = torch.full_like(expected, -1)
    packed_product.on("cpu")(a.T.contiguous().T, b.T.contiguous().T, out, bits=2, tile=(4, 16, 4))
    assert torch.equal(out, expected)


@tw.jit
def widen(x, out):
    for m, n in tw.parallel(x.shape, (3, 32)):
        out[m, n] = x[m, n].astype(tw.float32)


@pytest.mark.parametrize("family", ["avx512", "avx2", "neon"])
def test_every_float16_is_widened_by_the_processor(target_for, family):
    x = np.resize(np.arange(1 << 16).astype(np.uint16), (256, 260)).view(np.float16)
    out = np.full(x.shape, 777, np.float32)
    widen.on(target_for(family))(x, out)
    np.testing.assert_array_equal(out, x.astype(np.float32))
    assert "widen_vector" in cpu.emit(specialise(widen, [x, out], {}), cpu.instruction_set(family)).source


def check_product(target, format, x, is_fused, rows, exact, outputs=37):
    torch.manual_seed(0)
    shape = outputs, x.shape[1]
    (blocks, weights), (gate_blocks, gates) = (random_blocks(*shape, format, seed) for seed in (0, 1))
    weight, gate = (ops.LowBit.from_blocks(data, shape, format) for data in (blocks, gate_blocks))
    norm, residual = torch.randn(shape[1]), torch.randn(len(x), outputs)
    out = torch.full_like(residual, torch.nan)
    extras = (gate.codes, gate.scales, norm, residual) if is_fused else [None] * 4
    constants = {"form": FORMATS[format], "rows": rows, "exact": exact}
    bytewise_product.on(target)(x, weight.codes, weight.scales, *extras, out, 1e-3, **constants)
    parts = (norm, 1e-3, gates, residual) if is_fused else ()
    expected = fused(x, weights, *parts)
    if exact:
        torch.testing.assert_close(out.double(), expected, rtol=1e-5, atol=5e-6)
    assert (out - expected).norm() < 2.0**-14 * expected.norm()  # two digits have 16 bits


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize(
    ("name", "format", "shape", "is_fused", "rows", "exact"),
    [
        ("", "q1_0", (2, 1152), True, 1, False),
        ("", "tq2_0_g128", (19, 256), False, 4, False),
        ("", "q2_0", (5, 192), True, 2, True),
        ("avx2", "q2_0", (1, 320), False, 1, True),
        ("neon+dotprod", "pq2_0", (3, 256), True, 1, True),
        ("sim", "q2_0", (3, 192), True, 2, False),
    ],
)
def test_the_low_bit_product(target_for, name, format, shape, is_fused, rows, exact):
    target = "cpu" if not name else name if name == "sim" else target_for(name)
    check_product(target, format, normal(shape[0], 2 * shape[1])[:, ::2], is_fused, rows, exact)


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
@pytest.mark.parametrize("name", ["avx512+vnni", "avx2"])
def test_clang(target_for, monkeypatch, name):
    monkeypatch.setenv("CC", "clang")
    check_product(target_for(name), "pq2_0", normal(3, 384), False, 1, True)


@pytest.mark.parametrize("exact", [False, True])
def test_values_of_any_size_and_those_that_are_not_finite(exact):
    x = normal(5, 256) * torch.tensor([0, 1e-25, 1e25, 1, 1])[:, None]
    x[3, 7], x[4, 200] = torch.nan, -torch.inf
    blocks, weights = random_blocks(20, 256, "pq2_0")
    got = ops.lowbit_linear(x, ops.LowBit.from_blocks(blocks, (20, 256), "pq2_0"), exact=exact).double()
    expected = fused(x, weights)
    assert got[0].abs().max() == 0 and not got[3:].isfinite().any()
    bound = 1e-6 if exact else 2.0**-14  # two digits have 16 bits
    assert ((got - expected)[1:3].norm(dim=1) < bound * expected[1:3].norm(dim=1)).all()
