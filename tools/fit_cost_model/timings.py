"""Times plain kernels with each tiling that `tw.auto` has, at random shapes, on this machine's GPU."""

from __future__ import annotations

import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tilewright import passes
from tilewright.bench.reductions import KERNELS
from tilewright.harness import timing
from tilewright.kernels.matmul import matmul_auto
from tilewright.passes.auto.chooser import MAX_TUNED, LoopChooser
from tilewright.passes.auto.tiling import Tiling
from tilewright.runtime import jit
from tilewright.runtime.specialization import Probe
from tools.fit_cost_model.fused import FusedCase

_WIDTHS = [
    512,
    768,
    1024,
    1536,
    2048,
    2304,
    2560,
    3072,
    3840,
    4096,
    4608,
    5120,
    6144,
    6912,
    8960,
    12288,
    27648,
]
_ROW_WIDTHS = [256, 768, 2048, 5120, 12288, 32000, 50277, 128256]
_WORTH_TIMING = 1.5  # times the least estimate
_HEAD_START_CYCLES = 200_000  # the host is not rested, and so is quick
_POOL_ELEMENTS = 450_000_000
_COLD_BYTES = 200e6  # of the operands that one graph goes through, so that none stays in the L2 cache


class Case(NamedTuple):
    m: int
    n: int
    k: int
    layout: str  # how B is stored: "nk" or "kn"

    def tensors(self, make: Callable[[int, int], torch.Tensor]) -> tuple[torch.Tensor, ...]:
        m, n, k, layout = self
        return make(m, k), make(n, k).T if layout == "nk" else make(k, n), make(m, n)

    @property
    def kernel(self) -> jit.Kernel:
        return matmul_auto


class RowCase(NamedTuple):
    """A kernel without dots, from `tilewright bench reductions`."""

    name: str
    m: int
    n: int

    def tensors(self, make: Callable[..., torch.Tensor]) -> tuple[torch.Tensor, ...]:
        name, m, n = self
        return make(m, n), make(2 * n).view(torch.float32) if name == "column_sum" else make(m, n)

    @property
    def kernel(self) -> jit.Kernel:
        return KERNELS[self.name][0]


AnyCase = Case | FusedCase | RowCase


def _meta_tensors(case: AnyCase) -> tuple[torch.Tensor, ...]:
    return case.tensors(lambda *shape: torch.empty(shape, dtype=torch.bfloat16, device="meta"))


def chooser_of(case: AnyCase, chip: passes.Chip) -> tuple[LoopChooser, Sequence[int]]:
    """With this case's measures."""
    call = case.kernel._read(_meta_tensors(case), {})
    parameters = [chip.num_sms, *call.slots]
    probe = case.kernel._specializations.as_written(call, parameters)
    assert isinstance(probe, Probe)
    return probe.on(chip).loops[0], probe.on(chip).measure(parameters)[0]


def row_cases(seed: int, name: str) -> Iterator[RowCase]:
    """A softmax that holds its rows is compiled for each width, so there are few of those."""
    rng = random.Random(seed)
    while True:
        m, n = round(2 ** rng.uniform(2, 16.5)), rng.choice(_ROW_WIDTHS)
        if m * n < 2e8:
            yield RowCase(name, m, n)


def cases(seed: int, layout: str) -> Iterator[Case]:
    """Each takes at most about 200 microseconds. A few have rows that start on only 16 or 32 bytes."""
    rng = random.Random(seed)

    def width(octaves: int) -> int:
        if rng.random() < 0.6:
            return rng.choice(_WIDTHS)
        return 64 * round(2 ** rng.uniform(1, octaves)) + rng.choice((0, 0, 0, 8, 16))

    while True:
        m = round(2 ** rng.uniform(*rng.choice([(0, 13.3), (4, 13.3), (6, 12)])))
        n, k = width(7), width(10)
        if rng.random() < 0.12:  # many short tiles, as in a batch of small GEMMs
            m, n, k = (
                128 * round(2 ** rng.uniform(4, 9)),
                *(64 * round(2 ** rng.uniform(0, x)) for x in (5, 3)),
            )
        if m * n * k < 1e11 and 1e6 < m * k + n * k + m * n < 1.1e8:
            yield Case(m, n, k, layout)


def worth_timing(case: AnyCase, chip: passes.Chip) -> list[Tiling]:
    loop, measures = chooser_of(case, chip)
    times = loop.estimates(measures)
    count = min((times < _WORTH_TIMING * times.min()).sum(), MAX_TUNED)
    return list(filter(loop.fits, loop.ranked(measures)[:count]))


class Bench:
    """Thousands of graphs share one pool of random operands."""

    def __init__(self) -> None:
        self._pools = [torch.randn(_POOL_ELEMENTS, device="cuda", dtype=torch.bfloat16) for _ in range(2)]
        self._stream, self._memory = torch.cuda.Stream(), torch.cuda.graph_pool_handle()  # type: ignore[no-untyped-call]
        self._graphs: dict[AnyCase, list[tuple[str, torch.cuda.CUDAGraph, int]]] = {}

    def input_sets(self, case: AnyCase) -> list[tuple[torch.Tensor, ...]]:
        """Results have a pool of their own, so that the operands stay random."""
        like = _meta_tensors(case)
        count = math.ceil(_COLD_BYTES / sum(x.nbytes for x in like))
        ends, made = [0, 0], 0

        def make(*shape: int) -> torch.Tensor:
            nonlocal made
            pool, size, made = made % len(like) == len(like) - 1, math.prod(shape), made + 1
            start = ends[pool] if ends[pool] + size <= _POOL_ELEMENTS else 0
            ends[pool] = start + size + -size % 256
            return self._pools[pool][start : start + size].view(shape)

        return [case.tensors(make) for _ in range(min(max(count, timing.MIN_SETS), 24))]

    def add(self, case: AnyCase, kernels: dict[str, Callable[..., Any]]) -> None:
        sets = self.input_sets(case)
        with torch.cuda.stream(self._stream):
            for label, kernel in kernels.items():
                kernel(*sets[0])
                (graph := torch.cuda.CUDAGraph()).capture_begin(self._memory)
                for tensors in sets:
                    kernel(*tensors)
                graph.capture_end()
                self._graphs.setdefault(case, []).append((label, graph, len(sets)))

    def run(self, seconds: float) -> dict[AnyCase, dict[str, float]]:
        """Microseconds for a call. The rests keep the card under its power limit."""
        end, found = time.monotonic() + seconds, dict[AnyCase, dict[str, list[float]]]()
        while time.monotonic() < end:
            for case, graphs in (x for x in self._graphs.items() if time.monotonic() < end):
                start = time.monotonic()
                graphs.reverse()
                graphs[-1][1].replay()
                for label, graph, calls in graphs:
                    found.setdefault(case, {}).setdefault(label, []).append(
                        timing.time_replay(graph, _HEAD_START_CYCLES) / calls
                    )
                time.sleep(0.3 * (time.monotonic() - start))
        return {
            case: {x: round(statistics.median_low(y), 2) for x, y in own.items()}
            for case, own in found.items()
        }


@functools.cache
def kernel_with(kernel: jit.Kernel, tiling: Tiling) -> jit.Kernel:
    return jit.forcing(kernel, (tiling,))
