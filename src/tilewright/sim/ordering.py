"""Atomics that release and acquire: each element passes on what all that released it had known."""

from __future__ import annotations

from tilewright.sim import races
from tilewright.sim.regions import Region
from tilewright.sim.threads import Thread
from tilewright.sim.vector_clocks import Clock, join


def acquire(thread: Thread, region: Region) -> None:
    released, cells = _released(thread, region)
    for clock in {id(released[cell]): released[cell] for cell in cells if cell in released}.values():
        join(thread.known, clock)


def release(thread: Thread, region: Region) -> None:
    """Clocks are never changed in place, so that the elements of a tile can share one."""
    released, cells = _released(thread, region)
    before = {cell: released.get(cell) for cell in cells}
    after = {}
    for key, clock in {id(clock): clock for clock in before.values()}.items():
        after[key] = dict(thread.known)
        join(after[key], clock or {})
    released.update({cell: after[id(clock)] for cell, clock in before.items()})
    thread.known[thread.agent] += 1


def _released(thread: Thread, region: Region) -> tuple[dict[int, Clock], list[int]]:
    if thread.section is None:
        return {}, []
    return races.history(thread, region).released, races.cells(region).ravel().tolist()
