"""Records a kernel in the simulator's logical time."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ir
from tilewright.passes.instrument import add_marks
from tilewright.runtime.arguments import Array
from tilewright.runtime.executors.sim import Simulator
from tilewright.sim.instrument import Stopwatch
from tilewright.sim.interpreter import RULES
from tilewright.timeline.spans import Call, Track, pair


class SimRecorder:
    def __init__(self, executor: Simulator, kernel: ir.Kernel, level: int) -> None:
        self._executor, self._kernel = executor, ir.Rewriter().run(executor.scheduled(kernel))
        self._sites = add_marks(self._kernel, level)

    def run(self, parameters: Sequence[ir.Number], arrays: Sequence[Array], capacity: int) -> Call:
        watch = Stopwatch(self._executor.sm_count, capacity)
        program = self._executor.interpreted(self._kernel, rules=watch.timed(RULES))
        program(parameters, arrays)([array.pointer for array in arrays])
        tracks = [
            Track(
                log.sm,
                "main" if thread.role is None else thread.role,
                None if thread.role is None else log.block,
                log.start,
                log.now,
                log.waited,
                pair(log.marks, self._sites, log.block),
            )
            for thread, log in watch.logs.items()
        ]
        return Call(self._kernel.name, self._executor.name, "steps", "SM", tracks, watch.dropped)
