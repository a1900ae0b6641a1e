"""Looks at the Tilewright kernels that a model launches. Each context gives a list of their names."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tilewright.runtime import hooks, jit, targets
from tilewright.runtime.executors.cuda import Cuda
from tilewright.runtime.specialization import Specialization

_TMA_STORE = re.compile(r"async\.bulk(\.tensor\.\w+)?\.global\.shared")


@contextmanager
def simulated() -> Iterator[list[str]]:
    names: list[str] = []

    def intercept(kernel: jit.Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        launch = jit.resolve(kernel, args, kwargs)
        names.append(launch.specialization.kernel.name)
        launch.executor = targets.executor(
            "sim", launch.call.arrays[0].device if launch.call.arrays else None
        )
        launch.parameters[0] = launch.executor.sm_count
        launch.run()

    with hooks.intercept(intercept, all_threads=True):
        yield names


@contextmanager
def tma_stores() -> Iterator[list[str]]:
    names: list[str] = []

    seen: set[Specialization] = set()

    def intercept(kernel: jit.Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        launch = jit.resolve(kernel, args, kwargs)
        if isinstance(launch.executor, Cuda) and launch.specialization not in seen:
            seen.add(launch.specialization)
            if _TMA_STORE.search(
                targets.compile_for(launch.specialization.kernel, launch.executor.architecture).ptx
            ):
                names.append(launch.specialization.kernel.name)
        launch.run()

    with hooks.intercept(intercept, all_threads=True):
        yield names
