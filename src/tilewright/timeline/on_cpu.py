"""Records a kernel on the CPU's threads."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilewright import ir, passes
from tilewright.backends.cpu.instrument import HEADER_WORDS, MARK_WORDS
from tilewright.passes.instrument import add_marks, tensor_count
from tilewright.passes.target import CPU
from tilewright.runtime.arguments import Array
from tilewright.runtime.executors.cpu import Cpu
from tilewright.timeline.spans import Call, Track, pair


class CpuRecorder:
    def __init__(self, executor: Cpu, kernel: ir.Kernel, level: int) -> None:
        self._name, self._records_at = kernel.name, tensor_count(kernel)
        marked = passes.lower(kernel, CPU).kernel
        self._sites = add_marks(marked, level, self._records_at)
        self._program = executor.load(marked)

    def run(self, parameters: Sequence[ir.Number], arrays: Sequence[Array], capacity: int) -> Call:
        # Filled, so that no mark waits for a new page.
        records = np.full(HEADER_WORDS + MARK_WORDS * capacity, 0, np.int64)
        records[1] = capacity
        pointers = [array.pointer for array in arrays[: self._records_at]]
        self._program(parameters, arrays)([*pointers, records.ctypes.data])
        marks = records[HEADER_WORDS:].reshape(capacity, MARK_WORDS)[: records[0]]
        marks[:, 1] -= marks[:, 1].min(initial=np.iinfo(np.int64).max)
        tracks = []
        for place, thread in enumerate(dict.fromkeys(marks[:, 0].tolist())):
            own = marks[marks[:, 0] == thread, 1:].tolist()
            tracks.append(Track(place, "main", None, own[0][0], own[-1][0], 0, pair(own, self._sites)))
        return Call(self._name, "cpu", "ns", "thread", tracks, max(int(records[0]) - capacity, 0))
