"""A fork while another thread compiles: neither process hangs."""

import os
import signal
import threading
import time

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright import frontend, timeline
from tilewright.backends import cuda
from tilewright.backends.cpu import compiler
from tilewright.runtime.executors import cpu

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def bump(x, *, width):
    for i in tw.parallel(x.shape[0], width):
        x[i] += 1


def run(width):
    tw.jit(bump)(x := np.ones(8), width=width)
    assert x.tolist() == [2] * 8


def compile_for_cuda(width):
    assert tw.jit(bump).compile(torch.ones(8), width=width, target="sm_90a").ptx


def start_pool(width):
    cpu._pool.__wrapped__()


def fork_during(work, module, name, monkeypatch):
    """Forks while a thread that does `work` is in a function, and does `work` in the child too."""
    entered, function, finished = threading.Event(), getattr(module, name), []

    def slowly(*args):
        if not entered.is_set():
            entered.set()
            time.sleep(0.1)
            finished.append(True)
        return function(*args)

    monkeypatch.setenv("TILEWRIGHT_CACHE", "0")
    monkeypatch.setattr(module, name, slowly)
    thread = threading.Thread(target=work, args=[32], daemon=True)
    thread.start()
    assert entered.wait(60)
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            work(64)
            os._exit(not finished)  # the locks of libraries are free only if the thread had left them
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    thread.join(60)
    assert not thread.is_alive()


@pytest.mark.parametrize(
    ("work", "module", "name"),
    [
        (run, frontend, "build"),
        (run, compiler, "_run"),
        (start_pool, compiler, "_run"),
        (compile_for_cuda, cuda, "compile_module"),
    ],
)
def test_a_fork_while_another_thread_compiles(work, module, name, monkeypatch):
    fork_during(work, module, name, monkeypatch)


def test_a_fork_while_another_thread_records_a_timeline(tmp_path, monkeypatch):
    run(8)
    with timeline.record(1, tmp_path):
        fork_during(run, compiler, "_run", monkeypatch)
