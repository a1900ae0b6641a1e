"""`tilewright bench matmul`: the library's GEMMs beside cuBLAS, or on the CPU beside torch and NumPy."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from tilewright import harness
from tilewright.bench.comparison import METHOD, Timer, random_tensors, verify_and_time
from tilewright.harness import machine
from tilewright.harness.report import Report, Result
from tilewright.harness.timing import Implementations
from tilewright.kernels import matmul as kernels

GPU_SHAPES = [(4096, 4096, 4096), (8192, 8192, 8192), (4096, 14336, 4096), (4096, 4096, 14336)]
CPU_SHAPES = [(1024, 1024, 1024)]
DTYPES = ("bf16", "f16")
CPU_DTYPES = ("f32", "bf16")
LAYOUTS = ("kn", "nk")  # how B is stored
KERNELS: Implementations = {
    "auto": kernels.matmul_auto,
    "plain": kernels.matmul,
    "explicit": kernels.matmul_explicit,
}
AMPERE: Implementations = {"sm_80": kernels.matmul.on("cuda:sm_80")}  # without Hopper's features
AVX2: Implementations = {"avx2": kernels.matmul_auto.on("cpu:avx2")}  # without AVX-512
FUSED: Implementations = {"fused": kernels.matmul_bias_relu_residual}

# Tensor cores truncate as they accumulate in float32. This allows for that at K in the tens of thousands,
# and is still well under what one missing term, or accumulation in 16 bits, would cost.
NOISE = 3e-4
_FLOAT32_NOISE = 5e-5  # too little for TF32 to pass


def race(
    shape: Sequence[int],
    dtype: str = "bf16",
    layout: str = "kn",
    ours: Implementations = KERNELS,
    *,
    peers: Implementations | None = None,
    fused: bool = False,
    rounds: int | None = None,
    device: str | None = None,
    timer: Timer = harness.race,
) -> list[Result]:
    """Verifies each of `ours` at M, N, K = `shape`, and times it beside torch.mm and any more `peers`.

    They all take `(a, b, out)`, or with `fused`, `(a, b, bias, residual, out)`. Peers are not verified.
    """
    (m, n, k), device = shape, device or machine.best_device()
    random = random_tensors(dtype, device)

    def make_inputs() -> list[torch.Tensor]:
        a, b = random(m, k), {"kn": lambda: random(k, n), "nk": lambda: random(n, k).T}[layout]()
        # The addends are as large as the product, so that a fault in one of them cannot hide.
        addends = [random(n) * k**0.5, random(m, n) * k**0.5] if fused else []
        return [a, b, *addends, a.new_empty(m, n)]

    vendor = {"cuBLAS" if device == "cuda" else "torch": _bare_gemm}
    if device == "cpu" and dtype == "f32":
        vendor["NumPy"] = _numpy_gemm
    return verify_and_time(
        {"MxNxK": f"{m}x{n}x{k}", "dtype": dtype, "B": layout},
        ours,
        {**vendor, **({"unfused": _unfused} if fused else {}), **(peers or {})},
        make_inputs,
        (lambda a, b, bias, residual: (a @ b + bias).relu() + residual) if fused else torch.mm,
        noise=_FLOAT32_NOISE if dtype == "f32" else NOISE,
        work=2e-12 * m * n * k,
        rounds=rounds,
        timer=timer,
    )


def report(results: list[Result], device: str | None = None) -> Report:
    notes = [machine.summary(device), METHOD]
    if any("NumPy" in result.peers for result in results):
        notes += machine.numpy_notes()
    if any("unfused" in result.peers for result in results):
        notes.append(
            "fused is relu(a @ b + bias) + residual. Its first peer computes only a @ b; "
            "unfused is torch's addmm, relu_ and add_."
        )
    return Report("matmul", results, "TFLOP/s", notes, device=device)


def run(
    shapes: Sequence[Sequence[int]] = (),
    dtypes: Sequence[str] = (),
    layouts: Sequence[str] = (),
    names: Sequence[str] = (),
    rounds: int | None = None,
    device: str | None = None,
) -> Report:
    """Every combination of the choices. Unless they are named, fused and sm_80 get only a few rows."""
    device = "cpu" if "avx2" in names else device
    on_gpu = (device or machine.best_device()) == "cuda"
    shapes = shapes or (GPU_SHAPES if on_gpu else CPU_SHAPES)
    dtypes, layouts = dtypes or (DTYPES if on_gpu else CPU_DTYPES), layouts or LAYOUTS
    cases = list(itertools.product(shapes, dtypes, layouts))
    results, chosen = [], names or (KERNELS if on_gpu else ["auto", "plain"])
    if ours := {name: kernel for name, kernel in {**KERNELS, **AVX2}.items() if name in chosen}:
        for case in cases:
            results += race(*case, ours, rounds=rounds, device=device)
    if not names or "fused" in names:
        for case in cases if names else [(shape, dtypes[0], layouts[-1]) for shape in shapes]:
            results += race(*case, FUSED, fused=True, rounds=rounds, device=device)
    if on_gpu and (not names or "sm_80" in names):
        for case in cases if names else itertools.product(shapes[:2], dtypes[-1:], layouts):
            results += race(*case, AMPERE, rounds=rounds, device=device)
    return report(results, device)


def _bare_gemm(a: torch.Tensor, b: torch.Tensor, *rest: torch.Tensor) -> None:
    torch.mm(a, b, out=rest[-1])


def _numpy_gemm(a: torch.Tensor, b: torch.Tensor, *rest: torch.Tensor) -> None:
    np.matmul(a.numpy(), b.numpy(), out=rest[-1].numpy())


def _unfused(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor, residual: torch.Tensor, out: torch.Tensor
) -> None:
    torch.addmm(bias, a, b, out=out).relu_().add_(residual)
