"""Flags: `notify` and `wait_until`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tilewright import ir
from tilewright.sim import races
from tilewright.sim.program import THREAD, Frame, Program, Rule, Step
from tilewright.sim.rank_races import addresses
from tilewright.sim.ranks import Notice
from tilewright.sim.regions import Region, Window
from tilewright.sim.threads import Thread
from tilewright.sim.verdicts import Deadlock, Remark


def _notices(thread: Thread, flag: Region) -> list[Notice]:
    return thread.machine.rank.world.notices.setdefault(addresses(flag).item(), [])


def _notify(program: Program, op: ir.Op) -> Step:
    slot, site, window = program.slot(op.operands[1]), program.site(op), Window(program, op, op.operands[0])

    def step(frame: Frame) -> None:
        thread, flag, value = frame[THREAD], window.locate(frame), frame[slot]
        assert flag is not None
        rank, held = thread.machine.rank, flag.read().item()
        rank.follow(thread)
        races.access(thread, flag, "write", site)
        if value < held:
            text = f"{rank.name(thread)} lowers {flag} from {held} to {value}, which a wait could miss"
            raise ir.ExecutionError(text, op.location, hint="A flag only grows.")
        flag.write(np.asarray(value, np.int64))
        notice = Notice(held, value, rank.number, rank.loop, thread.agent, rank.knowledge(thread))
        _notices(thread, flag).append(notice)
        thread.known[thread.agent] += 1
        thread.machine.changes += 1
        rank.world.wake()

    return step


def _wait_until(program: Program, op: ir.Op) -> Step:
    slot, site, window = program.slot(op.operands[1]), program.site(op), Window(program, op, op.operands[0])

    def step(frame: Frame) -> Iterator[None]:
        thread, flag, value = frame[THREAD], window.locate(frame), frame[slot]
        assert flag is not None
        machine, rank = thread.machine, thread.machine.rank
        waits = f"{rank.name(thread)} waits for {flag} to reach {value}"
        races.require_written(thread, flag, site)
        rank.follow(thread)
        while (held := flag.read().item()) < value:
            changes = machine.changes
            if thread.role is not None:  # roles run at once, but an iteration keeps the rank's only core
                yield None
            if changes == machine.changes:
                rank.world.pause(rank.number, Remark(f"{waits}, and it holds {held}", op.location))
                machine.changes += 1  # the rank's other roles must look again
        # Later notices may have come too, but only the one that got the flag this far is sure to have.
        notice = next((n for n in reversed(_notices(thread, flag)) if n.before < value <= n.after), None)
        if notice is not None:
            is_sibling = (notice.rank, notice.loop) == (
                rank.number,
                rank.loop,
            ) and notice.agent != thread.agent
            if is_sibling and thread.role is None:
                text = (
                    f"deadlock: {waits}, which takes an iteration of the same loop that may not have started"
                )
                raise Deadlock(Remark(text, op.location))
            rank.learn(thread, notice.known)
        rank.judge_access(thread, flag, "wait", site)
        machine.changes += 1

    return step


RULES: dict[str, Rule] = {"notify": _notify, "wait_until": _wait_until}
