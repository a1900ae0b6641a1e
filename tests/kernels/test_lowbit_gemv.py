"""The low-bit GEMVs against float64, at ragged sizes."""

import pytest
import torch

import tilewright as tw
from lowbit_data import fused, random_blocks, with_outliers
from targets import Target
from tilewright.kernels.lowbit.binary import MAX_LEVEL
from tilewright.kernels.lowbit.exact import exact_gemv
from tilewright.kernels.lowbit.gemv import gemv
from tilewright.kernels.lowbit.layout import FORMATS
from tilewright.kernels.lowbit.staged import staged_gemv
from tilewright.ops import LowBit

# Format, N, K, whether all is fused, and the strips and chunks of a block of two warps.
CASES = [("q1_0", 64, 512, False, (2, 4)), ("q2_0", 70, 384, True, (2, 4))]
KERNELS = {
    "registers": lambda chunks, tile: (tw.jit(warps=2)(gemv), {"chunks": chunks, "tile": tile, "warps": 2}),
    "staged": lambda chunks, tile: (staged_gemv, {"chunks": chunks, "tile": tile, "warps": 2}),
    "paced": lambda chunks, tile: (
        staged_gemv,
        {"chunks": chunks, "tile": tile, "warps": 2, "window": 1, "is_held": True, "is_norm_settled": True},
    ),
    "exact": lambda chunks, tile: (exact_gemv, {"words": 8}),
}


def run(target, name, format, rows, is_fused, tile, x):
    torch.manual_seed(0)
    columns = x.shape[1]
    (blocks, weights), (gate_blocks, gates) = (random_blocks(rows, columns, format, seed) for seed in (0, 1))
    weight, gate = (LowBit.from_blocks(data, (rows, columns), format) for data in (blocks, gate_blocks))
    norm, residual, out = (
        torch.randn(columns),
        torch.randn(len(x), rows),
        torch.full((len(x), rows), torch.nan),
    )
    extras = (gate.codes, gate.scales, norm, residual) if is_fused else [None] * 4
    kernel, constants = KERNELS[name](columns // 128, tile)
    target.run(kernel, x, weight.codes, weight.scales, *extras, out, 1e-3, form=FORMATS[format], **constants)
    parts = (norm, 1e-3, gates, residual) if is_fused else ()
    return out.double(), fused(x, weights, *parts, levels=None if name == "exact" else MAX_LEVEL, warps=2)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(("format", "rows", "columns", "is_fused", "tile"), CASES)
def test_gemv(target, name, format, rows, columns, is_fused, tile):
    if target.name.endswith("sm_80") and not is_fused:
        pytest.skip("the fused case covers it")
    if name == "paced" and (not is_fused or target.name not in ("sim:sm_90a", "shim", "cuda")):
        pytest.skip("only Hopper's chains take it")
    if target.name == "cpu" and is_fused:
        pytest.skip("slow to compile, and the CPU has a GEMV of its own")
    got, expected = run(target, name, format, rows, is_fused, tile, normal(2, columns))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", ["registers", "paced"])
def test_large_activations_do_not_erase_their_neighbours(target, name):
    if target.name == "cpu" or (name == "paced" and target.name not in ("sim:sm_90a", "shim", "cuda")):
        pytest.skip("the CPU has a GEMV of its own, and only Hopper stages the weights")
    (x, weights), out = with_outliers(2, 40, 384), torch.full((2, 40), torch.nan)
    x[1, :128], x[1, 256:] = normal(128), normal(128)  # only one warp has any
    weight, gate = (LowBit.quantize(each.float(), "pq2_0") for each in (weights, weights.flip(0)))
    norm, residual, (kernel, constants) = normal(384), normal(2, 40) / 1e6, KERNELS[name](3, (2, 4))
    tensors = x, weight.codes, weight.scales, gate.codes, gate.scales, norm, residual, out
    target.run(kernel, *tensors, 0, form=FORMATS["pq2_0"], **constants)
    expected = fused(x, weights, norm, 0, weights.flip(0), residual)
    assert ((out - expected).norm(dim=1) < 1e-3 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("target", [Target("sim"), pytest.param(Target("cuda"), marks=pytest.mark.gpu)])
class TestEdges:
    def test_a_row_may_end_in_half_a_chunk(self, target):
        torch.testing.assert_close(
            *run(target, "exact", "q2_0", 5, True, None, normal(1, 192)), rtol=1e-4, atol=2e-5
        )

    def test_scales_of_any_size_and_values_that_are_not_finite(self, target):
        x = normal(5, 256) * torch.tensor([0, 1e-25, 1e25, 1, 1])[:, None]
        x[3, 7], x[4, 200] = torch.nan, -torch.inf
        got, expected = run(target, "registers", "pq2_0", 20, False, (1, 2), x)
        assert got[0].abs().max() == 0 and not got[3:].isfinite().any()
        assert ((got - expected)[1:3].norm(dim=1) < 1e-5 * expected[1:3].norm(dim=1)).all()
