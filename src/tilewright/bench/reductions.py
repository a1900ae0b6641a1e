"""`tilewright bench reductions`: a column sum and two softmaxes, written plainly with `tw.auto`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import tilewright as tw
from tilewright.bench.comparison import DTYPES, METHOD, random_tensors, verify_and_time
from tilewright.harness import machine
from tilewright.harness.report import Report, Result

# Few, since torch.compile takes a second or two over each.
GPU_SHAPES = [(8, 128), (8, 151936), (128, 32768), (1024, 50257), (2048, 151936), (65536, 128), (65536, 4096)]
CPU_SHAPES = [(4096, 4096)]


@tw.jit
def column_sum(x: tw.Tensor, out: tw.Tensor) -> None:
    for n in tw.parallel(x.shape[1], tw.auto):
        total = tw.zeros(n)
        for m in tw.tiles(x.shape[0], tw.auto):
            total += x[m, n].sum(0)
        out[n] = total


@tw.jit
def softmax(x: tw.Tensor, out: tw.Tensor) -> None:
    for m in tw.parallel(x.shape[0], tw.auto):
        rows = x[m, :].astype(tw.float32)
        weights = tw.exp(rows - rows.max(1, keepdims=True))
        out[m, :] = weights / weights.sum(1, keepdims=True)


@tw.jit
def online_softmax(x: tw.Tensor, out: tw.Tensor) -> None:
    for m in tw.parallel(x.shape[0], tw.auto):
        row_max, row_sum = tw.full((m, 1), -tw.inf), tw.zeros((m, 1))
        for n in tw.tiles(x.shape[1], tw.auto):
            piece = x[m, n].astype(tw.float32)
            new_max = tw.maximum(row_max, piece.max(1, keepdims=True))
            row_sum = row_sum * tw.exp(row_max - new_max) + tw.exp(piece - new_max).sum(1, keepdims=True)
            row_max = new_max
        for n in tw.tiles(x.shape[1], tw.auto):
            out[m, n] = tw.exp(x[m, n].astype(tw.float32) - row_max) / row_sum


def _sum_of_columns(x: Tensor) -> Tensor:
    return x.sum(0, dtype=torch.promote_types(x.dtype, torch.float32))


def _softmax_of_rows(x: Tensor) -> Tensor:
    return x.softmax(1)


# Each kernel, and what it computes.
KERNELS: dict[str, tuple[tw.Kernel, Callable[[Tensor], Tensor]]] = {
    "column_sum": (column_sum, _sum_of_columns),
    "softmax": (softmax, _softmax_of_rows),
    "online_softmax": (online_softmax, _softmax_of_rows),
}
_NOISE = 1e-5
_GPU_ROUNDS = 7


def race(
    names: Sequence[str], shape: Sequence[int], dtype: str, rounds: int | None, device: str
) -> list[Result]:
    """The kernels compute the same thing, and so share their peers."""
    function, random = KERNELS[names[0]][1], random_tensors(dtype, device)
    result = function(torch.empty(*shape, dtype=DTYPES[dtype], device="meta"))
    peers: dict[str, Callable[..., Tensor]] = {"eager": lambda x, out: function(x)}
    if device == "cuda":
        # After a few shapes torch.compile would give up on the function, and run it eagerly.
        torch.compiler.reset()
        peers["compiled"] = torch.compile(peers["eager"], dynamic=False, fullgraph=True)
        rounds = rounds or _GPU_ROUNDS
    return verify_and_time(
        {"shape": "x".join(map(str, shape)), "dtype": dtype},
        {name: KERNELS[name][0] for name in names},
        peers,
        lambda: [random(*shape), torch.empty_like(result, device=device)],
        function,
        noise=_NOISE,
        work=1e-9 * (shape[0] * shape[1] * DTYPES[dtype].itemsize + result.nbytes),
        rounds=rounds,
    )


def run(
    shapes: Sequence[Sequence[int]] = (),
    dtypes: Sequence[str] = (),
    names: Sequence[str] = (),
    rounds: int | None = None,
    device: str | None = None,
) -> Report:
    device = device or machine.best_device()
    shapes = shapes or (GPU_SHAPES if device == "cuda" else CPU_SHAPES)
    alike = [[*group] for _, group in itertools.groupby(names or KERNELS, lambda name: KERNELS[name][1])]
    cases = itertools.product(alike, shapes, dtypes or ["bf16"])
    results = [result for case in cases for result in race(*case, rounds, device)]
    notes = [
        machine.summary(device),
        METHOD,
        "GB/s counts one read of the matrix and one write of the result.",
    ]
    return Report("reductions", results, "GB/s", notes, device=device)
