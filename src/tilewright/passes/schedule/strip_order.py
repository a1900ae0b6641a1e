"""Orders the loads, arithmetic and stores of an epilogue's strips among the steps of the loops over K."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright.passes.schedule.epilogue import Epilogue, Staging
from tilewright.passes.schedule.strips import Strips

_FETCH_STEPS = 2  # between two fetches; a burst of them would hold up the operands


@dataclass(frozen=True, eq=False)
class Subtile:
    """The strips that leave together, from one slot of the staging."""

    epilogue: Epilogue
    start: int
    staging: Staging
    slot: int

    @property
    def stop(self) -> int:
        return self.start + self.epilogue.subtile.shape[1]


@dataclass(frozen=True)
class Fetch:
    """TMA brings a subtile's addend into its slot."""

    subtile: Subtile
    pending: int  # the stores that have started since the one that last read the slot


@dataclass(frozen=True)
class Load:
    """Threads load the rest of what the strip at this column reads."""

    start: int


@dataclass(frozen=True)
class Write:
    """The strip at this column is computed, and written to its subtiles."""

    start: int
    subtiles: dict[Subtile, int | None]  # with `pending`, for those whose slot has yet to be waited for


@dataclass(frozen=True)
class LoadVectors:
    """In the accumulator's layout, each thread would need registers for a quarter of each vector."""


@dataclass(frozen=True)
class StoreVectors:
    """So they wait in shared memory, where they replace those of the tile before."""


Action = Fetch | Load | Write | LoadVectors | StoreVectors


class StripOrder:
    """What is done for a tile: `early` in its own loop over K, `at_once` after it, and `late` in the next.

    Actions in a loop are listed under the number of steps that come before them.
    """

    def __init__(self, strips: Strips, staged: dict[Epilogue, Staging]) -> None:
        self._strips, self._subtiles = strips, list[Subtile]()
        for start in range(0, strips.columns, strips.width):
            for epilogue, staging in ((x, y) for x, y in staged.items() if start % x.subtile.shape[1] == 0):
                slot = sum(x.staging is staging for x in self._subtiles) % staging.slots
                self._subtiles.append(Subtile(epilogue, start, staging, slot))
        self._previous = sorted(self._subtiles, key=lambda x: x.stop)  # as the tile before sent them
        self._sent: list[Subtile] = []
        self._due: dict[Subtile, int] = {}  # the step of the next tile by which an addend should have landed
        early, self.at_once, self.late = self._early(), self._at_once(), self._late()
        self.early = {max(self.late) + steps: actions for steps, actions in early.items() if actions}

    def _early(self) -> dict[int, list[Action]]:
        actions: dict[int, list[Action]] = {1: [LoadVectors()] * bool(self._strips.vectors)}
        for i, subtile in enumerate(self._can_fetch()):
            actions.setdefault(1 + i * _FETCH_STEPS, []).append(self._fetch(subtile))
        if self._strips.vectors:
            actions.setdefault(max(*actions, 1 + self._strips.latency), []).append(StoreVectors())
        return actions

    def _at_once(self) -> list[Action]:
        strips, actions = self._strips, list[Action]()
        unloaded = list(range(0, strips.first_held if strips.loads else 0, strips.width))
        for start in range(0, strips.first_held, strips.width):
            while unloaded and unloaded[0] <= start + strips.width:
                actions.append(Load(unloaded.pop(0)))
            actions += [self._fetch(x) for x in self._with_addends(start) if x not in self._due]
            if not any(x.start == start for x in self._subtiles):
                actions += [self._fetch(x, 1 + strips.latency) for x in self._can_fetch()]
            actions.append(self._write(start))
        return actions

    def _late(self) -> dict[int, list[Action]]:
        strips, phases, steps, fetched_at = self._strips, dict[int, list[Action]](), 0, -_FETCH_STEPS
        start, is_loaded = strips.first_held, not strips.loads
        while start < strips.columns:
            steps, actions = steps + 1, list[Action]()
            if steps >= fetched_at + _FETCH_STEPS and (subtiles := self._can_fetch()):
                actions.append(self._fetch(subtiles[0], steps + strips.latency))
                fetched_at = steps
            if is_loaded and all(self._due.get(x, math.inf) <= steps for x in self._with_addends(start)):
                actions.append(self._write(start))
                start, is_loaded = start + strips.width, not strips.loads
            if not is_loaded and start < strips.columns:
                actions.append(Load(start))
                is_loaded = True
            phases |= {steps: actions} if actions else {}
        return phases

    def _with_addends(self, column: int) -> list[Subtile]:
        return [
            x for x in self._subtiles if x.epilogue in self._strips.addends and x.start <= column < x.stop
        ]

    def _can_fetch(self) -> list[Subtile]:
        """Those that are next in their slots."""
        first: dict[tuple[Staging, int], Subtile] = {}
        for x in (x for x in self._subtiles if x not in self._sent):
            first.setdefault((x.staging, x.slot), x)
        return [x for x in first.values() if x.epilogue in self._strips.addends and x not in self._due]

    def _pending(self, subtile: Subtile) -> int:
        slots = [(x.staging, x.slot) for x in reversed([*self._previous, *self._sent])]
        return slots.index((subtile.staging, subtile.slot))

    def _fetch(self, subtile: Subtile, due: int = 0) -> Fetch:
        self._due[subtile] = due
        return Fetch(subtile, self._pending(subtile))

    def _write(self, start: int) -> Write:
        subtiles: dict[Subtile, int | None] = {}
        for x in (x for x in self._subtiles if x.start <= start < x.stop):
            subtiles[x] = self._pending(x) if x.start == start and x not in self._due else None
            self._sent += [x] * (x.stop == start + self._strips.width)
        return Write(start, subtiles)
