"""A worker that runs under another program, as it does under compute-sanitizer."""

import sys

import pytest

from tilewright.check import processes

# Its "worker" hangs up at once. It then takes a while over its log.
WRAPPER = """
import pathlib, socket, sys, time
with socket.socket(socket.AF_UNIX) as link:
    link.connect(sys.argv[-2])
time.sleep(0.5)
pathlib.Path(sys.argv[1]).write_text("summary")
sys.exit(7)
"""


def test_the_wrapper_of_a_crashed_worker_may_finish_its_log(tmp_path):
    log = tmp_path / "tool.log"
    wrapped = processes.Wrapped([sys.executable, "-c", WRAPPER, str(log)], "cpu", tmp_path / "output.log", {})
    with pytest.raises(processes.WorkerError, match="exited with status 7"):
        wrapped.connect("candidate", 30).ask("call")
    assert log.read_text() == "summary"
