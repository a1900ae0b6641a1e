"""Logical time for a timeline.

Each operation on tiles or memory takes one step, and a wait lasts until the last arrival of its phase.
Blocks and iterations go to the SMs in turn, and a launch begins when the one before it has ended.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tilewright import ir
from tilewright.sim.events import Event
from tilewright.sim.launch import event_finder
from tilewright.sim.program import THREAD, Frame, Program, Rule, Step, nothing
from tilewright.sim.roles import Role
from tilewright.sim.threads import Thread

_TAKE_A_STEP = ("store", "atomic", "copy_in", "copy_out", "copy_wait", "mma_wait", "arrive")


@dataclass
class Log:
    """What one role of a block, or one iteration, did. A mark is its time, its code and its number."""

    sm: int
    block: int
    start: int
    now: int
    waited: int = 0
    marks: list[tuple[int, int, int]] = field(default_factory=list)


class Stopwatch:
    """Times one run, and keeps at most `capacity` of its marks."""

    def __init__(self, sm_count: int, capacity: int) -> None:
        self.logs: dict[Thread, Log] = {}
        self.dropped = 0
        self._marks_left = capacity
        self._free_at = [0] * sm_count
        self._block_starts: dict[int, int] = {}
        self._arrivals: dict[tuple[Event, int], int] = {}

    def timed(self, rules: Mapping[str, Rule]) -> dict[str, Rule]:
        return {name: self._timed(rule) for name, rule in rules.items()} | {"mark": self._mark}

    def _mark(self, program: Program, op: ir.Op) -> Step:
        number, code = program.slot(op.operands[0]), op.attrs["code"]

        def step(frame: Frame) -> None:
            log = self.logs.get(frame[THREAD]) or self._begin(frame[THREAD])
            self._free_at[log.sm] = max(self._free_at[log.sm], log.now)
            if op.attrs["kept"] and self._marks_left:
                self._marks_left -= 1
                log.marks.append((log.now, code, frame[number]))
            elif op.attrs["kept"]:
                self.dropped += 1

        return step

    def _begin(self, thread: Thread) -> Log:
        block = thread.block.index if isinstance(thread, Role) else thread.agent
        sm = block % len(self._free_at)
        start = self._block_starts.setdefault(block, self._free_at[sm])
        self.logs[thread] = Log(sm, block, start, start)
        return self.logs[thread]

    def _timed(self, rule: Rule) -> Rule:
        def build(program: Program, op: ir.Op) -> Step | None:
            step = rule(program, op)
            if step is None:
                return None
            if op.name == "wait":
                return self._wait(step, event_finder(program, op, False))
            advance = self._advance(program, op)
            if advance is None:
                return step

            def timed_step(frame: Frame) -> Iterator[Any] | None:
                advance(frame)
                return step(frame)

            return timed_step

        return build

    def _advance(self, program: Program, op: ir.Op) -> Callable[[Frame], None] | None:
        """What an operation does to the time before it runs."""
        if op.name in ("launch", "parallel"):
            return self._start_launch
        if op.name not in _TAKE_A_STEP and (op.blocks or not any(x.is_tile for x in op.results)):
            return None
        is_wide = bool(op.attrs.get("cluster") or op.attrs.get("multicast"))
        find = event_finder(program, op, is_wide) if op.name in ("arrive", "copy_in") else None

        def advance(frame: Frame) -> None:
            if log := self.logs.get(frame[THREAD]):
                log.now += 1
                for event in find(frame) if find else ():
                    phase = event, event.completed + 1
                    self._arrivals[phase] = max(self._arrivals.get(phase, 0), log.now)

        return advance

    def _start_launch(self, frame: Frame) -> None:
        self._free_at = [max(self._free_at)] * len(self._free_at)
        self._block_starts.clear()

    def _wait(self, wait: Step, find: Callable[[Frame], list[Event]]) -> Step:
        def step(frame: Frame) -> Iterator[Any]:
            yield from wait(frame) or ()
            role, (event,) = frame[THREAD], find(frame)
            log = self.logs[role]
            waited = max(self._arrivals.get((event, role.waits[event]), 0) - log.now, 0)
            log.now, log.waited = log.now + waited, log.waited + waited

        return step


RULES: dict[str, Rule] = {"mark": nothing}  # without a stopwatch
