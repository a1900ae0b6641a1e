"""Copies and MMAs in flight.

Their values move at once. Their accesses carry the stamp of the moment at which they are certain to be
over, so anything that could tell the difference is a race.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tilewright import ir
from tilewright.ir.sparsity import positions_of
from tilewright.sim import accesses, races
from tilewright.sim.events import Event, Multicast, Signal
from tilewright.sim.launch import event_finder
from tilewright.sim.program import THREAD, Frame, Program, Rule, Step, Tile
from tilewright.sim.regions import Region, Window
from tilewright.sim.roles import Block, Role
from tilewright.sim.sparsity import sparse_multiplier
from tilewright.sim.tiles import multiplier
from tilewright.sim.vector_clocks import Moment
from tilewright.sim.verdicts import Race, Remark


def _copy_in(program: Program, op: ir.Op) -> Step:
    site, is_multicast = program.site(op), op.attrs["multicast"]
    source, destination = (Window(program, op, view) for view in op.operands[:2])
    find_own, find_all = event_finder(program, op, False), event_finder(program, op, is_multicast)
    loose = op.attrs.get("loose")
    extent = program.slot(ir.View.of(op.operands[0]).extents[loose]) if loose is not None else 0

    def step(frame: Frame) -> None:
        role, (own,), events = frame[THREAD], find_own(frame), find_all(frame)
        read, written = source.locate(frame), destination.locate(frame)
        if read is not None:
            races.read(role, read, site, own.next_completion)
        if written is not None:
            elements = source.pad(read)[written.box]
            if loose is not None:
                elements = _spoilt(elements, loose, frame[extent])
            if len(events) > 1:
                _multicast(Signal(role, op, role.now), site, events, read, written, elements)
            else:
                races.access(role, written, "write", site, own.next_completion)
                written.write(elements)
        for event in events:
            event.add_copy(role, op)
        own.arrive(role, op)
        for event in events:
            event.complete_if_due()
        role.tick()

    return step


def _spoilt(elements: Tile, axis: int, start: int) -> Tile:
    """With all bits set from `start` on, which is NaN in every float, so that nothing can rely on zeros."""
    spoilt = elements.copy()
    spoilt.view(f"i{spoilt.itemsize}").swapaxes(0, axis)[start:] = -1
    return spoilt


def _multicast(
    signal: Signal, site: int, events: list[Event], source: Region | None, destination: Region, elements: Tile
) -> None:
    """One block's part in a multicast. The first to start it writes all of it, for all."""
    role = signal.role
    targets = {event.block: _in_block(destination, event.block, signal.op) for event in events}
    joinable = (m for m in events[0].multicasts if role.block in m.missing)
    multicast = next((m for m in joinable if _same_elements(m.destination, destination)), None)
    if multicast is None:
        overwritten = {block: races.last_writes(role, target) for block, target in targets.items()}
        multicast = Multicast(signal, source, destination, overwritten, list(targets))
        for event in events:
            target = targets[event.block]
            races.access(role, target, "write", site, event.next_completion)
            target.write(elements)
            event.multicasts.append(multicast)
    elif not _same_elements(multicast.source, source):
        raise Race(
            Remark(
                f"race on {destination}: {role} multicasts {source or 'only zeros'} into it",
                signal.op.location,
            ),
            multicast.first.remark(f"multicasts {multicast.source or 'only zeros'} into it"),
            advice="Each block delivers a share of a multicast, so all must name the same source.",
        )
    else:
        for block, target in targets.items():
            races.judge(role, target, "write", site, multicast.overwritten[block])
    multicast.missing.remove(role.block)
    if not multicast.missing:
        for event in events:
            event.multicasts.remove(multicast)


def _in_block(region: Region, block: Block, op: ir.Op) -> Region:
    """The same elements in another block's shared memory."""
    if region.array.value not in block.arrays:
        raise ir.ExecutionError(
            f"cannot multicast into {region.array.name}, which is private to a role", op.location
        )
    return replace(region, array=block.arrays[region.array.value])


def _same_elements(a: Region | None, b: Region | None) -> bool:
    if a is None or b is None:
        return a is b
    if (a.array.value, a.order, a.extents, a.is_gather) != (b.array.value, b.order, b.extents, b.is_gather):
        return False
    return all(map(np.array_equal, a.indices(), b.indices())) if a.is_gather else a.key == b.key


def _copy_out(program: Program, op: ir.Op) -> Step:
    site = program.site(op)
    source, destination = (Window(program, op, view) for view in op.operands)

    def step(frame: Frame) -> None:
        role = frame[THREAD]
        moment, written = role.copies_out.begin(), destination.locate(frame)
        if written is not None:
            read = source.locate(frame, written.extents)
            if read is not None:
                races.read(role, read, site, moment)
            elements = source.pad(read)[written.box]
            if "add" in op.attrs:
                accesses.update(role, written, "add", [elements], site, moment)
            else:
                races.access(role, written, "write", site, moment)
                written.write(elements)
        role.machine.changes += 1

    return step


def _copy_wait(program: Program, op: ir.Op) -> Step:
    def step(frame: Frame) -> None:
        role = frame[THREAD]
        role.copies_out.wait(role.known, op.attrs["pending"])

    return step


def _mma_operand(program: Program, op: ir.Op, value: ir.Value) -> Callable[[Frame, Moment], Tile]:
    if value.type.kind == "tile":
        slot = program.slot(value)
        return lambda frame, moment: frame[slot]
    site, window = program.site(op), Window(program, op, value)

    def read(frame: Frame, moment: Moment) -> Tile:
        region = window.locate(frame)
        if region is not None:
            races.read(frame[THREAD], region, site, moment)
        return window.pad(region)

    return read


def _mma(program: Program, op: ir.Op) -> Step:
    a, b = (_mma_operand(program, op, value) for value in op.operands[:2])
    out, acc, accumulate, *positions = program.slots([op.result, *op.operands[2:]])
    tf32 = not op.attrs.get("exact")
    multiply: Callable[..., Tile] = multiplier(op.operands[0].dtype, op.result.dtype, tf32=tf32)
    multiply = multiply if positions_of(op) is None else sparse_multiplier(op)

    def step(frame: Frame) -> None:
        role: Role = frame[THREAD]
        moment = role.mmas.begin()
        product = multiply(a(frame, moment), b(frame, moment), *(frame[slot] for slot in positions))
        if frame[accumulate]:
            product += frame[acc]
        frame[out] = role.accumulators[moment, op] = product

    return step


def _mma_wait(program: Program, op: ir.Op) -> Step:
    def step(frame: Frame) -> None:
        role = frame[THREAD]
        role.mmas.wait(role.known, op.attrs["pending"])

    return step


def _turn(program: Program, op: ir.Op) -> Step:
    """A role's warpgroups are one thread here."""
    return lambda frame: None


RULES: dict[str, Rule] = {
    "copy_in": _copy_in,
    "copy_out": _copy_out,
    "copy_wait": _copy_wait,
    "mma": _mma,
    "mma_wait": _mma_wait,
    "turn_wait": _turn,
    "turn_pass": _turn,
}
