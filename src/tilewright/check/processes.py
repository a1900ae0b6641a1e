"""Starts and ends the processes of references and candidates, and calls into them."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import tilewright as tw
from tilewright.check import wire

DEVICE_FAULT = re.compile("illegal (memory|instr|addr)|misaligned addr|launch failure|assert triggered")
_START_SECONDS = 600
_DYING_SECONDS = 5
WRAPPER_EXIT_SECONDS = 60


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
    """The judge's end of one process. `end` takes the seconds to wait before a kill, and gives the status."""

    def __init__(self, role: str, link: socket.socket, end: Callable[[float], int], timeout: float) -> None:
        self.role, self.timeout = role, timeout
        self.deadline: float | None = None  # if set, it holds in place of the timeout of each step
        self._link, self._end = link, end
        self.status: int | None = None
        self.group: int | None = None  # of processes
        self.dying_seconds: float = _DYING_SECONDS

    def ask(self, step: str, data: bytes | memoryview = b"", /, **arguments: Any) -> wire.Message:
        return self._exchange(step, data, arguments)[0]

    def read(self, slot: str, name: str, start: int, stop: int) -> bytearray:
        return self._exchange("read", b"", {"slot": slot, "name": name, "start": start, "stop": stop})[1]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stops its threads and its children, which could otherwise slow a rival down."""
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        if self.group and self.status is None:
            with contextlib.suppress(OSError):
                os.killpg(self.group, number)

    def close(self, patience: float = 0) -> int:
        if self.status is None:
            self._link.close()
            self.status = self._end(patience)
        return self.status

    def _exchange(
        self, step: str, data: bytes | memoryview, arguments: wire.Message
    ) -> tuple[wire.Message, bytearray]:
        deadline = self.deadline or time.monotonic() + self.timeout
        try:
            wire.send(self._link, {"step": step, "arguments": arguments}, data, deadline)
            answer, payload = wire.receive(self._link, deadline)
        except TimeoutError:
            self.close()
            message = f"hung: no answer to '{step}' within {self.timeout:g} s"
            raise WorkerError(self.role, "hung", message) from None
        except (EOFError, OSError):
            message = f"crashed in '{step}': {_death(self.close(self.dying_seconds))}"
            raise WorkerError(self.role, "crashed", message) from None
        except (ValueError, RecursionError) as error:
            self.close()
            raise WorkerError(self.role, "crashed", f"garbled its answer to '{step}': {error}") from None
        except KeyboardInterrupt:
            self.close()
            raise
        if "raised" in answer:
            raise WorkerError(self.role, "raised", f"raised {answer['raised']}")
        if "refused" in answer:
            raise WorkerError(self.role, "refused", str(answer["refused"]))
        return answer, payload


class _Server:
    def __init__(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            # A forked child cannot use CUDA once its parent has asked the driver anything.
            self.process = subprocess.Popen(
                _python("server", str(theirs.fileno())),
                env=_environment({"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # it outlives Ctrl-C just long enough to end its children
            )

    def ask(self, request: wire.Message, descriptors: Sequence[int] = ()) -> wire.Message:
        deadline = time.monotonic() + _START_SECONDS
        try:
            wire.send(self._control, request, deadline=deadline)
            if descriptors:
                socket.send_fds(self._control, [b"."], descriptors)
            return wire.receive(self._control, deadline)[0]
        except BaseException as error:  # after half an exchange, answers would go to the wrong questions
            self._control.close()
            _servers.clear()
            if isinstance(error, EOFError | OSError):
                raise tw.DeviceError("the process that starts workers has died") from None
            raise

    def end(self, pid: int, patience: float) -> int:
        try:
            return int(self.ask({"end": pid, "patience": patience})["status"])
        except tw.DeviceError:
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
            return -signal.SIGKILL


_servers: list[_Server] = []


def server() -> _Server:
    """Starts it if need be, without waiting for its imports."""
    if not _servers or _servers[0].process.poll() is not None:
        _servers[:] = [_Server()]
    return _servers[0]


def fork(role: str, log: Path, variables: Mapping[str, str], timeout: float) -> Worker:
    ours, theirs = socket.socketpair()
    parent = server()
    with theirs, log.open("ab") as file:
        request = {"environment": _environment(variables), "folder": os.getcwd()}
        pid = parent.ask(request, [theirs.fileno(), file.fileno()])["pid"]
    worker = Worker(role, ours, lambda patience: parent.end(pid, patience), timeout)
    worker.group = pid
    return worker


class Wrapped:
    """A worker that starts afresh under another program, such as a sanitizer."""

    def __init__(self, wrapper: Sequence[str], device: str, log: Path, variables: Mapping[str, str]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="tw-")
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(address := f"{self._folder.name}/link")
        self._listener.listen(1)
        with log.open("ab") as file:
            self._process = subprocess.Popen(
                [*wrapper, *_python("worker", address, device)],
                env=_environment(variables),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    def connect(self, role: str, timeout: float) -> Worker:
        """The timeout covers all that the worker is then asked."""
        deadline = time.monotonic() + timeout
        self._listener.settimeout(0.05)
        while time.monotonic() < deadline and self._process.poll() is None:
            with contextlib.suppress(TimeoutError):
                worker = Worker(role, self._listener.accept()[0], self.end, timeout)
                # The wrapper outlives a worker that crashes, and only then writes down why.
                worker.deadline, worker.dying_seconds = deadline, WRAPPER_EXIT_SECONDS
                return worker
        if (status := self._process.poll()) is None:
            raise WorkerError(role, "hung", f"did not start within {timeout:g} s")
        raise WorkerError(role, "crashed", f"did not start: {_death(status)}")

    def end(self, patience: float = 0) -> int:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        if self._listener.fileno() >= 0:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._listener.close()
            self._folder.cleanup()
        return self._process.wait()


def _python(module: str, *arguments: str) -> list[str]:
    # -P: a user's `torch.py` or `random.py` in the current folder must not stand in for the real one.
    return [sys.executable, "-P", "-u", "-m", f"tilewright.check.inside.{module}", *arguments]


def _environment(variables: Mapping[str, str]) -> dict[str, str]:
    # A pool of compilers would import torch again in every worker.
    environment = {"TORCHINDUCTOR_COMPILE_THREADS": "1", **os.environ, **variables}
    home = Path(tw.__file__).parents[1]
    if home.name not in ("site-packages", "dist-packages"):  # a checkout, which only sys.path may know of
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(home), os.getenv("PYTHONPATH")]))
    return environment


def _death(status: int) -> str:
    if status >= 0:
        return f"it exited with status {status}"
    if status == -signal.SIGKILL:
        return "it was killed, perhaps for want of memory"
    return f"it was ended by signal {-status} ({signal.strsignal(-status)})"
