"""The fork server that `check` and `tuning` share."""

import os
import signal
import time

import pytest

from tilewright import workers

ECHO = """
import os
from tilewright import workers

def serve(link):
    while True:
        request, data = workers.receive(link)
        if request:
            os.abort()
        workers.send(link, {"parent": os.getppid(), "word": os.getenv("WORD")}, data)
"""


@pytest.fixture
def server(tmp_path, monkeypatch):
    (tmp_path / "echo.py").write_text(ECHO)
    monkeypatch.syspath_prepend(tmp_path)
    return workers.ForkServer("echo")


def ask(process, request=None):
    process.send(request or {}, b"data")
    return process.receive(time.monotonic() + 60)


def test_a_crash_is_named_and_a_dead_server_is_replaced(server):
    first = server.fork({"WORD": "one"})
    answer, data = ask(first)
    assert (answer["word"], data) == ("one", b"data")
    with pytest.raises(workers.WorkerLost, match="signal 6"):
        ask(first, {"crash": True})
    os.kill(answer["parent"], signal.SIGKILL)
    os.waitid(os.P_PID, answer["parent"], os.WEXITED | os.WNOWAIT)
    assert ask(server.fork({}))[0]["parent"] != answer["parent"]


def test_a_file_in_the_current_folder_replaces_no_module(server, tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "numpy.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path / "mine")
    monkeypatch.syspath_prepend("")
    assert ask(server.fork({}))[1] == b"data"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_of_the_caller_starts_a_server_of_its_own(server):
    process = server.fork({})
    parent = ask(process)[0]["parent"]
    if (child := os.fork()) == 0:
        try:
            os._exit(ask(server.fork({}))[0]["parent"] == parent)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0 and ask(process)[0]["parent"] == parent
