"""Looks at the Tilewright kernels that a model launches. Each context gives a list of their names."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright import ir
from tilewright.backends.launching import Launcher
from tilewright.runtime import executors, jit, targets
from tilewright.runtime.arguments import Array
from tilewright.runtime.executors.cuda import Cuda
from tilewright.runtime.variants import Variant

_TMA_STORE = re.compile(r"async\.bulk(\.tensor\.\w+)?\.global\.shared")


@contextmanager
def simulated() -> Iterator[list[str]]:
    names: list[str] = []

    def intercept(
        executor: executors.Executor, variant: Variant, parameters: list[ir.Number], arrays: list[Array]
    ) -> Launcher:
        names.append(variant.kernel.name)
        simulator = targets.executor("sim", arrays[0].device if arrays else None)
        return variant.program(simulator)([simulator.sm_count, *parameters[1:]], arrays)

    with jit.intercepted(intercept):
        yield names


@contextmanager
def tma_stores() -> Iterator[list[str]]:
    names: list[str] = []

    def intercept(
        executor: executors.Executor, variant: Variant, parameters: list[ir.Number], arrays: list[Array]
    ) -> None:
        if isinstance(executor, Cuda):
            ptx = targets.compile_for(variant.kernel, executor.architecture).ptx
            names.extend([variant.kernel.name] * bool(_TMA_STORE.search(ptx)))

    with jit.intercepted(intercept):
        yield names
