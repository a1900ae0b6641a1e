"""`tilewright bench topk`: `topk`, `argmax` and the router beside torch, on random and on ordered rows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import tilewright as tw
from tilewright import harness, ops
from tilewright.bench.comparison import DTYPES, random_tensors, time_verified
from tilewright.harness import machine
from tilewright.harness.report import Report, Result

_NOISE = 1e-5

Call = Callable[[Tensor, int], tuple[Tensor | None, Tensor]]  # from rows and k to values and indices


class Entry(NamedTuple):
    ours: Call
    eager: Call  # in float64 it is the reference for values
    shapes: list[tuple[int, int, int]]


KERNELS = {
    "topk": Entry(ops.topk, torch.topk, [(16384, 256, 8), (4096, 4096, 32), (64, 151936, 50)]),
    "argmax": Entry(
        lambda x, _: (None, ops.argmax(x, 1, True)),
        lambda x, _: (None, x.argmax(1, True)),
        [(1, 151669, 1), (4096, 4096, 1)],
    ),
    "softmax_topk": Entry(
        ops.softmax_topk,
        lambda x, k: x.softmax(1, torch.promote_types(x.dtype, torch.float32)).topk(k),
        [(16384, 256, 8)],
    ),
}
ORDERS: dict[str, Callable[[Tensor], Tensor]] = {
    "random": lambda x: x,
    "rising": lambda x: x.sort().values,
    "constant": torch.ones_like,
}


def _verify(entry: Entry, x: Tensor, k: int) -> harness.Comparison:
    values, indices = entry.ours(x, k)
    if not torch.equal(indices, x.argsort(stable=True, descending=True)[:, :k]):
        return harness.Comparison(torch.nan, "the indices differ from those of a stable sort")
    expected = entry.eager(x.double(), k)[0]
    if values is None or expected is None:
        return harness.Comparison(0.0, None)
    return harness.compare(values, expected, noise=_NOISE)


def race(name: str, shape: Sequence[int], dtype: str, order: str, rounds: int | None, device: str) -> Result:
    (m, n, k), entry, random = shape, KERNELS[name], random_tensors(dtype, device)
    k = 1 if name == "argmax" else k
    if k > n:
        raise tw.ArgumentError(f"k is {k}, but a row has only {n} columns")
    case = {"shape": f"{m}x{n}", "k": str(k), "dtype": dtype, "rows": order}
    input_sets = harness.rotating(lambda: [ORDERS[order](random(m, n))])
    verdicts, work = {name: _verify(entry, input_sets[0][0], k)}, 1e-9 * m * n * DTYPES[dtype].itemsize
    ours, peers = {name: lambda x: entry.ours(x, k)}, {"torch": lambda x: entry.eager(x, k)}
    return time_verified(case, ours, verdicts, peers, input_sets, work, rounds)[0]


def run(
    shapes: Sequence[Sequence[int]] = (),
    dtypes: Sequence[str] = (),
    names: Sequence[str] = (),
    orders: Sequence[str] = (),
    rounds: int | None = None,
    device: str | None = None,
) -> Report:
    with ops.strict():
        results = [
            race(name, *case, rounds, device or machine.best_device())
            for name in names or KERNELS
            for case in itertools.product(
                shapes or KERNELS[name].shapes, dtypes or ["bf16", "f32"], orders or ["random"]
            )
        ]
    notes = [
        machine.summary(device),
        "Indices were checked against a stable sort first, and values against float64.",
        "A ratio is eager torch's time over ours: above 1 we win. GB/s counts one read of the matrix.",
    ]
    return Report("topk", results, "GB/s", notes, device=device)
