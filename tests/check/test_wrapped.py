"""A worker that runs under another program, as it does under compute-sanitizer."""

import sys
from dataclasses import replace

import pytest

from tilewright.check import processes, runs
from tilewright.check.checks import sanitizer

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


# It runs the worker without a GPU, and then writes a clean log.
TOOL = """#!{python}
import os, pathlib, runpy, sys, torch
log = pathlib.Path(sys.argv[sys.argv.index("--log-file") + 1])
os.environ["UNDER_A_TOOL"] = "1"
torch.cuda.memory.caching_allocator_enable = lambda value: None
sys.argv = sys.argv[-3:]
runpy.run_module(sys.argv[0], run_name="__main__")
log.write_text("========= ERROR SUMMARY: 0 errors")
"""


class Card(str):
    """The CPU, which the sanitizer's check takes for a GPU."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return False


@pytest.mark.parametrize(("seconds", "status"), [(0, 0), (60, 3)])
def test_a_full_run_passes_only_if_its_sanitizer_finishes(command, files, monkeypatch, seconds, status):
    tool = files.write("tool", TOOL.format(python=sys.executable))
    tool.chmod(0o755)
    monkeypatch.setattr(sanitizer, "find_program", lambda: str(tool))

    def run(pair, *rest):
        pair.open()
        pair.setup = replace(pair.setup, device=Card("cpu"))
        sanitizer.run(pair, *rest)

    monkeypatch.setitem(runs._CHECKS, "compute-sanitizer", run)
    candidate = files.candidate(f"time.sleep({seconds} * ('UNDER_A_TOOL' in os.environ)) or 2 * x")
    config = files.write("c.json", '{"tool_timeout_seconds": 3, "graph_replays": 0, "timing_trials": 1}')
    options = "--cpu", "--only", "eager", "--only", "memcheck", "--check-config", config
    outcome = command(files.reference("x + x"), candidate, *options)
    if status:
        outcome.ends(3, "memcheck did not finish in 3 s")
        assert "Undecided: compute-sanitizer (memcheck)." in outcome.verdict_line
    else:
        assert (
            "compute-sanitizer (initcheck, racecheck, synccheck, graph replays)"
            in outcome.passes().verdict_line
        )
