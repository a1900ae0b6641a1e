"""Writes a replay that reads its free sizes from the call, tests the guards on them and computes the rest."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Container, Sequence
from typing import Any

from torch import Tensor

from tilewright.backends.launching import CacheableProgram
from tilewright.ir.facts import SMALL
from tilewright.ops.core.replay_writer import Place, ReplayWriter
from tilewright.ops.core.symbolic.caching import holds
from tilewright.ops.core.symbolic.shape_env import ShapeEnv
from tilewright.ops.core.symbolic.sizes import Size, has_sizes, pinned, simplified, spelled
from tilewright.ops.core.tensors import Geometry
from tilewright.runtime.arguments import Array
from tilewright.runtime.call_cache import Values
from tilewright.runtime.call_cache.codegen import items, require
from tilewright.runtime.launch import Launch
from tilewright.runtime.specialization import Chosen, Specialization
from tilewright.runtime.tensor_spec import VECTOR_BYTES, TensorSpec

Dim = tuple[int, int]  # an argument's position, and a position among its sizes and then its strides


class SymbolicWriter(ReplayWriter):
    def __init__(self, values: Values, free: Container[Dim]) -> None:
        super().__init__(values)
        self._env, self._symbols = ShapeEnv(), dict[int, Any]()
        self._positions = [int(name.removeprefix("x")) for name in self.tensors]
        self.given_geometries = [self._with_symbols(values[i], i, free) for i in self._positions]
        self.roots = [x._replace(geometry=y) for x, y in zip(self.roots, self.given_geometries, strict=True)]

    def _with_symbols(self, x: Tensor, position: int, free: Container[Dim]) -> Geometry:
        """Equal numbers share a symbol, and a stride is a product of sizes if it can be.

        0 and 1 are never free, since torch and the kernels treat them apart.
        """

        def symbol(value: int) -> Any:
            if value not in self._symbols:
                self._symbols[value] = self._env.input(value)
            return self._symbols[value]

        is_free = [n > 1 and (position, j) in free for j, n in enumerate((*x.shape, *x.stride()))]
        shape = [symbol(n) if is_free[axis] else n for axis, n in enumerate(x.shape)]
        strides, spans = list[Any](x.stride()), dict[int, Any]()
        for axis in sorted(range(x.ndim), key=lambda axis: (x.stride(axis), x.shape[axis])):
            if is_free[x.ndim + axis]:
                span = spans.get(strides[axis])
                strides[axis] = span if isinstance(span, Size) else symbol(strides[axis])
            spans[x.shape[axis] * x.stride(axis)] = shape[axis] * strides[axis]
        return Geometry(tuple(shape), tuple(strides))

    def dims_behind(self, size: Size) -> set[Dim]:
        inputs = self._env.inputs_of(size)
        return {
            (i, j)
            for i, geometry in zip(self._positions, self.given_geometries, strict=True)
            for j, n in enumerate((*geometry.shape, *geometry.strides))
            if self._env.inputs_of(n) & inputs
        }

    def name(self, value: Any) -> str:
        if isinstance(value, Size):
            return spelled(value)
        return (
            items(map(self.name, value)) if type(value) is tuple and has_sizes(value) else super().name(value)
        )

    def launch(self, launch: Launch, places: Sequence[Place], *, may_go_stale: bool) -> None:
        """Reads the call as the runtime does, which guards all that its specialisation rests on."""
        numbers = [[place.geometry for place in places], launch.given]
        pinned([place.offset % VECTOR_BYTES for place in places])
        # An autotuned kernel chooses by its sizes.
        if launch.size_bounds is None and (general := _with_symbolic_sizes(launch, places)):
            launch = general
        else:
            pinned(numbers)
        for i, j, low, high in launch.alias_ranges:
            if places[i].root == places[j].root:
                bool(low < places[j].offset - places[i].offset < high)  # guards whether these views overlap
        super().launch(launch, places, may_go_stale=may_go_stale)

    def _launch_lines(self, launch: Launch, pointers: Sequence[str]) -> list[str]:
        program, parameters = launch.program, simplified(launch.parameters)
        if not has_sizes(parameters):
            return super()._launch_lines(dataclasses.replace(launch, parameters=parameters), pointers)
        assert isinstance(program, CacheableProgram)
        usual = f"{self.name(program.prepare)}({self.name(tuple(parameters))})([{', '.join(pointers)}])"
        lines = program.write(parameters, pointers, self.name)
        return [usual] if lines is None else lines

    def _with_size_guards(self, lines: list[str]) -> list[str]:
        """Each symbol is read where it first stands alone, and what is made of it elsewhere is tested."""
        given = simplified(self.given_geometries)  # only now is it known which sizes are still free
        free = ([[n if isinstance(n, int) else None for n in x[part]] for x in given] for part in (0, 1))
        self.guard(self.tensors_match(*free))
        reads, tests, known = [], list[str](), set()
        for tensor, geometry in zip(self.tensors, given, strict=True):
            for numbers, attribute in ((geometry.shape, "shape"), (geometry.strides, "stride()")):
                names = []
                for n in numbers:
                    name = text = "_" if isinstance(n, int) else spelled(n)
                    if text != "_" and (text in known or not text.isalnum()):
                        name = f"m{len(tests)}"
                        tests.append(f"{name} == {text}")
                    known.add(name)
                    names.append(name)
                if set(names) - {"_"}:
                    reads.append(f"[{', '.join(names)}] = {tensor}.{attribute}")
        self.scope |= self._env.scope
        return [*reads, require(tests), *self._env.code(lines, "return MISS"), *lines]


def _serves(specialization: Specialization, parameters: Sequence[Any]) -> bool:
    if not isinstance(specialization, Chosen):
        return specialization.serves(parameters)
    return specialization.admits(parameters) and holds(
        specialization.is_chosen, specialization.measure(parameters)
    )


def _with_symbolic_sizes(launch: Launch, places: Sequence[Place]) -> Launch | None:
    geometries, arrays, parameters = (
        (place.geometry for place in places),
        [],
        list[Any](launch.parameters[:1]),
    )
    for raw, x in zip(launch.given, launch.call.arguments, strict=True):
        if isinstance(x, Array):
            shape, strides, _ = simplified(next(geometries))
            arrays.append(dataclasses.replace(x, spec=TensorSpec(x.dtype, shape, strides)))
            parameters += arrays[-1].spec.slots
        elif isinstance(raw, Size) and type(x) is int and abs(raw) <= SMALL:
            parameters.append(raw)
        elif x is not None:
            pinned(raw)
            parameters.append(x)
    specialization = launch.specialization
    if not _serves(specialization, parameters) or any(
        arrays[i].spec.repeats_elements() for i in specialization.written
    ):
        return None
    call = copy.copy(launch.call)
    call.arrays = arrays
    return dataclasses.replace(launch, call=call, parameters=parameters)
