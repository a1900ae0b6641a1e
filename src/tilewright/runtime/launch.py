"""A kernel call that has been read in full."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright import ir
from tilewright.backends.launching import Launcher
from tilewright.runtime import aliasing, side_effects
from tilewright.runtime.aliasing import AliasedPairs, AliasRange
from tilewright.runtime.arguments import Array
from tilewright.runtime.executors import Executor, Program
from tilewright.runtime.signature import Call
from tilewright.runtime.specialization import Specialization


@dataclass
class Launch:
    given: Sequence[Any]  # the run-time arguments, as they were passed, but with tuples and lists flattened
    call: Call
    executor: Executor
    parameters: list[ir.Number]
    specialization: Specialization
    aliased: AliasedPairs
    # The autotuner's choice may hold only for now, or only while each size stays between two bounds.
    is_cacheable: bool = True
    size_bounds: Callable[[int], tuple[int, int]] | None = None

    @property
    def alias_ranges(self) -> list[AliasRange]:
        return aliasing.alias_ranges(self.call.arrays, self.specialization.written)

    @property
    def program(self) -> Program:
        return self.specialization.program(self.executor)

    def run(self, launcher: Launcher | None = None) -> None:
        """A hook may give a launcher of its own."""
        call = self.call
        launcher = launcher or self.program(self.parameters, call.arrays)
        arrays = [
            (x.name, raw) for x, raw in zip(call.arguments, self.given, strict=True) if isinstance(x, Array)
        ]
        side_effects.before_writing(
            dict(arrays[i] for i in self.specialization.written), self.specialization.kernel.location
        )
        launcher(call.pointers)
        if any(array.loan is not None for array in call.arrays):
            self.executor.synchronize()  # the library that lent the array does not know our stream
