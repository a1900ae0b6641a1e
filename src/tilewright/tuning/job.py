"""What a search is given, and how that is laid out for the workers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tilewright import ir
from tilewright.backends import cpu
from tilewright.harness.comparators import DEFAULT_NOISE
from tilewright.ir.signals import has_signals
from tilewright.language.nesting import parameter_of
from tilewright.runtime import executors, records
from tilewright.runtime.arguments import Array
from tilewright.runtime.jit import Kernel
from tilewright.tuning import snapshots
from tilewright.tuning.space import Settings
from tilewright.tuning.worker import Built, Setup


@dataclass(frozen=True)
class Job:
    key: records.Key
    executor: executors.Executor
    target: str | None
    arrays: list[Array]
    originals: Mapping[str, Any]
    """The arguments by name, which are held so that their memory lasts."""
    builders: Mapping[str, Callable[[], Built]]
    """By label. The first is the default."""
    settings: Settings
    """Its reference takes a dict of the arrays' copies."""


def built(kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any], executor: executors.Executor) -> Built:
    call = kernel._read(*kernel._complete(args, kwargs))
    parameters = [executor.sm_count, *call.slots]
    specialization, _ = kernel._select(call, parameters, executor.chip)
    if has_signals(specialization.kernel.body.ops):
        raise kernel._error("a kernel that uses tw.notify or tw.wait cannot be tuned: it would run alone")
    bases = [
        view.definition.operands[0]
        for op in specialization.kernel.body.walk()
        for view, writes in ir.accesses(op)
        if not writes or op.name == "atomic"
    ]
    read = ir.arguments_behind(base for base in bases if base.type.kind == "tensor")
    return Built(specialization.kernel, parameters, specialization.written, sorted(read))


def set_up(job: Job, model: Built, folder: Path) -> Setup:
    """Writes the snapshot that every candidate starts from, and the one that a reference makes of it."""
    start, arrays = snapshots.take(job.arrays, job.executor)
    outputs = [i for i in model.written if arrays[i].reach[1]]
    if not outputs:
        raise ir.DeviceError("the kernel writes no element of these arguments, so nothing can be checked")
    for i in outputs:
        if not snapshots.is_read(arrays[i], arrays, model.read):
            snapshots.poison(start, arrays[i])
    _write(start, folder / "start")
    if job.settings.reference:
        expected = start.to(arrays[0].device, copy=True)
        is_numpy = {name for name, x in job.originals.items() if isinstance(x, np.ndarray)}
        copies = {
            x.name: (snapshots.as_numpy if x.name in is_numpy else snapshots.view)(expected, x)
            for x in arrays
        }
        with torch.no_grad():
            job.settings.reference(copies)
        if torch.equal(expected := expected.cpu(), start) and not set(outputs) <= set(model.read):
            raise ir.ArgumentError(
                f"the reference for {job.key.kernel} wrote nothing",
                hint="Like the kernel, it must write its results into its arguments.",
            )
        _write(expected, folder / "expected")
    tolerances = {i: _tolerance(arrays[i], job.settings) for i in outputs}
    return Setup(folder, arrays, tolerances, job.target, cpu.thread_count())


def _tolerance(x: Array, settings: Settings) -> float | None:
    stated = settings.tolerance
    if isinstance(stated, Mapping) and parameter_of(x.name) in stated:
        return stated[parameter_of(x.name)]
    if isinstance(stated, int | float):
        return stated
    # A kernel with 16-bit results may round on the way too, as attention does its weights.
    return {"float64": 1e-10, "float32": DEFAULT_NOISE, "float16": 2**-9}.get(x.dtype.name, 2**-6)


def _write(memory: torch.Tensor, path: Path) -> None:
    try:
        path.write_bytes(memory.numpy().data)
    except OSError as error:
        raise ir.DeviceError(f"cannot copy the arguments to {path.parent.parent}: {error.strerror}") from None
