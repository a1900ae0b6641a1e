"""`tilewright bench cpu`: the CPU target's figures, from one run."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F

from tilewright.bench import first_call, matmul, rows
from tilewright.bench.comparison import METHOD, random_tensors, verify_and_time
from tilewright.harness import machine
from tilewright.harness.report import Report, Result
from tilewright.kernels.rowwise.norms import norm
from tilewright.kernels.rowwise.softmax import softmax

GEMM_SIZES = (1024, 2048)
_ROW_KERNELS: dict[str, Callable[..., None]] = {
    "softmax": lambda x, weight, out: softmax(x, out),
    "rms_norm": lambda x, weight, out: norm(
        x, weight, None, out, rows.EPS, centred=False, rows=1, width=x.shape[1], held=True
    ),
}


def run(rounds: int | None = None) -> Report:
    ours, results = {"matmul": matmul.KERNELS["auto"]}, []
    alone = {"1 thread": _on_one_thread} if torch.get_num_threads() > 1 else {}
    for dtype, size in itertools.product(matmul.CPU_DTYPES, GEMM_SIZES):
        # Without bf16 instructions, torch takes twenty times as long over B stored as [K,N].
        layout = "nk" if dtype == "bf16" else "kn"
        results += matmul.race([size] * 3, dtype, layout, ours, peers=alone, rounds=rounds, device="cpu")
    for name, dtype, shape in itertools.product(_ROW_KERNELS, matmul.CPU_DTYPES, rows.CPU_SHAPES):
        results += _race_rows(name, shape, dtype, rounds)
    results += first_call.measure(with_triton=False, device="cpu")[0]
    notes = [
        machine.summary("cpu"),
        METHOD,
        "'1 thread' is our own kernel on one thread. A first call is a bf16 GEMM in a new process.",
        *machine.numpy_notes(),
    ]
    return Report("cpu", list(map(_in_one_column, results)), "TFLOP/s", notes, device="cpu")


def _race_rows(name: str, shape: tuple[int, int], dtype: str, rounds: int | None) -> list[Result]:
    """The kernel and not the operator, since here a new output costs a page fault for every 4 KB."""
    (m, n), random = shape, random_tensors(dtype, "cpu")

    def eager(x: torch.Tensor, weight: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        return rows.KERNELS[name](F, x, weight, weight)

    peers: dict[str, Callable[..., object]] = {"torch": eager}
    if name == "softmax":
        peers["torch out="] = lambda x, weight, out: torch.softmax(x, 1, out=out)
    return verify_and_time(
        {"shape": f"{m}x{n}", "dtype": dtype},
        {name: _ROW_KERNELS[name]},
        {**peers, "copy": lambda x, weight, out: out.copy_(x)},
        lambda: [random(m, n), random(n), random(m, n)],
        eager,
        noise=rows.NOISE,
        work=0,
        rounds=rounds,
    )


def _on_one_thread(*inputs: torch.Tensor) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        matmul.KERNELS["auto"](*inputs)
    finally:
        torch.set_num_threads(threads)


def _in_one_column(result: Result) -> Result:
    return replace(result, case={"case": " ".join(result.case.values())})
