"""Vector clocks: agents, what each thread knows of them, and the stamps that record an access.

An agent is anything whose actions come in one order: an iteration of a `parallel` loop, a role, a role's
MMAs, its copies out of shared memory, or the phases of an event. A moment is an agent and a count of its
actions. A thread knows of a moment if that moment is certain to be over, however the hardware times things.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright import ir
from tilewright.ir.ordering import has_order
from tilewright.sim.program import Site

Clock = dict[int, int]  # for each agent, the last count that is known to be over


class Moment(NamedTuple):
    agent: int
    time: int

    def is_in(self, clock: Clock) -> bool:
        return clock.get(self.agent, 0) >= self.time


def join(clock: Clock, other: Clock) -> None:
    for agent, time in other.items():
        if clock.get(agent, 0) < time:
            clock[agent] = time


class Section:
    """One run of a `parallel` or `launch`. It starts after everything before it, so its clocks start empty.

    A stamp packs a moment and a site into one positive int64, so that nothing is kept for each access.
    `place` names the iteration or block of each of at most `agents` agents.
    """

    def __init__(self, sites: Sequence[Site], agents: int, place: Callable[[int], str], op: ir.Op) -> None:
        self.place, self.is_ordered = place, has_order([op])
        users = ir.users_of(op.body)
        # Whether the author seems to pass data behind an atomic.
        self.hands_over = self.is_ordered or any(x.name == "atomic" and users[x.result] for x in op.walk())
        self._sites, self._agents = sites, agents

    def stamp(self, moment: Moment, site: int) -> int:
        return (moment.time * self._agents + moment.agent) * len(self._sites) + site

    def moment(self, stamp: int) -> Moment:
        time, agent = divmod(stamp // len(self._sites), self._agents)
        return Moment(agent, time)

    def site(self, stamp: int) -> Site:
        return self._sites[stamp % len(self._sites)]

    def actor(self, agent: int, role: str | None) -> str:
        return self.place(agent) if role is None else f'role "{role}" of {self.place(agent)}'
