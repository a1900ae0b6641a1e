"""Launches a module through `torch.mps.compile_shader`, which takes tensors and not addresses."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright import ir
from tilewright.backends import host
from tilewright.backends.metal.device import compile_functions
from tilewright.backends.metal.module import REPORT_BITS, Function, Module
from tilewright.ir.host import interleave

_MAX_GROUPS = (1 << 31) - 1
_MAX_THREADS = 1 << 31  # in one dispatch, whose positions have 32 bits
_SPILL_BYTES = 64 << 20  # the scratch of one dispatch; later ones use it again


class _Dispatch(NamedTuple):
    function: int
    groups: int
    scalars: list[int]


class Program:
    """A module, compiled by Metal."""

    def __init__(self, module: Module, location: ir.Location | None) -> None:
        self._functions, self._checks, self._location = module.functions, module.checks, location
        self._shaders = compile_functions(module.source, [function.name for function in module.functions])
        self._host = host.load(module.host)
        self._plan = functools.lru_cache(maxsize=256)(self._make_plan)

    def _make_plan(self, key: str, *parameters: ir.Number) -> tuple[host.Plan, list[_Dispatch]]:
        plan, dispatches = self._host(parameters), []
        for launch in plan.launches:
            if launch.blocks > _MAX_GROUPS:
                raise ir.ArgumentError(
                    f"this needs {launch.blocks:,} threadgroups, and a loop can have {_MAX_GROUPS:,}",
                    self._location,
                    hint="Use larger tiles.",
                )
            function = self._functions[launch.function]
            words, batch = list(map(_word, function.scalars, launch.scalars)), _groups_at_once(function)
            dispatches += [
                _Dispatch(launch.function, min(batch, launch.blocks - first), [first, *words])
                for first in range(0, launch.blocks, batch)
            ]
        return plan, dispatches

    def run(self, parameters: Sequence[ir.Number], tensors: Sequence[Any]) -> None:
        import torch

        def allocate(nbytes: int) -> Any:
            return tensors[0].new_empty(max(nbytes, 16), dtype=torch.uint8)

        # The text tells apart the two zeros, which are equal.
        plan, dispatches = self._plan(repr(parameters), *parameters)
        # An empty tensor may have no buffer to bind.
        buffers = [x if x.numel() else allocate(0) for x in tensors]
        ends = [*plan.workspaces[1:], plan.workspace_bytes]
        buffers += [allocate(end - start) for start, end in zip(plan.workspaces, ends, strict=False)]
        spilled = [
            d.groups * f.scratch_bytes for d in dispatches if (f := self._functions[d.function]).spills
        ]
        scratch = allocate(max(spilled)) if spilled else None
        report = allocate(0).view(torch.int64).zero_() if self._checks else None
        for index, groups, scalars in dispatches:
            function = self._functions[index]
            given = [*(buffers[i] for i in function.tensors), *[report] * function.reports]
            given += *[scratch] * function.spills, scalars
            self._shaders[index](*given, threads=groups * function.threads, group_size=function.threads)
        if report is not None and (word := int(report[0])):
            number, *values = (word >> REPORT_BITS * i & (1 << REPORT_BITS) - 1 for i in range(3))
            file, line, text, texts = self._checks[number - 1]
            raise ir.ExecutionError(
                interleave(texts, values[: len(texts) - 1]), ir.Location(file, line, text)
            )


def _groups_at_once(function: Function) -> int:
    most = _SPILL_BYTES // function.scratch_bytes if function.spills else _MAX_THREADS // function.threads
    return max(most, 1)


def _word(code: str, number: ir.Number) -> int:
    """A scalar as the int64 that PyTorch passes on."""
    if code == "f":
        return int(np.float32(number).view(np.uint32))
    return (int(number) + (1 << 63)) % (1 << 64) - (1 << 63)
