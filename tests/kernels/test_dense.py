"""The kernels behind the dense operators, on each target."""

import pytest
import torch
import torch.nn.functional as F

from data import Output, laid_out, random
from targets import Target
from tilewright.kernels.gemm.batch_reduce import summed_matmul
from tilewright.kernels.gemm.fp8_sm90 import halved_matmul
from tilewright.kernels.gemm.gemv import gemv, gemv_down_columns
from tilewright.kernels.gemm.gemv_tma import streamed_gemv
from tilewright.kernels.gemm.pingpong import pingpong_matmul
from tilewright.kernels.gemm.tiled import tiled_matmul


@pytest.mark.parametrize(
    ("kernel", "shape", "layout", "constants"),
    [
        (tiled_matmul, (150, 200, 136), "padded", {"tile": (128, 64, 64)}),
        (tiled_matmul, (19, 200, 264), "columns", {}),
        (tiled_matmul, (70, 75, 8200), "padded", {}),
        (gemv, (2, 27, 600), "columns", {"tile": (4, 256)}),
        (gemv_down_columns, (2, 75, 150), "padded", {"tile": (32, 64)}),
    ],
    ids=lambda x: getattr(x, "__name__", None),
)
def test_ragged_sizes_with_the_whole_epilogue(target, kernel, shape, layout, constants):
    m, n, k = shape
    a, b = laid_out(random(m, k), "padded"), laid_out(random(k, n, seed=1), layout)
    bias, residual, out = random(n), random(m, n, seed=2), Output(m, n)
    rows, columns = random(m, dtype=torch.float32), random(n, dtype=torch.float32, seed=3)
    target.run(kernel, a, b, out.tensor, bias, residual, rows, columns, activation="silu", **constants)
    sums = a.double() @ b.double() * rows.double()[:, None] * columns.double()
    out.check(F.silu(sums + bias.double()) + residual.double(), sums=k)


def test_a_sum_over_two_axes_beside_a_batch(target):
    a, b = random(3, 2, 2, 72, 40).transpose(0, 1), random(2, 3, 1, 40, 24).expand(-1, -1, 2, -1, -1)
    out = torch.full((2, 72, 24), float("nan"))
    target.run(summed_matmul, a, b, out, tile=(64, 32, 32))
    torch.testing.assert_close(out.double(), (a.double() @ b.double()).sum((0, 1)), rtol=0, atol=1e-4)


on_hopper = pytest.mark.parametrize(
    "target", ["sim", "shim", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@on_hopper
def test_two_warpgroups_take_turns(target):
    # Enough tiles for each block to take several, and for the blocks to take unequally many.
    batch = 101 if target.device == "cuda" else 5
    a, b, bias = random(batch, 136, 200), random(200, 136, seed=1).expand(batch, -1, -1), random(136)
    residual = random(batch, 136, 136, seed=2)
    whole = Output(batch * 136, 136)
    out = whole.tensor.unflatten(0, (batch, 136))
    constants = {"tile": (128, 128, 64), "stages": 3, "activation": "gelu"}
    target.run(pingpong_matmul, a, b, out, bias, residual, **constants)
    expected = F.gelu(a.double() @ b.double() + bias.double()) + residual.double()
    whole.check(expected.flatten(0, 1), sums=200)


@on_hopper
def test_the_halves_of_an_8_bit_tile_are_scaled_and_stored(target):
    batch = 101 if target.device == "cuda" else 2
    # Small integers add up exactly in the tensor cores.
    a = (2 * random(batch, 136, 144)).round().to(torch.float8_e4m3fn)
    b = (2 * random(392, 144, seed=1)).round().to(torch.float8_e5m2).T.expand(batch, -1, -1)
    rows, columns = random(136, dtype=torch.float32), random(392, dtype=torch.float32, seed=2)
    bias, whole = random(392, seed=3), Output(batch * 136, 392)
    target.run(halved_matmul, a, b, whole.tensor.unflatten(0, (batch, 136)), bias, None, rows, columns)
    expected = a.double() @ b.double() * rows.double()[:, None] * columns.double() + bias.double()
    whole.check(expected.flatten(0, 1), sums=144)


@on_hopper
def test_the_streamed_vector_product(target):
    a, b, bias, residual = (random(*s, dtype=torch.float32) for s in ((2, 700), (700, 172), (172,), (2, 172)))
    out = Output(2, 172, torch.float32)
    target.run(streamed_gemv, a, b, out.tensor, bias, residual, activation="relu")
    out.check((a.double() @ b.double() + bias.double()).relu() + residual.double(), sums=50)


def test_a_fused_gelu_is_as_exact_as_bfloat16_from_tail_to_tail():
    x = torch.cat(
        [torch.linspace(-12, 12, 1000), torch.tensor([-3e38, -1e9, 1e9, 3e38, torch.inf, torch.nan])]
    )
    out, zeros = torch.full((1, len(x)), 7.0).bfloat16(), torch.zeros(1, len(x)).bfloat16()
    Target("sim").run(tiled_matmul, zeros[:, :1], zeros, out, x, activation="gelu")
    expected = x.double() * torch.special.ndtr(x.double())
    torch.testing.assert_close(out[0].double(), expected, rtol=2**-8 + 2e-4, atol=1e-8, equal_nan=True)
