"""Worker processes for the checker and the autotuner, which can crash or be killed without harm to them.

`multiprocessing` would run the user's script again in each worker, and each would import torch anew. Here a
fork server imports it once, never touches a GPU, and forks a worker in milliseconds. Messages are JSON and
raw bytes, so reading one runs no code.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NoReturn

from tilewright.ir import DeviceError

Message = dict[str, Any]

MAX_BYTES = 1 << 26  # of a message's JSON, and of its data
_SIZES = struct.Struct("<II")
_START_SECONDS = 600
_MAX_SECONDS = 2e6  # a socket's timeout is 31 bits of milliseconds


def send(
    link: socket.socket, message: Message, data: bytes | memoryview = b"", deadline: float | None = None
) -> None:
    text = json.dumps(message).encode()
    _set_deadline(link, deadline)
    link.sendall(_SIZES.pack(len(text), len(data)) + text)
    if len(data):
        link.sendall(data)


def receive(link: socket.socket, deadline: float | None = None) -> tuple[Message, bytearray]:
    """Raises EOFError if the other end has gone, TimeoutError at the deadline, and ValueError on nonsense."""
    sizes = _SIZES.unpack(_read(link, _SIZES.size, deadline))
    if max(sizes) > MAX_BYTES:
        raise ValueError(f"a message of {max(sizes):,} bytes")
    message = json.loads(_read(link, sizes[0], deadline))
    if not isinstance(message, dict):
        raise ValueError("a message that is no JSON object")
    return message, _read(link, sizes[1], deadline)


def _read(link: socket.socket, count: int, deadline: float | None) -> bytearray:
    data = bytearray(count)
    rest = memoryview(data)
    while rest:
        _set_deadline(link, deadline)
        if not (received := link.recv_into(rest)):
            raise EOFError
        rest = rest[received:]
    return data


def _set_deadline(link: socket.socket, deadline: float | None) -> None:
    link.settimeout(None if deadline is None else min(max(deadline - time.monotonic(), 1e-3), _MAX_SECONDS))


class WorkerLost(Exception):
    """A worker gave no answer, and has been ended."""

    def __init__(self, kind: Literal["crashed", "hung"], message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Process:
    """The caller's end of a worker, which leads a process group.

    `end` takes the seconds to wait before a kill, and gives the exit status. A worker that hangs up gets
    `exit_seconds` to show why.
    """

    def __init__(
        self, link: socket.socket, pid: int, end: Callable[[float], int], exit_seconds: float = 5
    ) -> None:
        self._link, self.pid, self._end, self._exit_seconds = link, pid, end, exit_seconds
        self.status: int | None = None

    def send(self, message: Message, data: bytes | memoryview, deadline: float | None = None) -> None:
        with self._closed_on_error():
            send(self._link, message, data, deadline)

    def receive(self, deadline: float) -> tuple[Message, bytearray]:
        with self._closed_on_error():
            return receive(self._link, deadline)

    def signal(self, number: int) -> None:
        if self.status is None:
            signal_group(self.pid, number)

    def close(self, patience: float = 0) -> int:
        if self.status is None:
            self._link.close()
            self.status = self._end(patience)
        return self.status

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            self.close()
            raise WorkerLost("hung", "it gave no answer in time") from None
        except (EOFError, OSError):
            raise WorkerLost("crashed", describe_exit(self.close(self._exit_seconds))) from None
        except (ValueError, RecursionError) as error:
            self.close()
            raise WorkerLost("crashed", f"it garbled its answer: {error}") from None
        except KeyboardInterrupt:
            self.close()
            raise


class ForkServer:
    """It imports `module`, and each of its workers calls that module's `serve` with a socket."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._server: subprocess.Popen[bytes]
        self._control: socket.socket | None = None
        self._lock = threading.RLock()
        if sys.platform != "win32":  # every subcommand imports this module
            os.register_at_fork(after_in_child=self._disconnect)

    def start(self) -> socket.socket:
        """Does nothing if it is running, and does not wait for its imports."""
        with self._lock:
            if self._control is None or self._server.poll() is not None:
                self._control, theirs = socket.socketpair()
                with theirs:
                    # A forked child cannot use CUDA once its parent has asked the driver anything.
                    variables = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
                    arguments = [__name__, self._module, str(theirs.fileno())]
                    self._server = spawn([], arguments, variables, pass_fds=[theirs.fileno()])
            return self._control

    def fork(self, variables: Mapping[str, str], log: int | None = None) -> Process:
        """The worker has the caller's folder and environment, and prints to the file descriptor `log`."""
        ours, theirs = socket.socketpair()
        with theirs, self._lock:
            control, request = self.start(), {"environment": _environment(variables), "folder": os.getcwd()}
            pid = self._ask(control, request, [theirs.fileno()] if log is None else [theirs.fileno(), log])
        return Process(ours, pid, partial(self._end, control, pid))

    def _end(self, control: socket.socket, pid: int, patience: float) -> int:
        try:
            return self._ask(control, {"end": pid, "patience": patience})
        except DeviceError:
            signal_group(pid, signal.SIGKILL)
            return -signal.SIGKILL

    def _ask(self, control: socket.socket, request: Message, descriptors: Sequence[int] = ()) -> int:
        with self._lock:
            deadline = time.monotonic() + _START_SECONDS
            try:
                send(control, request, deadline=deadline)
                if descriptors:
                    socket.send_fds(control, [b"."], descriptors)
                return int(receive(control, deadline)[0]["answer"])
            except BaseException as error:  # after half an exchange, answers would go to the wrong questions
                control.close()
                self._control = None if control is self._control else self._control
                if isinstance(error, EOFError | OSError):
                    raise DeviceError("the process that starts workers has died") from None
                raise

    def _disconnect(self) -> None:
        """A fork of the caller needs a server of its own, and must not keep this one alive."""
        if self._control is not None:
            self._control.close()
        self._control, self._lock = None, threading.RLock()


