"""Finds the pairs in two files or folders, and checks those that an earlier run has not."""

from __future__ import annotations

import contextlib
import fcntl
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

from tilewright.check import html_report, report, runs
from tilewright.check.report import Report
from tilewright.check.results import PairResult
from tilewright.ir import ArgumentError
from tilewright.runtime.files import write_atomically

# KernelBench names a problem `19_ReLU.py`, and a candidate for it `level_1_problem_19_sample_0_kernel.py`.
_GENERATED = re.compile(r"level_(\d+)_problem_(\d+)_sample_\d+_kernel\.py")
_NUMBERED = re.compile(r"(\d+)_.*")


def find_pairs(reference: Path, candidate: Path) -> list[PairResult]:
    reference, candidate = reference.absolute(), candidate.absolute()
    if reference.is_file():
        return [PairResult(candidate.stem, str(reference), str(candidate))]
    candidates, pairs = _sources(candidate), []
    for path in _sources(reference):
        relative = path.relative_to(reference)
        found = [x for x in candidates if x == candidate / relative or _was_generated_for(x, path)]
        if not (_mentions(path, b"get_inputs") or any(_mentions(x, b"ModelNew") for x in found)):
            continue  # a module that problems import
        for x in found:
            pairs.append(PairResult(x.relative_to(candidate).with_suffix("").as_posix(), str(path), str(x)))
        if not found:
            name = relative.with_suffix("").as_posix()
            pairs.append(PairResult(name, str(path), None, "fail", f"there is no {candidate / relative}"))
    if not any(pair.candidate for pair in pairs):
        raise ArgumentError(f"no .py file in {candidate} has the name of one in {reference}")
    names = [pair.name for pair in pairs]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ArgumentError(
            f"{twice} fits several references in {reference}", hint="Check a level at a time."
        )
    return pairs


def unpaired(pairs: list[PairResult], *folders: Path) -> list[str]:
    paired = {file for pair in pairs for file in (pair.reference, pair.candidate)}
    return sorted({str(x) for folder in folders for x in _sources(folder.absolute())} - paired)


def run(
    pairs: list[PairResult],
    left_out: list[str],
    root: Path,
    request: runs.Request,
    *,
    resume: bool,
    announce: Callable[[PairResult, str], None],
    finished: Callable[[PairResult, bool], None],
) -> Report:
    """`finished` is also told whether the result is an earlier run's."""
    whole = Report(report.machine(request.device), json.loads(json.dumps(asdict(request))), left_out=left_out)
    with _locked(root):
        with contextlib.suppress(FileNotFoundError, ValueError):
            report.load(root / "report.json")
        _save(whole, root)  # an earlier verdict must not stand for this run, should it be killed
        for pair in pairs:
            folder = root / "pairs" / pair.name
            earlier = _earlier(pair, folder, whole) if resume else None
            if pair.candidate and not earlier:
                folder.mkdir(parents=True, exist_ok=True)
                for stale in [*folder.glob("*.log"), *folder.glob("report.json")]:
                    stale.unlink()
                runs.check_pair(pair, folder, request, partial(announce, pair))
                logs = sorted(path for path in folder.glob("*.log") if path.stat().st_size)
                pair.logs = [path.relative_to(root).as_posix() for path in logs]
                Report(whole.machine, whole.request, [pair], complete=True).save(folder / "report.json")
            whole.pairs.append(earlier or pair)
            whole.left_out = [x for x in whole.left_out if x not in whole.pairs[-1].sources]  # a helper
            whole.complete = len(whole.pairs) == len(pairs)
            if whole.complete or not earlier:
                _save(whole, root)
            finished(earlier or pair, earlier is not None)
    return whole


def _sources(folder: Path) -> list[Path]:
    paths = [x for x in folder.rglob("*.[pP][yY]") if x.is_file() and "/." not in f"/{x.relative_to(folder)}"]
    return sorted(paths, key=lambda x: re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(x)))


def _mentions(path: Path, word: bytes) -> bool:
    try:
        # A problem in UTF-16 cannot run, and must get a verdict that says so.
        return word in path.read_bytes().replace(b"\0", b"")
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None


def _was_generated_for(candidate: Path, reference: Path) -> bool:
    generated, numbered = _GENERATED.fullmatch(candidate.name), _NUMBERED.fullmatch(reference.name)
    if not (generated and numbered and int(generated[2]) == int(numbered[1])):
        return False
    level = re.fullmatch(r"level_?(\d+)", reference.parent.name)
    return level is None or int(level[1]) == int(generated[1])


def _earlier(pair: PairResult, folder: Path, now: Report) -> PairResult | None:
    """A pass or a failure still stands if the files, the request and the machine are the same."""
    try:
        before = report.load(folder / "report.json")
        (result,) = before.pairs
    except (OSError, ValueError):
        return None
    stands = (
        (before.machine, before.request) == (now.machine, now.request)
        and (result.reference, result.candidate) == (pair.reference, pair.candidate)
        and result.verdict in ("pass", "fail")
        and all(runs.digest(Path(file)) == digest for file, digest in result.sources.items())
    )
    return result if stands else None


def _save(whole: Report, root: Path) -> None:
    whole.save(root / "report.json")
    write_atomically(root / "report.html", html_report.render(whole).encode(errors="replace"))


@contextlib.contextmanager
def _locked(root: Path) -> Iterator[None]:
    try:
        root.mkdir(parents=True, exist_ok=True)
        with (root / ".lock").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
    except BlockingIOError:
        raise ArgumentError(
            f"another check is running in {root}", hint="Choose another --run-root."
        ) from None
    except OSError as error:
        raise ArgumentError(f"cannot use {error.filename or root}: {error.strerror}") from None
