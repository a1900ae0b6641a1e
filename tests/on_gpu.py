"""Runs every test that needs a GPU, compute-sanitizer's among them. Arguments go to pytest.

It installs nothing, and needs the package's dependencies, pytest and pytest-xdist. Most tests share the card,
a worker to a core. Those marked `alone` are collected meanwhile, and run once the workers have gone.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
MAX_WORKERS = 16  # each holds a few gigabytes, on the card and off it
# Every core has a worker, so none should start threads or compilers that wait by spinning.
QUIET = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


def what_is_missing():
    from targets import has_hopper
    from tilewright.check.checks.sanitizer import find_program

    if not has_hopper():
        return "a Hopper GPU, and a build of torch with CUDA"
    return None if find_program() else "compute-sanitizer, on the PATH or in CUDA_HOME"


class After:
    """A plugin that holds the tests back until a process has ended."""

    def __init__(self, process):
        self._process, self.ended = process, time.monotonic()

    def pytest_collection_finish(self):
        self._process.wait()
        self.ended = time.monotonic()


def main(arguments):
    start = time.monotonic()
    os.chdir(ROOT)
    # Over a hundred processes import torch and the package, and none should compile them again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    sys.path[:0] = paths = [str(ROOT / "src"), str(ROOT / "tests")]
    os.environ["PYTHONPATH"] = os.pathsep.join([*paths, *filter(None, [os.getenv("PYTHONPATH")])])
    os.environ.update(QUIET | dict(os.environ))
    if missing := what_is_missing():
        sys.exit(f"The GPU tests need {missing}.")
    options = ["-q", "-p", "no:benchmark", "-p", "no:cacheprovider", *arguments]
    workers = ["-n", str(min(len(os.sched_getaffinity(0)), MAX_WORKERS)), "--dist", "worksteal"]
    with tempfile.TemporaryDirectory(prefix="tilewright-tests-") as cache:
        os.environ.setdefault("TILEWRIGHT_TEST_CACHE", cache)
        command = [sys.executable, "-m", "pytest", "-m", "gpu and not alone", *workers, *options]
        with subprocess.Popen(command) as sharing:
            alone = pytest.main(["-m", "gpu and alone", *options, "-n", "0"], [after := After(sharing)])
    print(f"{time.monotonic() - start:.0f} s in all, of which {after.ended - start:.0f} s on the shared card")
    # A selection such as `-k` may leave one of the two without tests.
    return int({alone, sharing.returncode} - {pytest.ExitCode.NO_TESTS_COLLECTED} != {pytest.ExitCode.OK})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
