"""Times a case's kernel beside torch."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tilewright.harness.case import Case, Input, Output, TensorSpec
from tilewright.harness.timing import Inputs, Timing, race, rotating
from tilewright.ir import ArgumentError

_GPU_ROUNDS, _CPU_ROUNDS = 21, 5
_LONGEST_ROUND_SECONDS, _LEAST_SETS = 0.1, 4


def time_case(
    case: Case, platform: str, device: torch.device, inputs: Mapping[str, Any]
) -> dict[str, Timing]:
    kernel = case.kernel.on(platform)
    names = list(case.arguments)
    given = [names.index(name) for name in inputs]
    peers = case.peers or {"torch": lambda *values: case.golden(*(values[i] for i in given))}
    rivals: dict[str, Callable[..., object]] = {
        "tilewright": lambda *values: kernel(**dict(zip(names, values, strict=True)), **case.constants),
        **peers,
    }
    if device.type == "mps":  # it has no graphs, so the host's clock must see the work end
        rivals = {name: _waited_for(call) for name, call in rivals.items()}

    def fresh(name: str) -> Any:
        spec = case.arguments[name]
        if isinstance(spec, Input):
            return inputs[name].to(device, copy=True)
        return (
            torch.empty(tuple(spec.shape), dtype=spec.dtype, device=device)
            if isinstance(spec, Output)
            else spec
        )

    is_cuda = device.type == "cuda"
    with torch.cuda.device(device) if is_cuda else contextlib.nullcontext():
        input_sets = rotating(lambda: [fresh(name) for name in names])
        try:
            if is_cuda:
                input_sets = input_sets[: min(_affordable_sets(x, input_sets[0]) for x in peers.values())]
            return race(rivals, input_sets, rounds=_GPU_ROUNDS if is_cuda else _CPU_ROUNDS)
        except RuntimeError as error:
            raise ArgumentError(
                f"{case.name}: the benchmark failed on {device}: {error}",
                hint="What torch runs must take the kernel's dtypes and never wait for a GPU; see peer=.",
            ) from error


def _affordable_sets(call: Callable[..., object], inputs: Inputs) -> int:
    """A golden function may launch thousands of kernels, too many to capture for hundreds of sets."""
    for _ in range(2):  # the first call loads its kernels
        start = time.perf_counter()
        call(*inputs)
        torch.cuda.synchronize()
    return max(int(_LONGEST_ROUND_SECONDS / (time.perf_counter() - start)), _LEAST_SETS)


def table(case: Case, timings: Mapping[str, Timing]) -> str:
    moved = sum(
        x.nbytes * (isinstance(x, Input) + isinstance(x, Output))
        for x in case.arguments.values()
        if isinstance(x, TensorSpec)
    )
    work, unit = (case.flops / 1e6, "TFLOP/s") if case.flops else (moved / 1e3, "GB/s")
    width = max(map(len, timings))
    lines = [
        f"  {name:<{width}} {t.microseconds:>12,.1f} us {_figure(work / t.microseconds):>9} {unit}"
        f"  spread {t.spread:.1%}"
        for name, t in timings.items()
    ]
    peers = {name: t.microseconds for name, t in timings.items() if name != "tilewright"}
    fastest = min(peers, key=peers.__getitem__)
    ratio = peers[fastest] / timings["tilewright"].microseconds
    subject = f"the fastest peer, {fastest}," if len(peers) > 1 else fastest
    caveat = "" if case.peers else ", running the golden function, which allocates its results"
    return "\n".join([*lines, f"  {subject} takes {ratio:.2f} times as long{caveat}"])


def _figure(rate: float) -> str:
    return f"{rate:,.1f}" if rate >= 10 else f"{rate:.3g}"


def _waited_for(call: Callable[..., object]) -> Callable[..., object]:
    return lambda *values: (call(*values), torch.mps.synchronize())  # type: ignore[func-returns-value]
