"""Writes a recorded call as an entry of the call cache: guards, then allocations and launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright import torch_internals
from tilewright.backends.launching import NO_SHORTCUT, recent_launches
from tilewright.ops.core.tensors import Geometry, geometry_of
from tilewright.runtime import hooks
from tilewright.runtime.call_cache import Entry, Values
from tilewright.runtime.call_cache.codegen import EntryWriter, require
from tilewright.runtime.launch import Launch
from tilewright.runtime.tensor_spec import VECTOR_BYTES


class Root(NamedTuple):
    """A tensor that a replay holds: one that it was given, or else one that it makes."""

    name: str
    tensor: Tensor
    geometry: Any  # None for what autograd gave


class Place(NamedTuple):
    """Any tensor, by where it starts in a root."""

    root: int
    offset: Any  # in bytes
    geometry: Any


class ReplayWriter(EntryWriter):
    def __init__(self, values: Values) -> None:
        super().__init__(values)
        self.roots = [Root(name, x, geometry_of(x)) for name, x in self.tensors.items()]
        self.written: set[int] = set()  # roots
        self._steps: list[str | int] = []  # a line, or a root to allocate
        self._launch_guards: list[str] = []
        self._is_delegated = False

    def allocate(self, x: Tensor, geometry: Geometry) -> int:
        self._steps.append(root := len(self.roots))
        self.roots.append(Root(f"t{root}", x, geometry))
        return root

    def zero(self, x: Tensor, place: Place) -> bool:
        """Only a whole root can be cleared."""
        self._steps.append(f"{self.roots[place.root].name}.zero_()")
        return x is self.roots[place.root].tensor

    def delegate(self, function: Callable[..., Any], arguments: Sequence[str], result: Any) -> range:
        """Gives the roots of the results."""
        first, self._is_delegated = len(self.roots), True
        outputs = result if isinstance(result, tuple) else (result,)
        self.roots += [Root(f"t{first + i}", x, None) for i, x in enumerate(outputs)]
        names = ", ".join(root.name for root in self.roots[first:])
        call = f"{self.name(function)}({', '.join(arguments)})"
        self._steps.append(f"[{names}] = {call}" if outputs is result else f"{names} = {call}")
        return range(first, len(self.roots))

    def launch(self, launch: Launch, places: Sequence[Place], *, may_go_stale: bool) -> None:
        pointers = [
            f"p{x.root} + {self.name(x.offset)}" if type(x.offset) is not int or x.offset else f"p{x.root}"
            for x in places
        ]
        for i, j, low, high in launch.alias_ranges:
            if places[i].root != places[j].root and max(places[i].root, places[j].root) < len(self.tensors):
                meet = f"{self.name(low)} < {pointers[j]} - ({pointers[i]}) < {self.name(high)}"
                self._launch_guards.append(meet if (i, j) in launch.aliased else f"not {meet}")
        if may_go_stale:
            self._launch_guards.append(f"not {self.name(launch.specialization.captures.changed)}()")
        self.written.update(places[i].root for i in launch.specialization.written)
        self._steps += self._launch_lines(launch, pointers)

    def write(self, result: Any, outputs: Sequence[tuple[Tensor, Place] | None]) -> Entry | None:
        """None if autograd would have to see more than one call, or a view being made."""
        given, found = len(self.tensors), [pair for pair in outputs if pair]
        if self._is_delegated and len(self._steps) > 1:
            return None
        for x, (root, offset, geometry) in found:
            name, whole, form = self.roots[root]
            if x is whole:
                continue
            if self._is_delegated or root < given or x.dtype != whole.dtype:
                return None
            # A result that covers its allocation is allocated in its own shape, which saves making a view.
            is_alone = [place.root for _, place in found].count(root) == 1
            if (
                is_alone
                and not offset
                and geometry.numel == form.numel
                and geometry.is_dense()
                and form.is_dense()
            ):
                self.roots[root] = Root(name, x, geometry)
        results = [self._result(*pair) if pair else "None" for pair in outputs]
        if isinstance(result, (tuple, list)):
            results = [f"{self.name(getattr(result, '_make', type(result)))}([{', '.join(results)}])"]
        addressed = range(0 if self._is_delegated else given)  # a delegate tests the addresses itself
        lines = [
            *map(self._address, addressed),
            require([*map(self._alignment, addressed), *self._launch_guards]),
            self.before_writing(self.roots[root].name for root in sorted(self.written) if root < given),
            *(line for x in self._steps for line in (self._allocation(x) if isinstance(x, int) else [x])),
            f"return {results[0]}",
        ]
        scalars = [(f"x{i}", x) for i, x in enumerate(self.values) if not isinstance(x, Tensor)]
        lines = self._with_size_guards(lines)
        self.guard(
            *(self.equals(*pair) for pair in scalars),
            f"{self.name(torch_internals.global_state_guard())}()",
            torch_internals.unobserved_guard(self.name),
            f"not {self.name(torch_internals.has_function_mode)}()",
            f"not {self.name(torch_internals.has_dispatch_mode)}()",
            f"not ({self.name(hooks.installed)} and {self.name(hooks.current)}())",
        )
        return self.finish(lines)

    def _address(self, root: int) -> str:
        return f"p{root} = {self.roots[root].name}.data_ptr()"

    def _alignment(self, root: int) -> str:
        x = self.roots[root].tensor
        return (
            f"p{root} and p{root} & {VECTOR_BYTES - 1} == {x.data_ptr() % VECTOR_BYTES}"
            if x.numel()
            else "True"
        )

    def _allocation(self, root: int) -> list[str]:
        name, x, geometry = self.roots[root]
        empty = torch_internals.empty_strided(x.device, torch.are_deterministic_algorithms_enabled())
        arguments = ", ".join(map(self.name, (geometry.shape, geometry.strides, x.dtype)))
        return [f"{name} = {self.name(empty)}({arguments})", self._address(root)]

    def _result(self, x: Tensor, place: Place) -> str:
        name, whole, _ = self.roots[place.root]
        if x is whole:
            return name
        view = place.geometry.shape, place.geometry.strides, place.offset // x.itemsize
        return f"{name}.as_strided({', '.join(map(self.name, view))})"

    # `SymbolicWriter` overrides the rest.

    def _launch_lines(self, launch: Launch, pointers: Sequence[str]) -> list[str]:
        launcher, listed = launch.program(launch.parameters, launch.call.arrays), ", ".join(pointers)
        call = f"{self.name(launcher)}([{listed}])"
        if (shortcut := recent_launches(launcher)) is NO_SHORTCUT:
            return [call]
        stream, recent = map(self.name, shortcut)
        return [f"start = {recent}(({stream}(), {listed}))", f"if start is None or start(): {call}"]

    def _with_size_guards(self, lines: list[str]) -> list[str]:
        self.guard(self.tensors_match(None, None))
        return lines
