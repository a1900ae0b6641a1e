"""compute-sanitizer finds nothing in the catalogue, in a process where it does find a planted fault."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from library import sanitized
from library.catalogue import CALLS, ON_HOPPER
from tilewright.check.checks.sanitizer import find_program, read_log

pytestmark = [pytest.mark.gpu, pytest.mark.long]

PARTS = 3
CASES = [f"{name}:sm_90a" for name in CALLS] + [f"{name}:sm_80" for name in CALLS if name not in ON_HOPPER]
# The last two follow from memcheck's planted fault, which ends the process.
_NO_FINDING = re.compile(
    "COMPUTE-SANITIZER|SUMMARY|didn't terminate successfully|application returned an error"
)
_OPTIONS = {"memcheck": ["--padding", "4096"]}  # or an overrun could land in a neighbour


def sanitize(tool, cases, folder):
    """What the process printed, and the tool's log."""
    log = folder / f"{tool}.log"
    command = [
        *(find_program(), "--tool", tool, *_OPTIONS.get(tool, ()), "--log-file", log.name),
        *("--print-limit", "0", "--show-backtrace", "no", "--report-api-errors", "no"),
        *(sys.executable, "-m", "library.sanitized", tool, *cases),
    ]
    # Without torch's cache each tensor is an allocation, whose bounds and history the tools know.
    variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=600
    )
    return done.stdout + done.stderr, log.read_text(errors="replace")


def findings_in(log):
    lines = [line.lstrip("=").strip() for line in log.splitlines() if not _NO_FINDING.search(line)]
    return [text for text in "\n".join(lines).split("\n\n") if text.strip()]


@pytest.mark.parametrize("part", range(PARTS))
def test_every_kernel_is_clean_under_every_tool(part, tmp_path):
    assert find_program(), "compute-sanitizer is not on the PATH or in CUDA_HOME"
    cases = CASES[part::PARTS]
    for case in cases:  # compiles each once, and not in every tool's process
        sanitized.launch(*case.split(":"))
    with ThreadPoolExecutor(len(sanitized.PLANTED)) as pool:
        runs = list(pool.map(lambda tool: (tool, *sanitize(tool, cases, tmp_path)), sanitized.PLANTED))
    for tool, output, log in runs:
        findings = findings_in(log)
        real = [x for x in findings if "tw_planted" not in x]
        assert not real, f"{tool}: {real[0]}"
        assert re.findall(r"^ran (.*)", output, re.MULTILINE) == cases, f"{tool}: {output[-2000:]}"
        assert read_log(log).errors and any(sanitized.PLANTED[tool] in x for x in findings), log[:2000]
