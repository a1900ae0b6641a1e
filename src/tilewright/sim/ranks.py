"""Several ranks in one simulation: the turns that they take, and happens-before between them.

Each rank is a Python thread, but only one runs at a time, and it runs until it must wait for a flag.
A rank's own races are judged as ever. What it knows of other ranks travels in its threads' clocks, under
negative agents: one for each rank, which counts its finished loops, and one for each agent of each loop.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewright.sim.rank_races import Access, WindowLog
from tilewright.sim.vector_clocks import Clock, Moment, join
from tilewright.sim.verdicts import Deadlock, Remark

if TYPE_CHECKING:
    from tilewright.sim.regions import Region
    from tilewright.sim.threads import Thread

_STARVING = (
    "A waiting iteration keeps its core, and iterations start in no order. "
    "Notify in one loop, and wait in a later one or between loops."
)
_local = threading.local()


class Notice(NamedTuple):
    """A notify: the flag's value before and after, who made it, and what a wait learns from it."""

    before: int
    after: int
    rank: int
    loop: int
    agent: int
    known: Clock


class _Abandoned(BaseException):
    """Unwinds a rank after another has failed."""


class World:
    """What the ranks share."""

    def __init__(self, size: int) -> None:
        self.ranks = [Rank(self, number) for number in range(size)]
        self.window_log = WindowLog()
        self.notices: dict[int, list[Notice]] = {}  # by the flag's address
        self._agents: dict[tuple[int, int, int], int] = {}
        self._turn, self._turn_passed = 0, threading.Condition()
        self._ready, self._stuck = list(range(1, size)), dict[int, Remark]()
        self._failure: BaseException | None = None

    def agent(self, rank: int, loop: int, local: int) -> int:
        return self._agents.setdefault((rank, loop, local), -1 - len(self.ranks) - len(self._agents))

    def run(self, mains: Sequence[Callable[[], Any]]) -> list[Any]:
        """Runs each rank's function, and returns their results or raises the first failure."""
        results: list[Any] = [None] * len(mains)

        def live(number: int) -> None:
            _local.rank = self.ranks[number]
            with self._turn_passed:
                try:
                    self._await_turn(number)
                    results[number] = mains[number]()
                    self._pass_turn()
                except BaseException as error:
                    self._failure = self._failure or error
                    self._turn_passed.notify_all()

        threads = [threading.Thread(target=live, args=[n], daemon=True) for n in range(len(mains))]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if self._failure is not None:
            raise self._failure
        return results

    def pause(self, number: int, reason: Remark) -> None:
        """Lets the other ranks run until one of them has raised a flag."""
        self._stuck[number] = reason
        self._pass_turn()
        self._await_turn(number)

    def wake(self) -> None:
        self._ready += self._stuck
        self._stuck.clear()

    def _pass_turn(self) -> None:
        if self._ready:
            self._turn = self._ready.pop(0)
            self._turn_passed.notify_all()
        elif self._stuck:
            first, *others = (self._stuck[number] for number in sorted(self._stuck))
            ended = [str(rank.number) for rank in self.ranks if rank.number not in self._stuck]
            advice = f"Ranks that have ended: {', '.join(ended)}." if ended else _STARVING
            raise Deadlock(Remark(f"deadlock: {first.text}", first.location), *others, advice=advice)

    def _await_turn(self, number: int) -> None:
        self._turn_passed.wait_for(lambda: self._turn == number or self._failure is not None)
        if self._failure is not None:
            raise _Abandoned


class Rank:
    """One rank, across all its calls of kernels. A stretch between loops counts as a loop too."""

    def __init__(self, world: World, number: int) -> None:
        self.world, self.number, self.loop = world, number, 0
        self.known: Clock = {}  # what all of the current loop knows
        self._learned: Clock = {}  # what some of it knows
        self._place: tuple[object, object] = None, None

    @property
    def direction(self) -> int:
        """Neighbours take iterations in opposite orders, which starves a kernel that counts on one."""
        return -1 if self.number % 2 else 1

    def name(self, thread: Thread) -> str:
        return f"{thread} of rank {self.number}" if self.world.ranks[1:] else str(thread)

    def follow(self, thread: Thread) -> None:
        """Notes where the rank has got to."""
        if self._place[0] is not thread.machine or self._place[1] is not thread.section:
            self._place = thread.machine, thread.section
            join(self.known, self._learned | {-1 - self.number: self.loop})
            self.loop += 1
            self._learned = {}

    def learn(self, thread: Thread, known: Clock) -> None:
        join(thread.known, known)
        join(self._learned, known)

    def knowledge(self, thread: Thread) -> Clock:
        """All that a thread knows to be over, in terms that hold on every rank."""
        known = dict(self.known)
        for agent, time in thread.known.items():
            join(known, {agent if agent < 0 else self.world.agent(self.number, self.loop, agent): time})
        return known

    def judge_access(
        self, thread: Thread, region: Region, kind: str, site: int, moment: Moment | None = None
    ) -> None:
        """Judges an access against those of other ranks, and records it."""
        if len(self.world.ranks) > 1:
            self.follow(thread)
            op, moment = thread.machine.sites[site].op, moment or thread.now
            when = Moment(self.world.agent(self.number, self.loop, moment.agent), moment.time)
            access = Access(region, "notify" if op.name == "notify" else kind, op, self.name(thread), when)
            self.world.window_log.add(
                access,
                Moment(-1 - self.number, self.loop),
                lambda m: m.is_in(self.known) or m.is_in(thread.known),
            )


def current_rank() -> Rank:
    """The rank that this Python thread plays. Outside a world it is alone in a new one."""
    return getattr(_local, "rank", None) or World(1).ranks[0]
