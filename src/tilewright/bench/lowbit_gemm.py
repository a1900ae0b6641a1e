"""`tilewright bench lowbit --prefill`: many rows times low-bit weights, beside torch on bfloat16 weights."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright import harness, ops
from tilewright.bench.comparison import METHOD, random_tensors, time_verified
from tilewright.bench.lowbit import random_matrix
from tilewright.harness import machine
from tilewright.harness.report import Report, Result
from tilewright.kernels.lowbit.layout import FORMATS

SHAPES = [(rows, 12288, 4096) for rows in (8, 32, 128, 512, 2048)] + [(128, 4096, 12288), (512, 4096, 12288)]
# Rounding each scale to bfloat16 errs by up to 2**-8, and the worst of many sums by several times that.
NOISES = {"plain": 0.02, "residual": 0.02, "swiglu": 0.02, "exact": 1e-4}
_MAX_SETS = 32


class Inputs(NamedTuple):
    x: Tensor
    norm: Tensor
    residual: Tensor
    weight: ops.LowBit
    gate: ops.LowBit
    dense: Tensor
    dense_gate: Tensor


def _ours(name: str, given: Inputs) -> Tensor:
    if name == "swiglu":
        return ops.lowbit_linear(given.x, given.weight, norm=given.norm, gate=given.gate)
    residual = given.residual if name == "residual" else None
    return ops.lowbit_linear(given.x, given.weight, residual=residual, exact=name == "exact")


def _torch(name: str, x: Tensor, norm: Tensor, residual: Tensor, weight: Tensor, gate: Tensor) -> Tensor:
    if name == "swiglu":
        h = F.rms_norm(x, norm.shape, norm, 1e-6)
        return F.silu(F.linear(h, gate)) * F.linear(h, weight)
    return torch.addmm(residual, x, weight.T) if name == "residual" else F.linear(x, weight)


def make_inputs(shape: Sequence[int], format: str, device: str) -> list[Inputs]:
    """On a GPU, enough sets that even the packed weights have left the L2 cache before their next use."""
    (M, N, K), random = shape, random_tensors("bf16", device)
    generator = torch.Generator(device).manual_seed(0)
    matrices = [random_matrix(N, K, format, generator) for _ in range(2)]
    if device == "cuda":
        cache = torch.cuda.get_device_properties(device).L2_cache_size
        count = min(2 * cache // (matrices[0].nbytes + 2 * M * (N + K)), _MAX_SETS)
        matrices += [random_matrix(N, K, format, generator) for _ in range(count)]
    dense = [matrix.dequantize(torch.bfloat16) for matrix in matrices]
    return [
        Inputs(random(M, K), random(K), random(M, N), matrix, matrices[i - 1], dense[i], dense[i - 1])
        for i, matrix in enumerate(matrices)
    ]


def race(shape: Sequence[int], format: str, name: str, sets: list[Inputs], rounds: int | None) -> Result:
    case, first = {"shape": "x".join(map(str, shape)), "format": format}, sets[0]
    operands = *first[:3], first.weight.dequantize(), first.gate.dequantize()
    expected = _torch(name, *(x.double() for x in operands))
    verdict = harness.compare(_ours(name, first), expected, noise=NOISES[name])
    ours = {name: lambda *given: _ours(name, Inputs(*given))}
    peers = {"torch": lambda *given: _torch(name, *given[:3], *given[5:])}
    work = 2e-12 * shape[0] * shape[1] * shape[2] * (2 if name == "swiglu" else 1)
    return time_verified(case, ours, {name: verdict}, peers, sets, work, rounds)[0]


def run(
    shapes: Sequence[Sequence[int]] = (),
    formats: Sequence[str] = (),
    names: Sequence[str] = (),
    rounds: int | None = None,
    device: str | None = None,
) -> Report:
    place, results = device or machine.best_device(), list[Result]()
    usual = SHAPES if place == "cuda" else SHAPES[:2]
    with ops.strict():
        for format, shape in itertools.product(formats or FORMATS, shapes or usual):
            sets = make_inputs(shape, format, place)
            results += [race(shape, format, name, sets, rounds) for name in names or NOISES]
    notes = [
        machine.summary(device),
        METHOD,
        "Rows, results and torch's weights are bfloat16. swiglu has a norm.",
    ]
    return Report("lowbit-prefill", results, "TFLOP/s", notes, device=device)
