"""The choice of a low-bit GEMV, for chips that are not here."""

import random

import pytest
import torch

from lowbit_data import fused, random_blocks
from targets import Target
from tilewright.kernels.lowbit.binary import MAX_LEVEL
from tilewright.kernels.lowbit.layout import FORMATS
from tilewright.ops import LowBit
from tilewright.ops.gemm import heuristics as dense_model
from tilewright.ops.lowbit import decode as lowbit_decode
from tilewright.runtime import hooks


def chosen(monkeypatch, chip, format, operands, settled_norm=False):
    monkeypatch.setattr(dense_model, "chip_of", lambda device: dense_model.Chip(*chip))
    calls = []
    with hooks.intercept(lambda *call: calls.append(call)):
        lowbit_decode.multiply(operands, FORMATS[format], False, settled_norm)
    return calls[0]


def compiled(monkeypatch, format, rows, columns, parts, settled_norm=True):
    def meta(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta")

    def matrix():
        form, strips = FORMATS[format], -(-rows // 16)
        return meta(form.bits, strips, columns // 32, 16, dtype=torch.int32), meta(
            strips, columns // form.group, 16, dtype=torch.half
        )

    gate = matrix() if "gate" in parts else (None, None)
    norm, residual = (
        (meta(columns) if "norm" in parts else None),
        (meta(1, rows) if "residual" in parts else None),
    )
    operands = meta(1, columns), *matrix(), *gate, norm, residual, meta(1, rows), 1e-6
    kernel, args, constants = chosen(monkeypatch, ("hopper", 132), format, operands, settled_norm)
    return kernel.compile(*args, **constants, target="sm_90a")


def test_neighbours_in_a_layer_fit_together_and_twins_do_not(monkeypatch):
    up = compiled(monkeypatch, "q1_0", 12288, 4096, "norm gate")
    down = compiled(monkeypatch, "q1_0", 4096, 12288, "residual")
    assert up.spills == down.spills == 0 and "cp.async.bulk" in up.ptx
    assert 2 * up.shared_bytes > 227 * 1024 > up.shared_bytes + down.shared_bytes + 1024
    assert 2 * 256 * down.registers > 1 << 16 >= 256 * down.registers + 256 * (up.registers + 7 & -8)


@pytest.mark.parametrize("settled_norm", [False, True])
def test_only_settled_gains_are_read_before_the_wait(settled_norm, monkeypatch):
    body = compiled(monkeypatch, "q1_0", 256, 1024, "norm", settled_norm).source.split("__global__")[1]
    assert (body.index("= norm_ +") < body.index("wait_for_previous_kernel")) == settled_norm


@pytest.mark.parametrize("seed", range(6))
def test_any_size_gives_the_right_result(seed, monkeypatch):
    """A chip with two multiprocessors meets every kind of tiling at small sizes."""
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    format, rows, columns = rng.choice(list(FORMATS)), rng.choice([1, 50, 300]), 128 * rng.choice([1, 5, 19])
    (blocks, weights), x = random_blocks(rows, columns, format), torch.randn(1, columns)
    weight, out = LowBit.from_blocks(blocks, (rows, columns), format), torch.full((1, rows), torch.nan)
    norm, residual = [(torch.randn(columns), None), (None, torch.randn(1, rows)), (None, None)][seed % 3]
    operands = x, weight.codes, weight.scales, None, None, norm, residual, out, 1e-6
    kernel, args, constants = chosen(monkeypatch, ("hopper", 2), format, operands)
    Target("shim").run(kernel, *args, **constants)
    expected = fused(x, weights, norm, residual=residual, levels=MAX_LEVEL)
    torch.testing.assert_close(out.double(), expected, rtol=1e-4, atol=2e-5)
