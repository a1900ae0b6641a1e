"""The specialisations of a kernel, and which one serves a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilewright import frontend, ir
from tilewright.backends import host
from tilewright.ir import dtypes
from tilewright.ir.facts import SMALL
from tilewright.ir.host import admits
from tilewright.runtime import aliasing, executors
from tilewright.runtime.aliasing import AliasedPairs
from tilewright.runtime.arguments import Argument, Array
from tilewright.runtime.locks import compiling
from tilewright.runtime.signature import Call
from tilewright.runtime.tensor_spec import VECTOR_BYTES

MAX_SPECIALIZATIONS = 512  # of one kernel
MAX_STALE = 16  # of one kind of call; they serve again if what they read changes back


class Specialization:
    """One specialisation of a kernel, and what has been built from it."""

    def __init__(self, kernel: ir.Kernel, captures: frontend.Captures, array_count: int) -> None:
        self.kernel = kernel
        self.captures = captures
        self.serves = requirements_guard(kernel)
        self.written = executors.written_arguments(kernel)
        self.pairs_at_risk = aliasing.pairs_at_risk(array_count, self.written)
        self._programs: dict[tuple[executors.Executor, bool], executors.Program] = {}

    def program(self, executor: executors.Executor) -> executors.Program:
        key = executor, executors.is_debugging()
        if key not in self._programs:
            with compiling(self.kernel.location):
                if key not in self._programs:
                    self._programs[key] = executor.load(self.kernel)
        return self._programs[key]


class Specializations:
    def __init__(self, function: frontend.Helper, options: ir.Options) -> None:
        self.function = function
        self.options = options
        self._by_kind: dict[Any, Sequence[Specialization]] = {}

    def location(self) -> ir.Location:
        source = self.function.source
        return source.location(source.tree, None)

    def select(
        self, names: Sequence[str], call: Call, parameters: Sequence[ir.Number], aliased: AliasedPairs = ()
    ) -> Specialization:
        """The one for a call whose `aliased` arrays overlap. Raises if the call fails an assert."""
        kind = call.traits, aliased
        for specialization in self._by_kind.get(kind, ()):
            if specialization.serves(parameters) and not specialization.captures.changed():
                return specialization
        with compiling(self.location()):
            known = self._by_kind.get(kind, ())
            current = [specialization for specialization in known if not specialization.captures.changed()]
            for specialization in current:
                if admits(specialization.kernel, parameters):  # another thread has just built it
                    return specialization
            groups = aliasing.groups(len(call.arrays), aliased)
            kinds = {name: _kind(x, groups) for name, x in zip(names, call.arguments, strict=True)}
            built = frontend.build(self.function, kinds, call.constants, parameters, self.options)
            specialization = Specialization(*built, len(call.arrays))
            stale = [old for old in known if old not in current]
            self._by_kind.pop(kind, None)  # so that kinds stay in the order of their last build
            self._by_kind[kind] = *current, specialization, *stale[:MAX_STALE]
            if sum(map(len, self._by_kind.values())) > MAX_SPECIALIZATIONS:
                self._drop_oldest()
            return specialization

    def _drop_oldest(self) -> None:
        kind, (_, *others) = next(iter(self._by_kind.items()))
        if others:
            self._by_kind[kind] = others
        else:
            del self._by_kind[kind]


def requirements_guard(kernel: ir.Kernel) -> Callable[[Sequence[ir.Number]], bool]:
    """A function that tells whether every `require` of the kernel holds for some parameters."""
    needed: set[ir.Value] = set()
    for op in reversed(kernel.body.ops):
        if op.name == "require":
            needed.add(op.operands[0])
        elif needed.intersection(op.results):
            needed.update(op.operands)
    values, lines = host.Values(), ["def run(parameters):"]
    for op in kernel.body.ops:
        if op.name == "require":
            lines.append(f"if not {values[op.operands[0]]}: return False")
        elif needed.intersection(op.results):
            # What is known of a value may rest on the very requirements that are being tested.
            lines.append(f"{values[op.result]} = {values.expression(op, trusts_facts=False)}")
    return host.function("\n    ".join([*lines, "return True"]))


def _kind(x: Argument, groups: list[int]) -> frontend.TensorKind | frontend.ScalarKind | None:
    """What the kernel may assume of an argument. An array takes its group off the front of `groups`."""
    if isinstance(x, Array):
        return x.spec.kind(not x.pointer % VECTOR_BYTES, groups.pop(0))
    if x is None:
        return None
    if type(x) is int:
        return frontend.ScalarKind(dtypes.int64, ir.Facts(-SMALL, SMALL) if abs(x) <= SMALL else None)
    return frontend.ScalarKind(dtypes.bool_ if isinstance(x, bool) else dtypes.float64)
