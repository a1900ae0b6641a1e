import pytest
import torch

import tilewright as tw
from data import Output, laid_out, random
from tilewright.kernels.matmul import matmul, matmul_bias_relu_residual, matmul_explicit

both = pytest.mark.parametrize("kernel", [matmul, matmul_explicit], ids=["plain", "explicit"])


def multiply(
    target, kernel, m, n, k, dtype=torch.bfloat16, layouts=("padded", "padded"), out=None, **constants
):
    a, b = (
        laid_out(random(m, k, dtype=dtype), layouts[0]),
        laid_out(random(k, n, dtype=dtype, seed=1), layouts[1]),
    )
    out = out or Output(m, n, dtype)
    target.run(kernel, a, b, out.tensor, **constants)
    out.check(a.double() @ b.double(), sums=k)


@both
def test_sizes_that_fill_no_tile_pipeline_band_or_cluster(target, kernel):
    for m, n, k in [(1, 1, 1), (129, 257, 65), (384, 8, 16), (300, 520, 328), (2305, 24, 8), (7, 1300, 130)]:
        multiply(target, kernel, m, n, k)


@both
@pytest.mark.parametrize("shape", [(0, 8, 8), (8, 0, 8), (136, 8, 0)])
def test_empty_sizes(target, kernel, shape):
    multiply(target, kernel, *shape)


@both
@pytest.mark.parametrize("layouts", [("rows", "columns"), ("columns", "rows"), ("columns", "columns")])
def test_either_axis_of_an_operand_may_be_contiguous(target, kernel, layouts):
    multiply(target, kernel, 200, 264, 136, torch.float16, layouts)


@both
@pytest.mark.parametrize("layouts", [("shifted", "rows"), ("rows", "stepped"), ("stepped", "shifted")])
def test_strides_that_tma_cannot_take(target, kernel, layouts):
    multiply(target, kernel, 131, 264, 72, layouts=layouts)


@both
@pytest.mark.parametrize(("dtype", "transposed"), [(torch.float32, False), (torch.bfloat16, True)])
def test_other_outputs(target, kernel, dtype, transposed):
    multiply(target, kernel, 150, 270, 80, out=Output(150, 270, dtype, transposed))


@both
def test_an_output_that_tma_cannot_take(target, kernel):
    a, b, out = random(130, 64), random(64, 264, seed=1), laid_out(torch.zeros(130, 264), "shifted")
    target.run(kernel, a, b, out.fill_(torch.nan))
    torch.testing.assert_close(out.double(), a.double() @ b.double(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "tile",
    [(64, 64, 32), (64, 256, 64), (256, 128, 64), (192, 176, 48), (64, 512, 16), (100, 50, 24), (16, 8, 128)],
)
def test_other_tiles(target, tile):
    bm, bn, bk = tile
    multiply(target, matmul, 260, 530, 150, bm=bm, bn=bn, bk=bk)


@pytest.mark.parametrize("cluster", [2, 4])
def test_tile_counts_that_fill_no_cluster(target, cluster):
    kernel = tw.jit(cluster=cluster)(matmul)
    for m, n, k in [(8, 8, 8), (384, 264, 200), (2305, 24, 8)]:
        multiply(target, kernel, m, n, k)


def test_float32_is_exact(target):
    multiply(target, matmul, 130, 70, 100, torch.float32, bm=64, bn=64, bk=32)


def test_fused_epilogue(target):
    a, b, bias, residual = random(200, 136), random(136, 328, seed=1), random(328), random(200, 328, seed=2)
    out = Output(200, 328)
    target.run(matmul_bias_relu_residual, a, b, bias, residual, out.tensor)
    out.check((a.double() @ b.double() + bias.double()).relu() + residual.double(), sums=136)


def test_the_residual_may_be_the_output(target):
    a, b, bias, out = random(200, 72), random(72, 328, seed=1), random(328), Output(200, 328)
    expected = (a.double() @ b.double() + bias.double()).relu() + out.tensor.copy_(random(200, 328)).double()
    target.run(matmul_bias_relu_residual, a, b, bias, out.tensor, out.tensor)
    out.check(expected, sums=72)
