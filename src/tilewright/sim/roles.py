"""The state of the explicit level: blocks, their warp-specialised roles, and what each has in flight."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from tilewright import ir
from tilewright.sim.arrays import Array
from tilewright.sim.program import Tile
from tilewright.sim.threads import Machine, Thread
from tilewright.sim.vector_clocks import Clock, Moment, Section, join
from tilewright.sim.verdicts import Race, Remark

if TYPE_CHECKING:
    from tilewright.sim.events import Event, Signal


@dataclass(eq=False)
class Block:
    index: int
    owners: list[int]  # the block of each agent of the launch
    cluster: list[Block]
    roles: list[Role] = field(default_factory=list)
    arrays: dict[ir.Value, Array] = field(default_factory=dict)
    events: dict[ir.Value, list[Event]] = field(default_factory=dict)
    # The last signal from each agent that needs this block to be alive.
    incoming: dict[int, Signal] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"block {self.index}"

    def new_agent(self) -> int:
        self.owners.append(self.index)
        return len(self.owners) - 1


@dataclass(slots=True)
class Queue:
    """Asynchronous operations that finish in the order in which they began."""

    agent: int
    begun: int = 0

    def begin(self) -> Moment:
        self.begun += 1
        return Moment(self.agent, self.begun)

    def wait(self, known: Clock, pending: int) -> None:
        join(known, {self.agent: self.begun - pending})


class Role(Thread):
    """A role of one block or, with no name, the part of the launch that sets the block up."""

    def __init__(
        self, machine: Machine, section: Section | None, block: Block, first_agent: int, name: str | None
    ) -> None:
        super().__init__(machine, section, block.new_agent())
        self.block, self.first_agent, self.role = block, first_agent, name
        self.mmas, self.copies_out = Queue(block.new_agent()), Queue(block.new_agent())
        self.cursors: Counter[ir.Op] = Counter()
        self.waits: Counter[Event] = Counter()
        # Weak, so that a long chain of MMAs does not keep every partial sum.
        self.accumulators: WeakValueDictionary[tuple[Moment, ir.Op], Tile] = WeakValueDictionary()

    def tick(self) -> None:
        """Follows a signal, so that its receivers do not learn of what the role does next."""
        self.known[self.agent] += 1
        self.machine.changes += 1

    def require_retired(self, tile: Tile, value: ir.Value, reader: ir.Op) -> None:
        for (moment, mma), accumulator in self.accumulators.items():
            if accumulator is tile and not moment.is_in(self.known):
                name = f"the accumulator {value.name}".strip()
                raise Race(
                    Remark(f"race on {name}: {self} reads it", reader.location),
                    Remark("an MMA writes it, and may not have finished", mma.location),
                    advice="An accumulator may be read only after tw.mma_wait has retired its MMA.",
                )
