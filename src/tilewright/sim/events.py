"""Events (mbarriers): their phases, what a phase tells those who wait for it, and how phases can go wrong."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright import ir
from tilewright.sim.program import Tile
from tilewright.sim.regions import Region
from tilewright.sim.roles import Block, Role
from tilewright.sim.vector_clocks import Clock, Moment, join
from tilewright.sim.verdicts import Race, Remark, counted, subscript


class Signal(NamedTuple):
    """A role's wait, arrival or copy, and the moment at which it is over."""

    role: Role
    op: ir.Op
    moment: Moment

    def remark(self, text: str) -> Remark:
        return Remark(f"{self.role} {text}", self.op.location)


@dataclass(eq=False)
class Multicast:
    """A multicast copy that some blocks of the cluster have yet to start."""

    first: Signal
    source: Region | None
    destination: Region
    overwritten: dict[Block, Tile]  # the stamps that every partner must be ordered after
    missing: list[Block]


@dataclass
class _Phase:
    arrivals: list[Signal] = field(default_factory=list)
    copies: list[Signal] = field(default_factory=list)


class Event:
    """One event of one block. As an agent, it counts its complete phases."""

    def __init__(self, block: Block, op: ir.Op, index: int) -> None:
        self.block, self.agent = block, block.new_agent()
        self.completed = int(op.attrs["ready"])
        self.multicasts: list[Multicast] = []  # those that hold up the current phase
        self._op, self._index, self._needed = op, index, op.attrs["arrivals"]
        self._phase, self._previous = _Phase(), _Phase()
        self._gathered: Clock = {}  # what all signals so far have known
        self._published: Clock = {}  # the same, when the last phase completed
        self._waits: list[Signal] = []  # the waits for that phase

    def __str__(self) -> str:
        return f"{subscript(self._op.result.name or 'events', [self._index])} of {self.block}"

    @property
    def next_completion(self) -> Moment:
        return Moment(self.agent, self.completed + 1)

    def arrive(self, role: Role, op: ir.Op) -> None:
        signal = Signal(role, op, role.now)
        if len(self._phase.arrivals) == self._needed:
            raise self._ambiguous(signal, self.multicasts[0].first, self.completed + 1)
        self._enter_phase(signal)
        self._phase.arrivals.append(signal)
        if role.block is not self.block:
            self.block.incoming[role.agent] = signal

    def add_copy(self, role: Role, op: ir.Op) -> None:
        """Makes the current phase wait for the bytes of a copy."""
        signal = Signal(role, op, self.next_completion)
        self._enter_phase(signal)
        self._phase.copies.append(signal)
        self.block.incoming[self.agent] = signal

    def complete_if_due(self) -> None:
        if len(self._phase.arrivals) < self._needed or self.multicasts:
            return
        self._previous, self._phase = self._phase, _Phase()
        for wait in self._waits:
            if not wait.moment.is_in(self._gathered):
                raise self._overrun(wait, self.completed, self.completed + 1)
        self.completed += 1
        self._published = self._gathered | {self.agent: self.completed}
        self._waits = []

    def finish_wait(self, role: Role, op: ir.Op, phase: int) -> None:
        wait = Signal(role, op, role.now)
        if self.completed > phase:
            raise self._overrun(wait, phase, self.completed)
        join(role.known, self._published)
        self._waits.append(wait)

    def explain_wait(self, role: Role, op: ir.Op, phase: int) -> list[Remark]:
        """Why a wait does not return."""
        arrivals = self._phase.arrivals
        missing = self._needed - len(arrivals)
        text = f"{role} waits for phase {phase} of {self}"
        if missing:
            text += f", with {missing} of {counted(self._needed, 'arrival')} missing"
        remarks = [Remark(text, op.location)]
        remarks += dict.fromkeys(arrival.remark("has arrived") for arrival in arrivals if missing)
        for multicast in self.multicasts:
            absent = " and ".join(map(str, multicast.missing))
            remarks.append(multicast.first.remark(f"has started a multicast copy that {absent} never joins"))
        return remarks

    def _enter_phase(self, signal: Signal) -> None:
        known = signal.role.known
        for earlier in (*self._previous.copies, *self._previous.arrivals):
            if not earlier.moment.is_in(known):
                raise self._ambiguous(signal, earlier, self.completed)
        join(self._gathered, known)

    def _ambiguous(self, signal: Signal, earlier: Signal, phase: int) -> Race:
        what = "copy" if earlier.op.name == "copy_in" else "arrival"
        text = (
            f"race on {self}: {signal.role} signals phase {phase + 1}, but could overrun into phase {phase}"
        )
        return Race(
            Remark(text, signal.op.location),
            Remark(f"phase {phase} may still lack this {what} by {earlier.role}", earlier.op.location),
            Remark(f"a phase takes {counted(self._needed, 'arrival')}", self._op.location),
            advice="Each arrival and each copy counts as one, and must come after the phase before its own.",
        )

    def _overrun(self, wait: Signal, phase: int, later: int) -> Race:
        text = f"race on {self}: phase overrun while {wait.role} waits for phase {phase}"
        return Race(
            Remark(text, wait.op.location),
            self._previous.arrivals[-1].remark(f"can complete phase {later} first"),
            advice="An event keeps one bit of its count. Its next phase must depend on a signal that "
            "each waiter gives after its wait.",
        )
