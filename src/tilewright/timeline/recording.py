"""`record`: takes over the calls of kernels, and writes what they did."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from tilewright import ir
from tilewright.passes.instrument import ROLES, TRANSFERS
from tilewright.runtime import executors, hooks, jit
from tilewright.runtime.arguments import Array
from tilewright.runtime.executors.cpu import Cpu
from tilewright.runtime.executors.cuda import Cuda
from tilewright.runtime.executors.sim import Simulator
from tilewright.runtime.files import write_atomically
from tilewright.runtime.locks import compiling, fork_safe_lock
from tilewright.runtime.specialization import Specialization
from tilewright.timeline import page, perfetto, summary
from tilewright.timeline.on_cpu import CpuRecorder
from tilewright.timeline.on_cuda import CudaRecorder
from tilewright.timeline.on_sim import SimRecorder
from tilewright.timeline.spans import Call

_MAX_MARKS = 1 << 26
_lock = fork_safe_lock()
_Key = tuple[executors.Executor, Specialization, str]  # what repeats of a call share


class Recorder(Protocol):
    """A kernel with marks in it. `run` gives None, and runs nothing, if it cannot record just now."""

    def run(self, parameters: Sequence[ir.Number], arrays: Sequence[Array], capacity: int) -> Call | None: ...


RECORDERS: dict[type, Callable[[Any, ir.Kernel, int], Recorder]] = {
    Cuda: CudaRecorder,
    Cpu: CpuRecorder,
    Simulator: SimRecorder,
}


class Recording:
    """The calls recorded so far. `notes` say what was left out."""

    def __init__(self, level: int, repeats: int, capacity: int) -> None:
        self.level = level
        self.calls: list[Call] = []
        self.notes: list[str] = []
        self._repeats, self._capacity, self._marks_left = repeats, capacity, capacity
        self._counts: Counter[_Key] = Counter()
        self._recorders: dict[Any, Recorder] = {}

    def intercept(self, kernel: jit.Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        launch = jit.resolve(kernel, args, kwargs)
        executor, specialization, parameters = launch.executor, launch.specialization, launch.parameters
        if type(executor) not in RECORDERS:
            raise ir.ArgumentError(
                f"the {type(executor).__name__.lower()} target cannot record a timeline",
                specialization.kernel.location,
                hint="Timelines come from the targets cuda, cpu and sim.",
            )
        key = executor, specialization, repr(parameters)
        if self._counts[key] >= self._repeats:
            self._note(f"Later calls with the same sizes were not recorded (repeats={self._repeats}).")
        elif self._marks_left <= 0:
            self._note(f"The timeline was full at {self._capacity:,} marks: later calls are missing.")
        else:
            return launch.run(functools.partial(self._run, key, parameters, launch.call.arrays))
        launch.run()

    def _run(self, key: _Key, parameters: list[ir.Number], arrays: list[Array], pointers: list[int]) -> None:
        executor, specialization, _ = key
        kernel = specialization.kernel
        with _lock:
            built = executor, specialization, executors.is_debugging()
            if built not in self._recorders:
                with compiling(kernel.location):
                    self._recorders[built] = RECORDERS[type(executor)](executor, kernel, self.level)
            call = self._recorders[built].run(parameters, arrays, max(self._marks_left, 2))
            if call is None:
                self._note("Calls that a CUDA graph captured were not recorded.")
                return specialization.program(executor)(parameters, arrays)(pointers)
            self._counts[key] += 1
            self._marks_left -= 2 * sum(max(len(track.spans), 1) for track in call.tracks)
            if call.dropped:
                self._note(f"The timeline was full: {call.dropped:,} marks of {call.kernel} found no room.")
            self.calls.append(call if self.level >= ROLES else _tiles_only(call))

    def _note(self, text: str) -> None:
        self.notes += [text] * (text not in self.notes)


def _tiles_only(call: Call) -> Call:
    tracks = [replace(x, spans=[span for span in x.spans if span.site.kind == "tile"]) for x in call.tracks]
    return replace(call, tracks=tracks)


@contextmanager
def record(
    level: int, directory: str | os.PathLike[str], *, repeats: int = 4, capacity: int = 1 << 20
) -> Iterator[Recording]:
    """Records the kernels that any thread calls inside it, writes the timeline and prints a summary.

    Levels: 0 off, 1 tiles, 2 roles, 3 event waits, 4 copies and MMAs. The files are `timeline.html` and
    `timeline.json` in `directory`. Calls of one kernel with the same sizes are recorded `repeats` times,
    and the whole timeline holds about `capacity` marks, two for each span.
    """
    ranges = ("level", level, 0, TRANSFERS), ("repeats", repeats, 1, _MAX_MARKS)
    for name, given, least, most in (*ranges, ("capacity", capacity, 2, _MAX_MARKS)):
        if type(given) is not int or not least <= given <= most:
            raise ir.ArgumentError(
                f"a timeline's {name} is an integer from {least} to {most:,}, not {given!r}"
            )
    recording = Recording(level, repeats, capacity)
    if not level:
        yield recording
        return
    if None in dict(hooks.installed):
        raise ir.ArgumentError("a timeline is being recorded already")
    folder = Path(directory).absolute()
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with hooks.intercept(recording.intercept, all_threads=True):
        yield recording
    files = {
        folder / "timeline.html": page.render(recording.calls, level, recording.notes),
        folder / "timeline.json": perfetto.render(recording.calls, recording.notes),
    }
    with _writing(folder):
        for path, text in files.items():
            write_atomically(path, text.encode())
    print(*summary.lines(recording.calls), *recording.notes, *(f"Wrote {path}" for path in files), sep="\n")


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ir.ArgumentError(f"cannot write a timeline in {folder}: {error.strerror}") from None
