import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from data import Output, laid_out, random
from tilewright.kernels.rowwise.norms import add_rms_norm, norm
from tilewright.kernels.rowwise.rope import rope
from tilewright.kernels.rowwise.softmax import online_softmax, softmax

cases = pytest.mark.parametrize(
    ("shape", "dtype", "layout", "rows", "width"),
    [
        ((37, 256), torch.bfloat16, "rows", 16, 256),
        ((5, 5000), torch.float32, "rows", 1, 5120),
        ((3, 5000), torch.float16, "rows", 1, 2048),
        ((70, 99), torch.float32, "shifted", 8, 128),
        ((33, 64), torch.bfloat16, "columns", 32, 32),
        ((9, 1), torch.float32, "rows", 4, 8),
    ],
)


@cases
def test_softmax(target, shape, dtype, layout, rows, width):
    x, out = laid_out(3 * random(*shape, dtype=dtype), layout), Output(*shape, dtype)
    target.run(softmax if shape[1] <= width else online_softmax, x, out.tensor, rows=rows, width=width)
    out.check(x.double().softmax(1), sums=0.02)


@cases
def test_rms_norm(target, shape, dtype, layout, rows, width):
    x, weight = laid_out(random(*shape, dtype=dtype), layout), random(shape[1], dtype=dtype)
    out, tile = Output(*shape, dtype), {"rows": rows, "width": width, "held": shape[1] <= width}
    target.run(norm, x, weight, None, out.tensor, 1e-3, centred=False, **tile)
    out.check(F.rms_norm(x.double(), shape[1:], weight.double(), 1e-3), sums=0)


@pytest.mark.parametrize(("rows", "width"), [(1, 1000), (1, 256), (4, 1000)])
def test_layer_norm_whatever_the_mean(target, rows, width):
    """Means on both sides of where a row is measured twice, a constant row, and squares that overflow."""
    means = torch.tensor([0, 2.5, -2.8, 30, 1e5, 1234.567, 1e18])[:, None]
    x = random(7, 1000, dtype=torch.float32) * torch.tensor([1, 1, 1, 1, 1, 0, 1e14])[:, None] + means
    out, tile = Output(7, 1000, torch.float32), {"rows": rows, "width": width, "held": width == 1000}
    target.run(tw.jit(cluster=2)(norm), x, None, None, out.tensor, 1e-5, centred=True, **tile)
    out.check(F.layer_norm(x.double(), (1000,)))


@pytest.mark.parametrize("width", [256, 1024])
def test_add_rms_norm(target, width):
    x, residual, out, total = random(5, 1000), random(5, 1000, seed=1), Output(5, 1000), Output(5, 1000)
    tile = {"rows": 2, "width": width, "held": width > 1000}
    target.run(add_rms_norm, x, residual, None, out.tensor, total.tensor, 1e-3, **tile)
    total.check(x.double() + residual.double(), sums=0)
    out.check(F.rms_norm((x + residual).double(), (1000,), eps=1e-3), sums=0)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope(target, interleaved):
    x, angles, out = random(21, 72), random(21, 32, dtype=torch.float32), Output(21, 72)
    target.run(rope, x, angles.cos(), angles.sin(), out.tensor, pairs=32, interleaved=interleaved)
    first, second = (slice(0, 64, 2), slice(1, 64, 2)) if interleaved else (slice(32), slice(32, 64))
    expected = x.double()
    turned = torch.complex(expected[:, first], expected[:, second]) * (1j * angles.double()).exp()
    expected[:, first], expected[:, second] = turned.real, turned.imag
    out.check(expected)
