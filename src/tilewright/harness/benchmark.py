"""Times a case's kernel beside torch."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tilewright.harness.case import Case, Input, Output, TensorSpec
from tilewright.harness.report import Report, Result
from tilewright.harness.timing import MIN_SETS, Inputs, Timing, race, rotating
from tilewright.ir import ArgumentError

_GPU_ROUNDS, _CPU_ROUNDS = 21, 5
_MAX_ROUND_SECONDS = 0.1


def time_case(
    case: Case, platform: str, device: torch.device, inputs: Mapping[str, Any]
) -> dict[str, Timing]:
    kernel = case.kernel.on(platform)
    names = list(case.arguments)
    given = [names.index(name) for name in case.nested(inputs)]
    peers = case.peers or {"torch": lambda *values: case.golden(*(values[i] for i in given))}
    implementations: dict[str, Callable[..., object]] = {
        "tilewright": lambda *values: kernel(**dict(zip(names, values, strict=True)), **case.constants),
        **peers,
    }
    if device.type == "mps":  # it has no graphs, so the host's clock must see the work end
        implementations = {name: _waited_for(call) for name, call in implementations.items()}

    def fresh(name: str) -> Any:
        spec = case.flat[name]
        if isinstance(spec, Input):
            return inputs[name].to(device, copy=True)
        return (
            torch.empty(tuple(spec.shape), dtype=spec.dtype, device=device)
            if isinstance(spec, Output)
            else spec
        )

    is_cuda = device.type == "cuda"
    with torch.cuda.device(device) if is_cuda else contextlib.nullcontext():
        input_sets = rotating(lambda: list(case.nested({name: fresh(name) for name in case.flat}).values()))
        try:
            if is_cuda:
                input_sets = input_sets[: min(_affordable_sets(x, input_sets[0]) for x in peers.values())]
            return race(implementations, input_sets, rounds=_GPU_ROUNDS if is_cuda else _CPU_ROUNDS)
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
    return max(int(_MAX_ROUND_SECONDS / (time.perf_counter() - start)), MIN_SETS)


def report(measured: Sequence[tuple[Case, Mapping[str, Timing]]], device: torch.device) -> Report:
    counts_flops = all(case.flops for case, _ in measured)
    results, notes = [], []
    for case, timings in measured:
        peers = {name: timing for name, timing in timings.items() if name != "tilewright"}
        work = (case.flops or 0) / 1e12 if counts_flops else _bytes_moved(case) / 1e9
        results.append(Result({}, case.name, timings["tilewright"], peers, work))
        notes.append(f"{case.name}: {_shapes(case)}")
        if len(peers) > 1:
            ratio, fastest = min((ratio, name) for name, ratio in results[-1].ratios.items())
            notes[-1] += f"; the fastest peer, {fastest}, takes {ratio:.2f} times as long"
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    notes.append(f"On {where}. A ratio is the peer's time over ours: above 1 we win.")
    if not all(case.peers for case, _ in measured):
        notes.append("The peer named torch runs the golden function, which allocates its results.")
    return Report("cases", results, "TFLOP/s" if counts_flops else "GB/s", notes, device=device.type)


def _bytes_moved(case: Case) -> int:
    tensors = [x for x in case.flat.values() if isinstance(x, TensorSpec)]
    return sum(x.nbytes * (isinstance(x, Input) + isinstance(x, Output)) for x in tensors)


def _shapes(case: Case) -> str:
    return ", ".join(
        f"{name} {'x'.join(map(str, x.shape))} {str(x.dtype).removeprefix('torch.')}"
        for name, x in case.flat.items()
        if isinstance(x, TensorSpec)
    )


def _waited_for(call: Callable[..., object]) -> Callable[..., object]:
    return lambda *values: (call(*values), torch.mps.synchronize())  # type: ignore[func-returns-value]
