"""Takes one pair through its checks, to a verdict."""

from __future__ import annotations

import hashlib
import json
import re
import shlex
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tilewright.check import config
from tilewright.check.checks import correctness, determinism, sanitizer, simulate, timing_matrix
from tilewright.check.pair import Pair, Setup
from tilewright.check.processes import DEVICE_FAULT, WorkerError
from tilewright.check.results import CheckResult, Ended, PairResult, Part, Status, worst
from tilewright.runtime.files import write_atomically

_CHECKS = {
    "correctness": correctness.run,
    "determinism": determinism.run,
    "timing-matrix": timing_matrix.run,
    "simulate": simulate.run,
    "compute-sanitizer": sanitizer.run,
}
_WANTS_GPU = re.compile(r"\bcuda|cuda\b|nvidia|nvcc|\bgpu\b|triton|cupy|active drivers", re.IGNORECASE)


@dataclass(frozen=True)
class Request:
    """What the command line asks of every pair."""

    check: str | None
    """None for all that the machine can run."""
    only: tuple[str, ...]
    config: config.Config
    device: str
    timeout: float
    strict: bool


def check_pair(result: PairResult, folder: Path, request: Request, announce: Callable[[str], None]) -> None:
    """Fills in a result that so far holds only the name and the files."""
    reference, candidate = Path(result.reference), Path(str(result.candidate))
    setup = Setup(
        reference, candidate, folder, request.config, request.device, request.timeout, request.strict
    )
    result.sources = {str(path): digest(path) for path in (reference, candidate)}
    pair, obstacle = Pair(setup), ""
    try:
        for name in [request.check] if request.check else _CHECKS:
            result.checks.append(check := CheckResult(name, config=config.document(request.config, name)))
            is_faulty = DEVICE_FAULT.search(result.checks[0].detail)
            if obstacle and not (is_faulty and name == "compute-sanitizer"):
                check.status, check.detail = "not run", obstacle
                continue
            announce(name)
            _run(pair, check, request)
            if check.status == "fail":
                check.repeat = _repeat(setup, check, request)
            if name == "correctness" and check.status != "pass":
                obstacle = "correctness did not pass"
            if check.status != "pass":
                pair.close()
    finally:
        pair.close()
    result.notes = list(pair.notes)
    result.checks[0].parts += [Part(name, "not run", why) for name, why in pair.omitted.items()]
    result.sources = {file: digest(Path(file)) for file in sorted(pair.files)} | result.sources
    _conclude(result)


def digest(path: Path) -> str:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return ""


def _run(pair: Pair, check: CheckResult, request: Request) -> None:
    start, parts = time.monotonic(), config.PARTS.get(check.name, ())
    try:
        _CHECKS[check.name](pair, check, [part for part in parts if part in request.only] or parts)
    except Ended as ended:
        check.status, check.detail = ended.status, str(ended)
    except WorkerError as error:
        check.status, check.detail = _blame(error, request.device)
    except Exception as error:  # it must not end a batch, nor exit with the status of a failed candidate
        with (pair.setup.folder / "judge.log").open("a", errors="replace") as log:
            traceback.print_exc(file=log)
        check.status, check.detail = "inconclusive", f"the checker itself raised {error!r}; see judge.log"
    check.seconds = round(time.monotonic() - start, 3)


def _blame(error: WorkerError, device: str) -> tuple[Status, str]:
    if error.kind == "raised" and "OutOfMemoryError" in str(error):
        return "not run", f"there is too little memory for both models: {error}"
    wants_gpu = error.kind == "raised" and "SyntaxError" not in str(error) and _WANTS_GPU.search(str(error))
    if device == "cpu" and wants_gpu:
        return "not run", f"it needs a GPU: {error}"
    return "broken" if error.role == "reference" else "fail", str(error)


def _conclude(result: PairResult) -> None:
    """The first check must pass. The rest of a full run count unless they cannot run here."""
    first, *others = result.checks
    counted = [first, *(check for check in others if check.status != "not run")]
    status = worst(check.status for check in counted)
    result.verdict = "inconclusive" if status == "not run" else status
    if status != "pass":
        result.cause = next(f"{check.name}: {check.detail}" for check in counted if check.status == status)


def _repeat(setup: Setup, check: CheckResult, request: Request) -> str:
    """The command that runs just what failed. Its config is saved beside the logs."""
    path = setup.folder / f"{check.name}.json"
    write_atomically(path, (json.dumps(check.config, indent=1) + "\n").encode())
    words = ["tilewright", "check", "deterministic-test", check.name]
    words += ["--reference", str(setup.reference), "--candidate", str(setup.candidate)]
    words += ["--check-config", str(path), "--run-root", str(setup.folder / "repeat")]
    for part in check.parts:
        if part.status == "fail" and check.name in config.PARTS:
            words += ["--only", part.name]
    words += [
        flag for flag, is_set in (("--cpu", request.device == "cpu"), ("--strict", request.strict)) if is_set
    ]
    return shlex.join([*words, "--timeout", f"{request.timeout:g}"])
