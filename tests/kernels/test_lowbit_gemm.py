"""The low-bit products with many rows against float64, at ragged sizes."""

import pytest
import torch

from lowbit_data import fused, random_blocks
from tilewright.kernels.lowbit.layout import FORMATS
from tilewright.kernels.lowbit.mma import mma_product
from tilewright.kernels.lowbit.portable import unpacking_product
from tilewright.kernels.lowbit.rows import narrow_rows
from tilewright.ops import LowBit


def normal(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def matrix(rows, columns, format, seed):
    blocks, weights = random_blocks(rows, columns, format, seed)
    return LowBit.from_blocks(blocks, (rows, columns), format), weights


@pytest.mark.parametrize(
    ("format", "shape", "dtype", "is_fused", "constants"),
    [
        ("q1_0", (37, 150, 384), torch.float16, False, {"tile": (32, 128, 256), "stages": 2, "width": 64}),
        ("q1_0", (20, 150, 384), torch.bfloat16, False, {"tile": (16, 64, 128), "groups": 1, "cluster": 2}),
        ("q2_0", (19, 68, 320), torch.float16, True, {"tile": (16, 64, 128), "groups": 1}),
        ("pq2_0", (9, 70, 384), torch.bfloat16, True, {"tile": (16, 64, 128), "groups": 1, "parts": 4}),
    ],
)
def test_mma_product(target, format, shape, dtype, is_fused, constants):
    M, N, K = shape
    (weight, weights), (gate, gates) = (matrix(N, K, format, seed) for seed in (0, 1))
    h, out = normal(1 + is_fused, M, K).to(dtype), torch.full((M, N), torch.nan)
    factors, residual = normal(M, seed=2), normal(M, N, seed=3)
    packed = [x for w in (weight, gate) for x in (w.codes.flatten(2), w.scales.flatten(1))]
    extras = (*packed[2:], factors, residual) if is_fused else [None] * 4
    target.run(mma_product, h, *packed[:2], *extras, out, form=FORMATS[format], **constants)
    x, weights, gates = h.double().sum(0), weights.to(dtype).double(), gates.to(dtype).double()
    expected = (
        fused(x * factors[:, None], weights, gate=gates, residual=residual) if is_fused else x @ weights.T
    )
    torch.testing.assert_close(out.double(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("format", "columns", "is_fused"), [("q1_0", 256, False), ("q2_0", 192, True)])
def test_unpacking_product(target, format, columns, is_fused):
    (weight, weights), (gate, gates) = (matrix(41, columns, format, seed) for seed in (0, 1))
    x, norm, residual = normal(19, columns), normal(columns, seed=2), normal(19, 41, seed=3)
    extras = (gate.codes, gate.scales, norm, residual) if is_fused else [None] * 4
    out = torch.full((19, 41), torch.nan)
    target.run(unpacking_product, x, weight.codes, weight.scales, *extras, out, 1e-3, form=FORMATS[format])
    expected = fused(x, weights, *((norm, 1e-3, gates, residual) if is_fused else ()))
    torch.testing.assert_close(out.double(), expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(("terms", "has_norm", "held"), [(1, False, True), (2, True, False)])
def test_narrow_rows_of_any_size_keep_11_bits_a_term(target, terms, has_norm, held):
    sizes = [0, 1e-10, 1, 1e15, 1] if has_norm else [0, 1e-30, 1, 1e37, 1]
    x, norm = normal(5, 200) * torch.tensor(sizes)[:, None], normal(200, seed=2) if has_norm else None
    x[4, 150] = torch.nan
    h, factors = torch.full((terms, 5, 200), torch.nan).half(), torch.full((5,), torch.nan)
    target.run(narrow_rows, x, norm, h, factors, 1e-3, rows=2, width=256 if held else 128, held=held)
    got, expected = h.double().sum(0) * factors[:, None], fused(x[:4], torch.eye(200).double(), norm, 1e-3)
    bound = expected.abs() * (2.0**-11 if terms == 1 else 2.0**-20) + expected.abs().amax(1, True) * 2.0**-38
    assert ((got[:4] - expected).abs() <= bound).all() and got[4, 150].isnan()
