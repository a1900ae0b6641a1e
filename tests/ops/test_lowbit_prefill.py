"""`lowbit_linear` with many rows: what it chooses on CUDA, and how far it errs."""

import random

import pytest
import torch

from lowbit_data import BLOCKS, fused, random_blocks
from tilewright import ops, passes
from tilewright.kernels.lowbit.layout import FORMATS
from tilewright.ops import LowBit
from tilewright.ops.lowbit import cpu, prefill
from tilewright.runtime import hooks, targets

H100, A100 = passes.architecture("sm_90a"), passes.architecture("sm_80")
FLOATS = torch.float32, torch.bfloat16, torch.float16


def launches(monkeypatch, chip, call):
    monkeypatch.setattr(targets, "chip_of", lambda device: chip)
    monkeypatch.setattr(cpu, "multiply", prefill.multiply)
    found = []
    with hooks.intercept(lambda *launch: found.append(launch)):
        return call(), found


def check_a_random_product(seed, largest, multiply, device="cpu"):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    format, dtype, exact = list(BLOCKS)[seed % 4], FLOATS[seed % 3], seed % 2 == seed // 4 % 2
    M, N, K = (
        rng.randint(5, largest),
        rng.randint(1, 2 * largest),
        BLOCKS[format][1] * rng.randint(1, largest // 8),
    )
    (weight, weights), (gate, gates) = (random_blocks(N, K, format, seed + i) for i in (0, 1))
    weight, gate = (LowBit.from_blocks(data.to(device), (N, K), format) for data in (weight, gate))
    x = torch.randn(M, K + rng.choice([0, 0, 1])).to(dtype).to(device)[:, -K:]
    parts = {"norm": torch.randn(K), "residual": torch.randn(N, M).to(dtype).T, "gate": gates}
    parts = {name: value for name, value in parts.items() if rng.random() < 0.5}
    given = {name: gate if name == "gate" else value.to(device) for name, value in parts.items()}
    got = multiply(lambda: ops.lowbit_linear(x, weight, **given, out_dtype=torch.float32, exact=exact))
    expected = fused(x.cpu(), weights, **parts)
    rounding = 1e-5 if exact else 2.0**-8 if dtype == torch.bfloat16 and "norm" not in parts else 2.0**-11
    assert (got.cpu() - expected).abs().max() <= 2 * rounding * expected.abs().max()


def any_tiling(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(prefill, "tiling", lambda p: rng.choice(list(prefill.candidates(p))))


@pytest.mark.parametrize("seed", range(6))
def test_any_choice_is_right_in_the_simulator(monkeypatch, seed):
    chip, target = (A100, "sim:sm_80") if seed % 3 == 2 else (H100, "sim:sm_90a")

    def simulated(call):
        out, found = launches(monkeypatch, chip, call)
        out.fill_(torch.nan)
        for kernel, args, constants in found:
            kernel.on(target)(*args, **constants)
        return out

    any_tiling(monkeypatch, seed)
    check_a_random_product(seed, 40, simulated)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16))
def test_any_choice_is_right_on_the_gpu(monkeypatch, seed):
    any_tiling(monkeypatch, seed)
    check_a_random_product(seed, 600, lambda call: [call() for _ in range(4)][-1], "cuda")


@pytest.mark.parametrize(
    ("chip", "rows", "format", "is_fused"),
    [
        (H100, 512, "q1_0", False),
        (H100, 512, "q2_0", True),
        (H100, 16, "pq2_0", True),
        (A100, 512, "q2_0", True),
    ],
)
def test_the_usual_choices_do_not_spill(monkeypatch, chip, rows, format, is_fused):
    form, x = FORMATS[format], torch.empty(rows, 4096, dtype=torch.bfloat16)
    codes = torch.empty(form.bits, 768, 128, 16, dtype=torch.int32)
    weight = LowBit(codes, torch.empty(768, 4096 // form.group, 16).half(), (12288, 4096), format)
    gate = LowBit(weight.codes.clone(), weight.scales.clone(), weight.shape, format)
    parts = {"gate": gate, "norm": x[0], "out_dtype": torch.float32} if is_fused else {}
    _, found = launches(monkeypatch, chip, lambda: ops.lowbit_linear(x, weight, **parts))
    kernel, args, constants = found[-1]
    built = kernel.compile(*args, **constants, target="sm_90a" if chip == H100 else "sm_80")
    assert (len(found), built.spills, built.warnings) == (1 + is_fused, 0, ())
    assert "transfer" not in built.scheduled_ir and built.shared_bytes <= (227 if chip == H100 else 99) * 1024
    by_tma = {name for r in built.remarks if r.how == "tma" for name in r.tensors}
    assert chip != H100 or by_tma >= {"h", "codes", "scales"}


@pytest.mark.parametrize("chip", [H100, A100])
def test_a_long_exact_product_is_summed_in_parts(monkeypatch, chip):
    blocks, weights = random_blocks(8, 8320, "q1_0")
    weight, x = LowBit.from_blocks(blocks, (8, 8320), "q1_0"), torch.randn(5, 8320)
    offered = []
    monkeypatch.setattr(prefill, "tiling", lambda p: offered.extend(prefill.candidates(p)) or offered[0])
    out, found = launches(monkeypatch, chip, lambda: ops.lowbit_linear(x, weight, exact=True))
    assert min(t.parts for t in offered) == 3
    out.fill_(torch.nan)
    for kernel, args, constants in found:
        kernel.on("sim")(*args, **constants)
    torch.testing.assert_close(out.double(), fused(x, weights), rtol=1e-5, atol=1e-5)
