"""`tilewright bench rows`: softmax and the norms, beside torch and an elementwise pass."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright import harness, ops
from tilewright.bench.comparison import DTYPES, METHOD, random_tensors, time_verified
from tilewright.harness import machine
from tilewright.harness.report import Report, Result

GPU_WIDTHS = (256, 1024, 4096, 5000, 8192, 16384, 20000, 28000, 32768, 131072)
CPU_SHAPES = [(4096, 4096)]
NOISE = 1e-5
EPS = 1e-5
_GPU_BYTES = 128 * tw.MB

# Each takes `tilewright.ops` or `torch.nn.functional`, an input, a weight and a bias.
KERNELS: dict[str, Callable[[Any, Tensor, Tensor, Tensor], Tensor]] = {
    "softmax": lambda f, x, weight, bias: f.softmax(x, -1),
    "rms_norm": lambda f, x, weight, bias: f.rms_norm(x, weight.shape, weight, EPS),
    "layer_norm": lambda f, x, weight, bias: f.layer_norm(x, weight.shape, weight, bias, EPS),
}


def gpu_shapes(dtype: str) -> list[tuple[int, int]]:
    return [(-(-_GPU_BYTES // (DTYPES[dtype].itemsize * width)), width) for width in GPU_WIDTHS]


def race(
    name: str, shape: Sequence[int], dtype: str, *, rounds: int | None = None, device: str | None = None
) -> Result:
    (m, n), device = shape, device or machine.best_device()
    case, random = {"shape": f"{m}x{n}", "dtype": dtype}, random_tensors(dtype, device)
    input_sets = harness.rotating(lambda: [random(m, n), random(n), random(n)])
    ours, work = {name: functools.partial(KERNELS[name], ops)}, 2e-9 * input_sets[0][0].nbytes
    with ops.strict():
        verdicts = {name: verify(name, *input_sets[0])}
        return time_verified(case, ours, verdicts, baselines(name, device), input_sets, work, rounds)[0]


def baselines(name: str, device: str) -> dict[str, Callable[..., Tensor]]:
    """They allocate their results, as the operator does."""
    call = KERNELS[name]
    found: dict[str, Callable[..., Tensor]] = {"elementwise": lambda x, weight, bias: -x}
    found["eager"] = lambda x, weight, bias: call(F, x, weight, bias)
    if device == "cuda":
        # After a few shapes torch.compile would give up on the function, and run it eagerly.
        torch.compiler.reset()
        found["compiled"] = torch.compile(found["eager"], dynamic=False, fullgraph=True)
    return found


def verify(name: str, *inputs: Tensor) -> harness.Comparison:
    expected = KERNELS[name](F, *(x.double() for x in inputs))
    harness.poison(torch.empty_like(inputs[0]))  # the allocator hands this memory out next
    try:
        return harness.compare(KERNELS[name](ops, *inputs), expected, noise=NOISE)
    except tw.Error as error:
        return harness.Comparison(tw.nan, str(error))


def run(
    shapes: Sequence[Sequence[int]] = (),
    dtypes: Sequence[str] = (),
    names: Sequence[str] = (),
    rounds: int | None = None,
    device: str | None = None,
) -> Report:
    on_gpu = (device or machine.best_device()) == "cuda"
    results = [
        race(name, shape, dtype, rounds=rounds, device=device)
        for name, dtype in itertools.product(names or KERNELS, dtypes or ["bf16", "f32"])
        for shape in shapes or (gpu_shapes(dtype) if on_gpu else CPU_SHAPES)
    ]
    notes = [
        machine.summary(device),
        METHOD,
        "GB/s counts one read and one write of the matrix. 'elementwise' is torch's negation of it.",
    ]
    return Report("rows", results, "GB/s", notes, device=device)