def spawn(
    wrapper: Sequence[str], arguments: Sequence[str], variables: Mapping[str, str], **options: Any
) -> subprocess.Popen[bytes]:
    """Runs `python -m` with the caller's `sys.path`, in a session of its own, where Ctrl-C does not reach."""
    # A user's `triton.py` in the current folder must not stand in for the real one.
    skipped = {os.getcwd()} - {os.path.dirname(os.path.dirname(__file__))}
    path = [*(x for x in map(os.path.abspath, sys.path) if x not in skipped), os.getenv("PYTHONPATH")]
    return subprocess.Popen(
        [*wrapper, sys.executable, "-P", "-u", "-m", *arguments],
        env=_environment(variables) | {"PYTHONPATH": os.pathsep.join(filter(None, path))},
        start_new_session=True,
        **{"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, **options},
    )


def signal_group(pid: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(pid, number)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"it exited with status {status}"
    if status == -signal.SIGKILL:
        return "it was killed, perhaps for want of memory"
    return f"it was ended by signal {-status} ({signal.strsignal(-status)})"


def _environment(variables: Mapping[str, str]) -> dict[str, str]:
    # A pool of Inductor's compilers would import torch again in every worker.
    return {"TORCHINDUCTOR_COMPILE_THREADS": "1", **os.environ, **variables}


def _run_server(serve: Callable[[socket.socket], None], control: socket.socket) -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    gc.freeze()  # or each child's first collection would copy every page
    children: set[int] = set()
    try:
        while True:
            request, _ = receive(control)
            if "end" in request:
                children.discard(request["end"])
                send(control, {"answer": _reap(request["end"], request["patience"])})
                continue
            _, descriptors, _, _ = socket.recv_fds(control, 1, 2)
            if (pid := os.fork()) == 0:
                control.close()
                _run_worker(serve, request, *descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
            children.add(pid)
            send(control, {"answer": pid})
    except (EOFError, ConnectionError):  # the caller has gone
        for pid in children:
            _reap(pid, 0)


def _run_worker(serve: Callable[[socket.socket], None], request: Message, link: int, *logs: int) -> NoReturn:
    try:
        os.setsid()  # so that what it starts can be ended with it
        for log in logs:
            os.dup2(log, 1)
            os.dup2(log, 2)
            os.close(log)
        os.set_inheritable(link, False)
        os.environ.clear()
        os.environ.update(request["environment"])
        os.chdir(request["folder"])
        tempfile.tempdir = None
        with contextlib.suppress(EOFError, ConnectionError):
            serve(socket.socket(fileno=link))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _reap(pid: int, patience: float) -> int:
    """Kills a worker and all that it started. One that is dying gets time to show of what."""
    deadline = time.monotonic() + patience
    ended, status = os.waitpid(pid, os.WNOHANG)
    while not ended and time.monotonic() < deadline:
        time.sleep(0.005)
        ended, status = os.waitpid(pid, os.WNOHANG)
    signal_group(pid, signal.SIGKILL)
    if not ended:
        os.kill(pid, signal.SIGKILL)  # it may not have made its group yet
        _, status = os.waitpid(pid, 0)
    return os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    _run_server(importlib.import_module(sys.argv[1]).serve, socket.socket(fileno=int(sys.argv[2])))
    os._exit(0)
