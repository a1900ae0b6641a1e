"""Finds races between ranks, from a log of their accesses to windows."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tilewright import ir
from tilewright.sim.program import Tile
from tilewright.sim.vector_clocks import Moment
from tilewright.sim.verdicts import Race, Remark

if TYPE_CHECKING:
    from tilewright.sim.regions import Region

_VERBS = {
    "read": "reads", "write": "writes", "atomic": "atomically updates", "notify": "notifies",
    "wait": "waits for",
}  # fmt: skip
# Atomics are not among these: a GPU's are atomic only within that GPU.
_HARMLESS = ({"read"}, {"wait"}, {"read", "wait"}, {"notify", "wait"})
_ADVICE = (
    "Only flags order ranks: one calls tw.notify after its access, and the other tw.wait before its own."
)


class Access(NamedTuple):
    region: Region
    kind: str
    op: ir.Op
    actor: str
    moment: Moment

    def remark(self, before: str = "", after: str = "") -> Remark:
        return Remark(f"{before}{self.actor} {_VERBS[self.kind]} it{after}", self.op.location)


def addresses(region: Region) -> Tile:
    """The address of each element of `region.array.data[region.key]`."""
    data = region.array.data
    steps = (index * stride for index, stride in zip(region.indices(), data.strides, strict=True))
    return np.asarray(sum(steps, start=data.ctypes.data))


class WindowLog:
    def __init__(self) -> None:
        self.windows: list[range] = []  # of addresses
        # For the end of each loop of each rank, its accesses with the first and last byte of each.
        self._log: dict[Moment, list[tuple[int, int, Access]]] = {}

    def add(self, access: Access, loop_end: Moment, is_over: Callable[[Moment], bool]) -> None:
        data = access.region.array.data
        if not any(data.ctypes.data in window for window in self.windows):
            return
        starts = addresses(access.region)
        first, last = int(starts.min()), int(starts.max()) + data.itemsize - 1
        for end, accesses in self._log.items():
            if end.agent == loop_end.agent or is_over(end):
                continue
            for low, high, other in accesses:
                may_clash = low <= last and first <= high and {access.kind, other.kind} not in _HARMLESS
                if may_clash and not is_over(other.moment):
                    _require_apart(access, starts, other)
        self._log.setdefault(loop_end, []).append((first, last, access))


def _require_apart(access: Access, starts: Tile, other: Access) -> None:
    theirs = np.sort(addresses(other.region), axis=None)
    low, high = starts - other.region.array.data.itemsize, starts + access.region.array.data.itemsize
    shared = np.asarray(np.searchsorted(theirs, low, "right") < np.searchsorted(theirs, high, "left"))
    if shared.any():
        raise Race(
            access.remark(before=f"race on {access.region.name_first(shared)}: "),
            other.remark(after=", and may not have finished"),
            advice=_ADVICE,
        )
