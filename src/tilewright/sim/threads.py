"""Threads of control, and the order in which they take turns."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright import ir
from tilewright.sim.arrays import Arguments
from tilewright.sim.program import THREAD, Body, Frame, Site
from tilewright.sim.ranks import Rank, current_rank
from tilewright.sim.vector_clocks import Clock, Moment, Section
from tilewright.sim.verdicts import Deadlock, Race, Remark, Uninitialised


@dataclass(slots=True)
class Machine:
    """What all threads of one run share."""

    scalars: Sequence[ir.Number]
    arguments: Arguments
    sites: Sequence[Site]
    changes: int = 0  # grows with every effect, so that a loop can tell that it spins in vain
    rank: Rank = field(default_factory=current_rank)


class Blocked(NamedTuple):
    """A pause that lasts until something else happens. A thread that merely gives way yields None."""

    is_over: Callable[[], bool]
    explain: Callable[[], list[Remark]]


@dataclass(slots=True)
class InnerLoop:
    """An axis of a `tw.parallel` inside another, while it runs. One agent takes all of its iterations."""

    label: str
    values: range
    times: list[int] = field(default_factory=list)  # the agent's, at which each iteration so far began

    def name_at(self, time: int) -> str:
        return f"{self.label}{self.values[bisect.bisect(self.times, time) - 1]}"


class Thread:
    """The kernel's top level (which has no section), an iteration, or a role.

    Agents from `first_agent` on belong to its team: no others can ever be ordered with it.
    """

    def __init__(self, machine: Machine, section: Section | None, agent: int) -> None:
        self.machine, self.section = machine, section
        self.agent = self.first_agent = agent
        self.role: str | None = None
        self.known: Clock = {agent: 1}
        self.inner_loops: list[InnerLoop] = []
        self.blocked: Blocked | None = None
        self.pauses: Iterator[Blocked | None] = iter(())

    def __str__(self) -> str:
        return self.name_at(self.now)

    def name_at(self, moment: Moment) -> str:
        """With the iterations of the inner loops that had begun by a moment of its own."""
        actor = "the kernel" if self.section is None else self.section.actor(self.agent, self.role)
        inner = [loop.name_at(moment.time) for loop in self.inner_loops if loop.times[0] <= moment.time]
        return f"inner iteration ({', '.join(inner)}) of {actor}" if inner else actor

    def inner_loop_between(self, moment: Moment) -> int | None:
        """The depth of the inner loop in an earlier iteration of which `moment` lies, if there is one."""
        for depth, loop in enumerate(self.inner_loops if moment.agent == self.agent else ()):
            if loop.times[0] <= moment.time < loop.times[-1]:
                return depth
        return None

    @property
    def now(self) -> Moment:
        return Moment(self.agent, self.known[self.agent])

    def start(self, body: Body, outer: Frame) -> Frame:
        """Makes `body` the thread's work, in a copy of the frame `outer`."""
        frame = outer.copy()
        frame[THREAD] = self
        self.pauses = body(frame)
        return frame


@dataclass(slots=True)
class Team:
    """Threads that can wait for each other: an iteration alone, or the roles of a cluster."""

    threads: list[Thread]
    on_exit: Callable[[], None] | None = None


class Room(NamedTuple):
    """How many teams are sure to run at once, and what to say if they wait for one that does not fit."""

    teams: int
    advice: str


def run_teams(teams: Iterable[Team], room: Room | None = None) -> None:
    """Runs teams to their end. One starts only when those before it have ended or given way."""
    scheduler, unfinished = _Scheduler(), list[Team]()

    def run_until(left: int, advice: str) -> None:
        while len(unfinished) > left and scheduler.unwritten is None:
            threads = [thread for team in unfinished for thread in team.threads]
            if not any(map(_can_run, threads)):
                raise _deadlock(unfinished[0].threads, len(threads), advice)
            unfinished[:] = [team for team in unfinished if scheduler.advance(team)]

    try:
        for team in teams:
            if room:
                run_until(room.teams - 1, room.advice)
            if scheduler.advance(team):
                unfinished.append(team)
        run_until(0, "")
    except Race:
        raise
    except ir.ExecutionError:
        if scheduler.unwritten is None:
            raise
    if scheduler.unwritten is not None:
        raise scheduler.unwritten


class _Scheduler:
    """Holds back a read of unwritten memory: if another thread goes on to write there, it was a race."""

    def __init__(self) -> None:
        self.unwritten: Uninitialised | None = None

    def advance(self, team: Team) -> bool:
        """Runs the team until it ends, is blocked or gives way. Says whether any of it is left."""
        gave_way = False
        while not gave_way and (ready := [thread for thread in team.threads if _can_run(thread)]):
            for thread in ready:
                try:
                    thread.blocked = next(thread.pauses)
                    gave_way |= thread.blocked is None
                except StopIteration:
                    team.threads.remove(thread)
                except Uninitialised as verdict:
                    self.unwritten = self.unwritten or verdict
                    team.threads.remove(thread)
        if not team.threads and team.on_exit is not None and self.unwritten is None:
            team.on_exit()
        return bool(team.threads)


def _can_run(thread: Thread) -> bool:
    return thread.blocked is None or thread.blocked.is_over()


def _deadlock(threads: Sequence[Thread], total: int, advice: str) -> Deadlock:
    first, *others = [remark for thread in threads if thread.blocked for remark in thread.blocked.explain()]
    elsewhere = total - len(threads)
    advice = f"Stuck elsewhere: {elsewhere} more. {advice}" if elsewhere else advice
    return Deadlock(Remark(f"deadlock: {first.text}", first.location), *others, advice=advice)
