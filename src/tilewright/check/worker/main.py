"""A process that imports one user's file, and takes the steps that the judge asks for."""

from __future__ import annotations

import contextlib
import faulthandler
import re
import socket
import sys
import traceback
import warnings

import torch

from tilewright import workers
from tilewright.check.worker.reference import Reference
from tilewright.check.worker.runner import Runner
from tilewright.check.worker.tampering import Refusal, Seal

_MAX_ERROR_LENGTH = 2000
_BOILERPLATE = re.compile(r"\n(Search for `cuda|CUDA kernel errors might).*", re.DOTALL)


def serve(link: socket.socket, seal: Seal | None) -> None:
    faulthandler.enable()
    warnings.filterwarnings("ignore", message=".*[Dd]eterministic")  # that mode is on only for its poison
    runner: Runner | None = None
    path = ""
    answer: workers.Message | memoryview
    while True:
        request, data = workers.receive(link)
        step, arguments = request["step"], request["arguments"] | ({"data": data} if data else {})
        try:
            torch.set_grad_enabled(False)
            if step == "load":
                path = arguments["path"]
                kind = Reference if arguments["role"] == "reference" else Runner
                runner, answer = kind(**arguments), {}
            else:
                answer = getattr(runner, step)(**arguments) or {}
            if seal and step not in ("read", "write") and type(runner) is Runner:
                seal.check()
        except Refusal as refusal:
            answer = {"refused": str(refusal)}
        except BaseException as error:  # sys.exit() too
            traceback.print_exc()
            answer = {"raised": _summary(error, path)}
        workers.send(link, *((answer, b"") if isinstance(answer, dict) else ({}, answer)))


def _summary(error: BaseException, path: str) -> str:
    while "error during capture" in str(error) and error.__context__:
        error = error.__context__
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    text = _BOILERPLATE.sub("", str(error)).strip()
    if len(text) > _MAX_ERROR_LENGTH:
        text = f"{text[: _MAX_ERROR_LENGTH // 2]}\n...\n{text[-_MAX_ERROR_LENGTH // 2 :]}"
    return f"{type(error).__name__}{f' at line {lines[-1]}' if lines else ''}: {text}"


if __name__ == "__main__":
    _, address, device = sys.argv
    torch.empty(1, device=device)  # several workers can start CUDA at once
    torch.cuda.memory.caching_allocator_enable(False)  # so that a sanitizer sees where each tensor ends
    with socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(EOFError, ConnectionError):
        connection.connect(address)
        serve(connection, None)  # nothing is timed here
