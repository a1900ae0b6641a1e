"""Has workers compile, check and time candidates, and turns whatever befalls them into verdicts."""

from __future__ import annotations

import contextlib
import pickle
import time
from collections.abc import Iterator
from typing import Any

from tilewright import ir
from tilewright.harness import Timing
from tilewright.runtime import disk_cache, executors
from tilewright.runtime.executors import cpu
from tilewright.runtime.executors.cuda import Cuda
from tilewright.runtime.records import Trial
from tilewright.tuning import worker
from tilewright.tuning.worker import Built, Setup
from tilewright.workers import ForkServer, Process, WorkerLost

_COMPILE_SECONDS = 300
_SETUP_SECONDS = 300  # for the tuner's own work, which no candidate can hold up
_ROUNDS, _SECONDS = 7, 0.5
_FINAL_ROUNDS, _FINAL_SECONDS = 21, 2.0
_NO_MEMORY = ("OutOfMemoryError", "MemoryError")

server = ForkServer(worker.__name__)


class _Failed(Exception):
    """`kind` is `crashed`, `hung`, or the name of the exception that the worker raised."""

    def __init__(self, kind: str, text: str) -> None:
        super().__init__(text)
        self.kind = kind


class OutOfTime(Exception):
    """The budget ended before a verdict."""


class Rejected(Exception):
    def __init__(self, verdict: str, reason: object) -> None:
        self.trial = Trial(verdict, detail=str(reason).strip().partition("\n")[0])


class Trials:
    def __init__(self, setup: Setup, executor: executors.Executor, timeout: float) -> None:
        self._setup, self._executor, self._timeout = setup, executor, timeout
        self._runner: Process | None = None
        self._checked: set[str] = set()  # by the present runner
        self.is_degenerate = False
        # The cache carries code from the workers that compile to the one that runs.
        private = {"TILEWRIGHT_CACHE": "1", "TILEWRIGHT_CACHE_DIR": str(setup.folder / "cache")}
        self._environment = {} if disk_cache.directory() else private

    def compile(self, batch: dict[str, Built], deadlines: dict[str, float]) -> dict[str, int | Trial]:
        """All at once. Gives each one's spilled bytes or its refusal, unless it ran out of time."""
        outcomes: dict[str, int | Trial] = {}
        with contextlib.ExitStack() as stack:
            workers = {
                label: stack.enter_context(contextlib.closing(server.fork(self._environment)))
                for label in batch
            }
            for label, built in batch.items():
                _send(workers[label], *self._compilation(built.kernel))
            limit = time.monotonic() + _COMPILE_SECONDS
            for label, compiler in workers.items():
                try:
                    outcomes[label] = _receive(compiler, min(limit, deadlines[label]) - time.monotonic())
                except _Failed as error:
                    if error.kind == "DeviceError":
                        raise ir.DeviceError(str(error)) from None
                    if error.kind != "hung":
                        outcomes[label] = Rejected("refused", error).trial
                    elif limit < deadlines[label]:
                        outcomes[label] = Trial(
                            "refused", detail=f"it took over {_COMPILE_SECONDS} s to compile"
                        )
        return outcomes

    def _compilation(self, kernel: ir.Kernel) -> tuple[Any, ...]:
        executor = self._executor
        if isinstance(executor, Cuda):
            return "compile_for_gpu", kernel, executor.chip, executor.gpu.architecture
        assert isinstance(executor, cpu.Cpu)
        return "compile_for_cpu", kernel, executor.instructions

    def check(self, label: str, built: Built, deadline: float) -> None:
        """Raises Rejected, unless the candidate runs and gives the expected result."""
        if label in self._checked:
            return
        if self._runner is None:
            self._runner = server.fork(self._environment)
            try:
                self._ask(_SETUP_SECONDS, "begin", self._setup)
            except _Failed as error:
                raise ir.DeviceError(f"cannot set up a copy of the arguments: {error}") from None
        with self._blamed("refused"):
            self._ask(_COMPILE_SECONDS, "load", label, built)
        with self._blamed("crashed"):
            left = deadline - time.monotonic()
            try:
                self._ask(min(self._timeout, left), "run", label)
            except _Failed as error:
                if error.kind == "hung" and left < self._timeout:
                    self.close()
                    raise OutOfTime from None
                raise
            self.is_degenerate |= self._ask(_SETUP_SECONDS, "check")
        self._checked.add(label)

    def benchmark(self, labels: list[str]) -> dict[str, Timing]:
        """Times candidates that have been checked. Several make a final, which is longer."""
        rounds, seconds = (_ROUNDS, _SECONDS) if len(labels) == 1 else (_FINAL_ROUNDS, _FINAL_SECONDS)
        with self._blamed("crashed"):
            # The slowest that passed still runs four times: to warm up, in two rounds and for a check.
            limit = 4 * len(labels) * self._timeout + 10 * seconds
            timings: dict[str, Timing] = self._ask(limit, "benchmark", labels, rounds, seconds)
        return timings

    def _ask(self, seconds: float, method: str, *args: object) -> Any:
        assert self._runner is not None
        _send(self._runner, method, *args)
        return _receive(self._runner, seconds)

    @contextlib.contextmanager
    def _blamed(self, verdict: str) -> Iterator[None]:
        try:
            yield
        except _Failed as error:
            self.close()  # a fault poisons a CUDA context, and a stray write may have hit anything
            if error.kind in _NO_MEMORY:
                raise ir.DeviceError(f"there is no memory for copies of the arguments: {error}") from None
            if error.kind == "WrongResult":
                raise Rejected("wrong", str(error).partition(": ")[2]) from None
            raise Rejected("hung" if error.kind == "hung" else verdict, error) from None

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
        self._runner = None
        self._checked.clear()


def _send(process: Process, step: str, *args: object) -> None:
    with contextlib.suppress(WorkerLost):  # `_receive` will find that it has died
        process.send({"step": step}, pickle.dumps(args))


def _receive(process: Process, seconds: float) -> Any:
    try:
        answer, data = process.receive(time.monotonic() + seconds)
    except WorkerLost as lost:
        late = f"it had not finished after {seconds:.3g} s"
        raise _Failed(lost.kind, late if lost.kind == "hung" else str(lost)) from None
    if answer:
        raise _Failed(answer["raised"], answer["text"])
    return pickle.loads(data)
