"""The specialisations of a kernel, and which one serves a call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright import frontend, ir
from tilewright.ir import dtypes
from tilewright.ir.facts import SMALL
from tilewright.ir.host import admits
from tilewright.runtime import executors, guards, overlaps
from tilewright.runtime.arguments import Argument, Array
from tilewright.runtime.binding import Call
from tilewright.runtime.layouts import VECTOR_BYTES
from tilewright.runtime.locks import compiling
from tilewright.runtime.overlaps import Overlaps

MAX_VARIANTS = 512  # of one kernel
MAX_STALE = 16  # of one kind of call; they serve again if what they read changes back


class Variant:
    """One specialisation of a kernel, and what has been built from it."""

    def __init__(self, kernel: ir.Kernel, captures: frontend.Captures, array_count: int) -> None:
        self.kernel = kernel
        self.captures = captures
        self.serves = guards.guard(kernel)
        self.written = executors.written_arguments(kernel)
        self.pairs_at_risk = overlaps.pairs_at_risk(array_count, self.written)
        self._programs: dict[tuple[executors.Executor, object], executors.Program] = {}

    def program(self, executor: executors.Executor) -> executors.Program:
        key = executor, executors.debug_setting()
        if key not in self._programs:
            with compiling:
                if key not in self._programs:
                    self._programs[key] = executor.load(self.kernel)
        return self._programs[key]


class Variants:
    def __init__(self, function: frontend.Helper, options: ir.Options) -> None:
        self.function = function
        self.options = options
        self._by_kind: dict[Any, Sequence[Variant]] = {}

    def select(
        self, names: Sequence[str], call: Call, parameters: Sequence[ir.Number], shared: Overlaps = ()
    ) -> Variant:
        """The variant for a call whose `shared` arrays overlap. Raises if the call fails an assert."""
        kind = call.traits, shared
        for variant in self._by_kind.get(kind, ()):
            if variant.serves(parameters) and not variant.captures.changed():
                return variant
        with compiling:
            known = self._by_kind.get(kind, ())
            current = [variant for variant in known if not variant.captures.changed()]
            for variant in current:
                if admits(variant.kernel, parameters):  # another thread has just built it
                    return variant
            groups = overlaps.groups(len(call.arrays), shared)
            kinds = {name: _kind(x, groups) for name, x in zip(names, call.arguments, strict=True)}
            built = frontend.build(self.function, kinds, call.constants, parameters, self.options)
            variant = Variant(*built, len(call.arrays))
            stale = [old for old in known if old not in current]
            self._by_kind.pop(kind, None)  # so that kinds stay in the order of their last build
            self._by_kind[kind] = *current, variant, *stale[:MAX_STALE]
            if sum(map(len, self._by_kind.values())) > MAX_VARIANTS:
                self._drop_oldest()
            return variant

    def _drop_oldest(self) -> None:
        kind, (_, *others) = next(iter(self._by_kind.items()))
        if others:
            self._by_kind[kind] = others
        else:
            del self._by_kind[kind]


def _kind(x: Argument, groups: list[int]) -> frontend.TensorKind | frontend.ScalarKind | None:
    """What the kernel may assume of an argument. An array takes its group off the front of `groups`."""
    if isinstance(x, Array):
        return x.layout.kind(not x.pointer % VECTOR_BYTES, groups.pop(0))
    if x is None:
        return None
    if type(x) is int:
        return frontend.ScalarKind(dtypes.int64, ir.Facts(-SMALL, SMALL) if abs(x) <= SMALL else None)
    return frontend.ScalarKind(dtypes.bool_ if isinstance(x, bool) else dtypes.float64)
