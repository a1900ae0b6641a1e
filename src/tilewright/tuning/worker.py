"""What the autotuner's processes do: compile a candidate, or run, check and time it on a snapshot."""

from __future__ import annotations

import functools
import math
import pickle
import socket
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from tilewright import harness, ir, passes, workers
from tilewright.backends import cpu as native
from tilewright.harness.compare import compare, verdict
from tilewright.runtime import targets
from tilewright.runtime.arguments import Array
from tilewright.runtime.executors import cpu, cuda
from tilewright.runtime.user_warnings import PerformanceWarning
from tilewright.torch_internals import foreach_copy
from tilewright.tuning import snapshots

_LARGE_SNAPSHOT = 1 << 28  # bytes; one copy of it is several times any cache
_CPU_ROUND_SECONDS = 0.003
_MAX_CPU_REPEATS = 256


class Built(NamedTuple):
    kernel: ir.Kernel
    parameters: list[ir.Number]
    written: list[int]
    read: list[int]


class Setup(NamedTuple):
    folder: Path
    """It holds the snapshot `start`, and `expected` once that is known."""
    arrays: list[Array]
    tolerances: dict[int, float | None]
    """For each output, its tolerance; None if it is not compared."""
    target: str | None
    threads: int


class WrongResult(Exception):
    pass


def compile_for_gpu(kernel: ir.Kernel, chip: passes.Chip, assembled_for: str) -> int:
    """Leaves the code in the disk cache, and gives the bytes that a thread spills."""
    return cuda.build(kernel, chip, assembled_for)[0].spills


def compile_for_cpu(kernel: ir.Kernel, instructions: native.InstructionSet) -> int:
    cpu.compile_for(kernel, instructions)
    return 0


class _Runner:
    def __init__(self, setup: Setup) -> None:
        torch.set_num_threads(setup.threads)
        self._setup, self._device = setup, torch.device(setup.arrays[0].device)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        self._executor = targets.executor(setup.target, setup.arrays[0].device)
        self._outputs = [setup.arrays[i] for i in setup.tolerances]
        self._start = self._loaded("start")
        self._expected = self._loaded("expected") if (setup.folder / "expected").exists() else None
        self._sets: list[Sequence[torch.Tensor]] = [[self._start.clone()]]
        self._runs: dict[str, Callable[[torch.Tensor], None]] = {}
        self._carries_state: dict[str, bool] = {}
        self._seconds: dict[str, float] = {}

    def _loaded(self, name: str) -> torch.Tensor:
        return torch.from_numpy(np.fromfile(self._setup.folder / name, np.uint8)).to(self._device)

    def load(self, label: str, built: Built) -> None:
        arrays = self._setup.arrays
        launcher = self._executor.load(built.kernel)(built.parameters, arrays)
        offsets = [x.pointer for x in arrays]
        self._runs[label] = lambda memory: launcher(list(map(memory.data_ptr().__add__, offsets)))
        self._carries_state[label] = any(snapshots.is_read(x, arrays, built.read) for x in self._outputs)

    def run(self, label: str) -> float:
        memory = self._sets[0][0].copy_(self._start)
        self._executor.synchronize()
        began = time.perf_counter()
        self._runs[label](memory)
        self._executor.synchronize()
        self._seconds[label] = time.perf_counter() - began
        return self._seconds[label]

    def check(self) -> bool:
        """Judges the last run. The first to pass sets the result, and says if that is all zero or NaN."""
        memory = self._sets[0][0]
        self._judge(memory)
        if self._expected is not None:
            return False
        self._expected = memory.clone()
        memory.cpu().numpy().tofile(self._setup.folder / "partial")
        (self._setup.folder / "partial").rename(self._setup.folder / "expected")
        return not any(snapshots.view(memory, x).float().nan_to_num(0, 0, 0).any() for x in self._outputs)

    def _judge(self, memory: torch.Tensor) -> None:
        rest = memory.clone()
        for x in self._outputs:
            snapshots.bits(rest, x).copy_(snapshots.bits(self._start, x))
        if not torch.equal(rest, self._start):
            raise WrongResult(f"it changed {int((rest != self._start).sum()):,} bytes outside its outputs")
        del rest
        for x, noise in zip(self._outputs, self._setup.tolerances.values(), strict=True):
            if self._expected is None or noise is None:
                continue
            if failure := _difference(memory, self._expected, x, noise):
                raise WrongResult(f"in '{x.name}', {failure}")

    def benchmark(self, labels: list[str], rounds: int, seconds: float) -> dict[str, harness.Timing]:
        """Takes fewer rounds if they would last over `seconds`."""
        slowest = max(self._seconds[label] for label in labels)
        sets = used = self._timing_sets(slowest)
        if self._device.type == "cpu" and not any(self._carries_state[label] for label in labels):
            sets = used * min(math.ceil(_CPU_ROUND_SECONDS / slowest), _MAX_CPU_REPEATS)
        rounds = max(min(rounds, int(seconds / (slowest * len(sets) * len(labels)))), 1)
        # Else a counter would run past its buffer, and a sum would grow to infinity.
        spans = [slice(*snapshots.span(x)) for x in self._outputs]
        copies = [memory[span] for (memory,) in used for span in spans]
        reset = functools.partial(foreach_copy, copies, [self._start[s] for s in spans] * len(used))
        is_needed = self._device.type == "cpu" or any(self._carries_state[label] for label in labels)
        reset()
        runs = {label: self._runs[label] for label in labels}
        timings = harness.race(runs, sets, rounds=rounds, reset=reset if is_needed else None)
        if len(labels) == 1:  # a race between blocks may show only when launches follow each other closely
            reset()
            for (memory,) in used:
                self._runs[labels[0]](memory)
            self._judge(used[-1][0])
        return timings

    def _timing_sets(self, slowest: float) -> list[Sequence[torch.Tensor]]:
        if len(self._sets) == 1 and self._start.nbytes < _LARGE_SNAPSHOT:
            self._sets = harness.rotating(lambda: [self._start.clone()])
        return self._sets[: max(int(0.1 / slowest), 1)]


def _difference(memory: torch.Tensor, expected: torch.Tensor, x: Array, noise: float) -> str | None:
    out, right = snapshots.bits(memory, x), snapshots.bits(expected, x)
    if torch.equal(out, right):
        return None
    if x.dtype.kind == "bool":
        return verdict(out, right, out != right).failure
    wrong, out, right = out != right, snapshots.view(memory, x), snapshots.view(expected, x)
    if not x.dtype.is_float:
        return verdict(out.long(), right.long(), wrong).failure
    # NaN where NaN is expected is right: in the data, or in elements that the kernel does not write.
    right = right.double()
    agreed = right.isnan() & out.double().isnan()
    out = out.double().masked_fill(agreed, 0).to(out.dtype)
    return compare(out, right.masked_fill(agreed, 0), noise=noise).failure


def serve(link: socket.socket) -> None:
    """A request names a function that compiles, or `begin`, or a method of the runner that `begin` made."""
    warnings.simplefilter("ignore", PerformanceWarning)  # the search reports the candidates that spill
    runner = None
    while True:
        request, data = workers.receive(link)
        try:
            step, args, result = request["step"], pickle.loads(data), None
            if step == "begin":
                runner = _Runner(*args)
            else:
                result = (getattr(runner, step) if runner else globals()[step])(*args)
        except Exception as error:
            text = error.message if isinstance(error, ir.Error) else f"{type(error).__name__}: {error}"
            workers.send(link, {"raised": type(error).__name__, "text": text})
        else:
            workers.send(link, {}, pickle.dumps(result))
