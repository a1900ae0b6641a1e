"""Starts the processes of references and candidates, and calls into them."""

from __future__ import annotations

import contextlib
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from tilewright import workers
from tilewright.workers import Message

CHUNK = workers.MAX_BYTES // 16  # elements of a tensor in one message
DEVICE_FAULT = re.compile("illegal (memory|instr|addr)|misaligned addr|launch failure|assert triggered")
WRAPPER_EXIT_SECONDS = 60

server = workers.ForkServer("tilewright.check.worker.preload")


class WorkerError(Exception):
    def __init__(
        self, role: str, kind: Literal["raised", "refused", "crashed", "hung"], message: str
    ) -> None:
        super().__init__(f"the {role} {message}")
        self.role, self.kind = role, kind

    @property
    def is_device_fault(self) -> bool:
        return self.kind == "raised" and bool(DEVICE_FAULT.search(str(self)))

    @property
    def is_unsupported(self) -> bool:
        """Of a capture or a compilation: a model that refuses one gives no wrong answer."""
        return self.kind == "raised" and not self.is_device_fault and "FallbackError" not in str(self)


class Worker:
    """The judge's end of a reference's or a candidate's process."""

    def __init__(self, role: str, process: workers.Process, timeout: float) -> None:
        self.role, self.process, self.timeout = role, process, timeout
        self.budget: float | None = None
        """Seconds for all further steps together, in place of the timeout. Only waiting for them counts."""

    def ask(self, step: str, data: bytes | memoryview = b"", /, **arguments: Any) -> Message:
        return self._exchange(step, data, arguments)[0]

    def read(self, slot: str, name: str, start: int, stop: int) -> bytearray:
        return self._exchange("read", b"", {"slot": slot, "name": name, "start": start, "stop": stop})[1]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stops its threads and its children, which could otherwise slow the other model down."""
        self.process.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.signal(signal.SIGCONT)

    def _exchange(self, step: str, data: bytes | memoryview, arguments: Message) -> tuple[Message, bytearray]:
        seconds = self.timeout if self.budget is None else self.budget
        deadline = time.monotonic() + seconds
        try:
            self.process.send({"step": step, "arguments": arguments}, data, deadline)
            answer, payload = self.process.receive(deadline)
        except workers.WorkerLost as lost:
            hung = f"hung: no answer to '{step}' within {seconds:g} s"
            message = hung if lost.kind == "hung" else f"crashed in '{step}': {lost}"
            raise WorkerError(self.role, lost.kind, message) from None
        if self.budget is not None:
            self.budget = deadline - time.monotonic()
        if "raised" in answer:
            raise WorkerError(self.role, "raised", f"raised {answer['raised']}")
        if "refused" in answer:
            raise WorkerError(self.role, "refused", str(answer["refused"]))
        return answer, payload


def fork(role: str, log: Path, variables: Mapping[str, str], timeout: float) -> Worker:
    with log.open("ab") as file:
        return Worker(role, server.fork(variables, file.fileno()), timeout)


class Wrapped:
    """A worker that starts afresh under another program, such as a sanitizer."""

    def __init__(self, wrapper: Sequence[str], device: str, log: Path, variables: Mapping[str, str]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="tw-")
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(address := f"{self._folder.name}/link")
        self._listener.listen(1)
        with log.open("ab") as file:
            arguments = ["tilewright.check.worker.main", address, device]
            self._process = workers.spawn(wrapper, arguments, variables, stdout=file, stderr=file)

    def connect(self, role: str, timeout: float) -> Worker:
        deadline = time.monotonic() + timeout
        self._listener.settimeout(0.05)
        while time.monotonic() < deadline and self._process.poll() is None:
            with contextlib.suppress(TimeoutError):
                link = self._listener.accept()[0]
                # The wrapper outlives a worker that crashes, and only then writes down why.
                process = workers.Process(link, self._process.pid, self.end, WRAPPER_EXIT_SECONDS)
                return Worker(role, process, timeout)
        if (status := self._process.poll()) is None:
            raise WorkerError(role, "hung", f"did not start within {timeout:g} s")
        raise WorkerError(role, "crashed", f"did not start: {workers.describe_exit(status)}")

    def end(self, patience: float = 0) -> int:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        if self._listener.fileno() >= 0:
            workers.signal_group(self._process.pid, signal.SIGKILL)
            self._listener.close()
            self._folder.cleanup()
        return self._process.wait()
