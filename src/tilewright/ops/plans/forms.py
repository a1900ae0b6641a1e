"""The forms of a recorded call's tensors, and what a kernel makes of them, when some sizes are symbolic."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tilewright.backends.launching import Sized
from tilewright.ir.facts import SMALL
from tilewright.ops.plans import symbols
from tilewright.ops.plans.geometry import Geometry
from tilewright.ops.plans.symbols import Size
from tilewright.ops.plans.traces import Trace
from tilewright.runtime import jit, overlaps
from tilewright.runtime.arguments import Array
from tilewright.runtime.binding import Call
from tilewright.runtime.layouts import VECTOR_BYTES, Layout

Slot = tuple[int, int]  # an argument's position, and a position among its sizes and then its strides


class Place(NamedTuple):
    """A tensor, by where it starts in one of the roots: the call's tensors and then its allocations."""

    root: int
    offset: Any  # in bytes
    geometry: Geometry | None  # unknown for what autograd gave


class Reading(NamedTuple):
    """A kernel call whose numbers may be symbolic."""

    program: Sized
    parameters: list[Any]
    clashes: list[overlaps.Clash]


def geometry_of(x: Tensor) -> Geometry:
    return Geometry(tuple(x.shape), x.stride())


def given_geometries(values: Sequence[Any], free: Container[Slot], trace: Trace) -> dict[int, Geometry]:
    """By first position. Equal numbers share an unknown, and a stride is a product of sizes if it can be.

    0 and 1 are never free, since torch and the kernels treat them apart.
    """
    known: dict[int, Any] = {}

    def unknown(value: int) -> Any:
        if value not in known:
            known[value] = trace.input(value)
        return known[value]

    found = {}
    for i, x in enumerate(values):
        if isinstance(x, Tensor) and not any(x is earlier for earlier in values[:i]):
            is_free = [n > 1 and (i, j) in free for j, n in enumerate((*x.shape, *x.stride()))]
            shape = [unknown(n) if is_free[axis] else n for axis, n in enumerate(x.shape)]
            strides, spans = list[Any](x.stride()), dict[int, Any]()
            for axis in sorted(range(x.ndim), key=lambda axis: (x.stride(axis), x.shape[axis])):
                if is_free[x.ndim + axis]:
                    span = spans.get(strides[axis])
                    strides[axis] = span if isinstance(span, Size) else unknown(strides[axis])
                spans[x.shape[axis] * x.stride(axis)] = shape[axis] * strides[axis]
            found[i] = Geometry(tuple(shape), tuple(strides))
    return found


def read(
    kernel: jit.Kernel, given: Sequence[Any], constants: dict[str, Any], places: Sequence[Place]
) -> Reading | None:
    """Reads a call as the runtime does, which guards all that its specialisation rests on.

    Gives None, and pins every number, where only the call's own plan can serve.
    """
    numbers = [[place.geometry for place in places], given]
    for place in places:
        int(place.offset % VECTOR_BYTES)
    # A tuned kernel chooses by its sizes.
    if type(kernel) is jit.Kernel and symbols.has_sizes(symbols.settled(numbers)):
        call, variant, executor = jit.resolve(kernel, symbols.value_of(given), constants)
        if isinstance(program := variant.program(executor), Sized):
            call, slots = _with_symbols(call, given, places)
            parameters = [executor.sm_count, *slots]
            is_repeated = any(call.arrays[i].layout.repeats_elements() for i in variant.written)
            if variant.serves(parameters) and not is_repeated:
                return Reading(program, parameters, overlaps.clashes(call.arrays, variant.pairs_at_risk))
    symbols.pinned(numbers)
    return None


def _with_symbols(call: Call, given: Sequence[Any], places: Sequence[Place]) -> tuple[Call, list[Any]]:
    geometries, arguments, slots = (place.geometry for place in places), list[Any](), list[Any]()
    for raw, x in zip(given, call.arguments, strict=True):
        if isinstance(x, Array):
            geometry = next(geometries)
            assert geometry is not None
            x = dataclasses.replace(x, layout=Layout(x.dtype, geometry.shape, geometry.strides))
            slots += x.layout.slots
        elif isinstance(raw, Size) and type(x) is int and abs(raw) <= SMALL:
            slots.append(raw)
        elif x is not None:
            symbols.pinned(raw)
            slots.append(x)
        arguments.append(x)
    return Call(arguments, call.constants), slots
