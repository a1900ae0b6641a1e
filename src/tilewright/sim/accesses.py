"""Arguments, arrays, and the loads, stores and atomics that a thread does itself."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from tilewright import ir
from tilewright.ir import scalars
from tilewright.ir.functions import Function
from tilewright.ir.ordering import acquires, releases
from tilewright.sim import ordering, races
from tilewright.sim.arrays import Array, may_repeat
from tilewright.sim.elementwise import arithmetic
from tilewright.sim.program import THREAD, Frame, Program, Rule, Step, Tile, nothing
from tilewright.sim.regions import Region, Window
from tilewright.sim.roles import Role
from tilewright.sim.threads import Thread
from tilewright.sim.vector_clocks import Moment


def _param(program: Program, op: ir.Op) -> Step:
    out, slot, dtype = program.slot(op.result), op.attrs["slot"], op.result.dtype

    def step(frame: Frame) -> None:
        frame[out] = scalars.convert(frame[THREAD].machine.scalars[slot], dtype)

    return step


def _tensor(program: Program, op: ir.Op) -> Step:
    out, layout = program.slot(op.result), program.reader(op.operands)

    def step(frame: Frame) -> None:
        frame[out] = frame[THREAD].machine.arguments.array(op, layout(frame))

    return step


def _shared(program: Program, op: ir.Op) -> Step:
    out = program.slot(op.result)

    def step(frame: Frame) -> None:
        thread = frame[THREAD]
        frame[out] = array = Array.unwritten(op.result, op.result.shape)
        if isinstance(thread, Role):
            array.place = str(thread.block)
            if thread.role is None:
                thread.block.arrays[op.result] = array

    return step


def _load(program: Program, op: ir.Op) -> Step:
    out, site, window = program.slot(op.result), program.site(op), Window(program, op, op.operands[0])

    def step(frame: Frame) -> None:
        region = window.locate(frame)
        if region is not None:
            races.read(frame[THREAD], region, site)
        tile = window.pad(region)
        frame[out] = tile if window.shape else tile.item()

    return step


def _store(program: Program, op: ir.Op) -> Step:
    x, site, window = program.slot(op.operands[1]), program.site(op), Window(program, op, op.operands[0])

    def step(frame: Frame) -> None:
        region = window.locate(frame)
        if region is not None:
            thread = frame[THREAD]
            races.access(thread, region, "write", site)
            region.write(np.asarray(frame[x], window.dtype)[region.box])
            thread.machine.changes += 1

    return step


@functools.cache
def _combiner(kind: str, dtype: ir.DType) -> Function:
    bits = f"u{dtype.itemsize}"
    if kind == "exchange":
        return lambda old, x: x
    if kind == "cas":
        return lambda old, x, expected: np.where(old.view(bits) == expected.view(bits), x, old)
    return arithmetic(kind, dtype, dtype)


def _rounds(region: Region) -> Iterator[tuple[Region, Any]]:
    """Splits a region into parts that name no element twice, each with its place within the extents."""
    data = region.array.data
    if not region.extents or not (region.is_gather or may_repeat(data)):
        yield region, ...
        return
    indices = [index.transpose(region.order or range(index.ndim)).ravel() for index in region.indices()]
    addresses = np.sum([index * stride for index, stride in zip(indices, data.strides, strict=True)], axis=0)
    order = np.argsort(addresses, kind="stable")
    repeats = np.arange(order.size) - np.searchsorted(addresses[order], addresses[order])
    for turn in range(repeats.max() + 1):
        chosen = order[repeats == turn]
        part = Region(region.array, tuple(index[chosen] for index in indices), None, chosen.shape)
        yield part, np.unravel_index(chosen, region.extents)


def update(
    thread: Thread, region: Region, kind: str, operands: list[Tile], site: int, moment: Moment | None = None
) -> Tile:
    """Makes an atomic of each element, and gives what they held."""
    races.access(thread, region, "atomic", site, moment)
    if kind != "exchange":
        races.require_written(thread, region, site)
    combine, found = _combiner(kind, region.array.value.dtype), np.empty_like(operands[0])
    for part, where in _rounds(region):
        found[where] = old = np.array(part.read())
        new: Tile = combine(old, *(x[where] for x in operands))
        part.write(new)
        thread.machine.changes += new.tobytes() != old.tobytes()
    return found


def _atomic(program: Program, op: ir.Op) -> Step:
    site, window = program.site(op), Window(program, op, op.operands[0])
    operands, write = program.reader(op.operands[1:]), program.writer(op.results)

    def step(frame: Frame) -> None:
        region, found = window.locate(frame), np.zeros(window.shape, window.dtype)
        if region is not None:
            box = region.box
            xs = [np.broadcast_to(np.asarray(x, window.dtype), window.shape)[box] for x in operands(frame)]
            found[box] = update(frame[THREAD], region, op.attrs["kind"], xs, site)
            if acquires(op):
                ordering.acquire(frame[THREAD], region)
            if releases(op):
                ordering.release(frame[THREAD], region)
        write(frame, [found if window.shape else found.item()])

    return step


RULES: dict[str, Rule] = {
    "param": _param,
    "tensor": _tensor,
    "of_step": lambda program, op: program.call(op, lambda step, *choices: choices[step]),
    "require": nothing,  # the runtime has checked it
    "shared": _shared,
    "view": nothing,  # its users work it out
    "load": _load,
    "store": _store,
    "atomic": _atomic,
}
