"""The `sim` target: runs kernels in the simulator, on host memory or on a copy of a GPU's."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright import ir, passes
from tilewright.runtime.arguments import Array
from tilewright.runtime.executors import Program, written_arguments
from tilewright.runtime.executors.cuda import gpu_of
from tilewright.sim import interpreter


class Simulator:
    """Runs a kernel as written, or as it is scheduled for an architecture."""

    sm_count = interpreter.SM_COUNT

    def __init__(self, architecture: str | None, device: str | None) -> None:
        self.name = f"sim:{architecture}" if architecture else "sim"
        self._architecture = passes.architecture(architecture) if architecture else None
        self.chip = passes.architecture(architecture or "sm_90a")
        self._gpu = None if device in ("cpu", None) else gpu_of(device)

    def load(self, kernel: ir.Kernel) -> Program:
        return self.interpreted(self.scheduled(kernel))

    def scheduled(self, kernel: ir.Kernel) -> ir.Kernel:
        return passes.lower(kernel, self._architecture).scheduled if self._architecture else kernel

    def interpreted(self, program: ir.Kernel, **options: Any) -> Program:
        """`options` are those of `interpreter.run`."""
        written = written_arguments(program)

        def run(parameters: Sequence[ir.Number], arrays: Sequence[Array], pointers: list[int]) -> None:
            ranges = [(p + x.reach[0], p + x.reach[1]) for x, p in zip(arrays, pointers, strict=True)]
            if self._gpu is None:
                return interpreter.run(program, parameters, list(map(_as_numpy, arrays, pointers)), **options)
            with self._gpu.mirrored(ranges, written) as shifts:
                interpreter.run(
                    program,
                    parameters,
                    [_as_numpy(x, p + s) for x, p, s in zip(arrays, pointers, shifts, strict=True)],
                    **options,
                )

        return lambda parameters, arrays: functools.partial(run, parameters, arrays)

    def synchronize(self) -> None:
        return


def _as_numpy(x: Array, pointer: int) -> np.ndarray:
    low, high = x.reach
    if not high:
        return np.empty(x.shape, x.dtype.numpy)
    memory = memoryview((ctypes.c_char * (high - low)).from_address(pointer + low))
    return np.ndarray(
        x.shape, x.dtype.numpy, memory, -low, [stride * x.dtype.itemsize for stride in x.strides]
    )
