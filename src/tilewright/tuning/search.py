"""One search: which candidates are tried, in what order and for how long, and what is recorded."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import filelock

from tilewright import ir
from tilewright.runtime import records
from tilewright.runtime.records import FAULTS, Record, Trial, TuningWarning
from tilewright.tuning import shape_classes
from tilewright.tuning.job import Job, set_up
from tilewright.tuning.trials import OutOfTime, Rejected, Trials, server
from tilewright.tuning.worker import Built

_FINALISTS = 4
_MAX_COMPILERS = 16
_MAX_FAULTS = 4  # faults, after which the budget holds even though no candidate has passed
_MIN_GAIN = 0.01  # over the defaults; less is noise
_LOCK_SLACK_SECONDS = 120


def run(job: Job, *, again: bool, resume: bool) -> Record:
    """Without `resume`, a record that has a winner and knows every candidate is final."""
    with _locked(job):
        try:
            record = records.find(job.key)
        except records.DamagedRecord as error:
            _warn(f"{error.message}. It will be replaced.")
            record = None
        if record and record.winner and not again:
            tried = record.trials.keys() - (record.with_verdict("untried") if resume else ())
            if job.builders.keys() <= tried:
                return record
        example = shape_classes.example(job.arrays)
        # Times at other sizes cannot be compared, and a search in which all failed may have had bad data.
        if again or record is None or record.example != example or not record.ranking():
            record = Record(job.key, example)
        with tempfile.TemporaryDirectory(prefix="tilewright-tuning-") as folder:
            return _Search(job, record).run(Path(folder))


@contextlib.contextmanager
def _locked(job: Job) -> Iterator[None]:
    """Processes that want the same record take turns, so that only the first has to search."""
    with contextlib.ExitStack() as stack:
        if path := records.path_of(job.key):
            lock = filelock.FileLock(path.with_suffix(".lock"))
            try:
                try:
                    stack.enter_context(lock.acquire(timeout=0))
                except filelock.Timeout:
                    _say(f"Waiting for another process that is tuning {job.key.kernel}")
                    stack.enter_context(lock.acquire(timeout=2 * job.settings.budget + _LOCK_SLACK_SECONDS))
            except filelock.Timeout:
                raise ir.DeviceError(f"another process has held {lock.lock_file} for too long") from None
            except (OSError, NotImplementedError):
                pass  # saving will say if the folder cannot be written
        yield


class _Search:
    def __init__(self, job: Job, record: Record) -> None:
        self._job, self._record = job, record
        record.trials = {label: Trial() for label in job.builders} | record.trials
        self._built = functools.cache(lambda label: job.builders[label]())
        self._default = next(iter(job.builders))
        self._end = math.inf
        self._decided: list[str] = []  # the candidates that got their verdict in this search
        self._can_save = True

    def run(self, folder: Path) -> Record:
        job, record = self._job, self._record
        model = self._first_that_builds()
        waiting = self._among(record.with_verdict("untried"))
        is_stale = not record.ranking() and records.stale_paths(job.key)
        why = ", since its source has changed" if is_stale else ""
        _say(f"Tuning {job.key.kernel}({record.example}){why}")
        _say(f"  {len(waiting)} of {len(job.builders)} candidates to try, on {job.key.device}")
        setup = set_up(job, model, folder)
        with contextlib.closing(Trials(setup, job.executor, job.settings.timeout)) as self._trials:
            server.fork({}).close()  # importing torch there does not count against the budget
            self._end = time.monotonic() + job.settings.budget
            # On resuming, the candidate that set the expected result has to set it again.
            for label in self._among(record.with_verdict("timed")):
                if self._passes(label):
                    break
            with contextlib.suppress(OutOfTime):
                self._try_all(waiting)
            self._compare_finalists()
        self._save()
        self._conclude()
        return record

    def _among(self, labels: Sequence[str]) -> list[str]:
        wanted = set(labels)
        return [label for label in self._job.builders if label in wanted]

    def _first_that_builds(self) -> Built:
        """If none does, the call itself is at fault, and gets the error that it would get untuned."""
        errors = []
        for label in self._job.builders:
            try:
                return self._built(label)
            except (ir.ArgumentError, ir.CompileError) as error:
                errors.append(error)
        raise errors[0]

    def _deadline(self) -> float:
        """The budget holds once there is a winner and some progress, so that resuming comes to an end."""
        is_hopeless = len(self._record.with_verdict(*FAULTS)) >= _MAX_FAULTS
        return (
            self._end if self._decided and (self._among(self._record.ranking()) or is_hopeless) else math.inf
        )

    def _try_all(self, waiting: list[str]) -> None:
        # Compiling goes in batches between timings, which it would disturb.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        size, spilling = min(cores, _MAX_COMPILERS), {}
        while waiting:
            self._check_deadline()
            batch: dict[str, Built] = {}
            while waiting and len(batch) < size:
                label = waiting.pop(0)
                try:
                    batch[label] = self._built(label)
                except (ir.ArgumentError, ir.CompileError) as error:
                    self._note(label, Rejected("refused", error.message).trial)
            deadlines = {label: self._end if i else self._deadline() for i, label in enumerate(batch)}
            outcomes = self._trials.compile(batch, deadlines)
            for i, label in enumerate(batch):
                if (outcome := outcomes.get(label)) is None:
                    waiting[:0] = list(batch)[i:]
                    break
                if isinstance(outcome, Trial):
                    self._note(label, outcome)
                elif outcome and label != self._default:
                    spilling[label] = outcome
                    if self._has_timed_without_spills(spilling):
                        self._note(label, _spills(outcome))
                else:
                    spilling |= {label: outcome} if outcome else {}
                    self._try(label)
        is_pruned = self._has_timed_without_spills(spilling)
        for label in self._among([x for x in spilling if self._record.trials[x].verdict == "untried"]):
            self._note(label, _spills(spilling[label])) if is_pruned else self._try(label)

    def _has_timed_without_spills(self, spilling: Mapping[str, int]) -> bool:
        return any(label not in spilling for label in self._among(self._record.ranking()))

    def _check_deadline(self) -> None:
        if time.monotonic() >= self._deadline():
            raise OutOfTime

    def _try(self, label: str) -> None:
        self._check_deadline()
        try:
            self._trials.check(label, self._built(label), self._deadline())
            trial = Trial("timed", _rounded(self._trials.benchmark([label])[label].microseconds))
        except Rejected as rejection:
            trial = rejection.trial
        self._note(label, trial)

    def _passes(self, label: str) -> bool:
        try:
            self._trials.check(label, self._built(label), math.inf)
        except Rejected as rejection:
            self._note(label, rejection.trial)
        except (ir.ArgumentError, ir.CompileError) as error:
            self._note(label, Rejected("refused", error.message).trial)
        else:
            return True
        return False

    def _compare_finalists(self) -> None:
        """Times taken minutes apart differ by the clock's drift, so the best few are timed side by side."""
        record, default = self._record, self._default
        record.winner = None
        while True:
            ranking = [label for label in record.ranking() if label in self._job.builders]
            finalists = [label for i, label in enumerate(ranking) if i < _FINALISTS or label == default]
            if all(map(self._passes, finalists)):
                break
        times = {label: record.trials[label].microseconds or math.inf for label in finalists}
        if len(finalists) > 1:
            try:
                times = {label: x.microseconds for label, x in self._trials.benchmark(finalists).items()}
            except Rejected as rejection:
                _warn(f"The final of {record.key.kernel} {rejection.trial}. Earlier times decide.")
        record.trials |= {label: Trial("timed", _rounded(x)) for label, x in times.items()}
        if times:
            record.winner = min(times, key=lambda label: times[label] * (1 - _MIN_GAIN * (label == default)))

    def _note(self, label: str, trial: Trial) -> None:
        record, count = self._record, len(self._job.builders)
        record.trials[label] = trial
        record.winner = None if label == record.winner else record.winner
        self._decided.append(label)
        done = count - len(self._among(record.with_verdict("untried")))
        _say(f"  [{done:{len(str(count))}}/{count}] {label}: {trial}")
        self._save()

    def _save(self) -> None:
        try:
            if self._can_save:
                records.save(self._record)
        except OSError as error:
            self._can_save = False
            _warn(f"Tilewright cannot write a tuning record in {records.directory()}: {error.strerror}")

    def _conclude(self) -> None:
        record, name = self._record, self._record.key.kernel

        def listed(labels: Sequence[str]) -> str:
            lines = [f"\n  {label}: {record.trials[label]}" for label in labels[:8]]
            return "".join(lines) + (f"\n  and {len(labels) - 8} more" if len(labels) > 8 else "")

        faulty = self._among(record.with_verdict(*FAULTS))
        if record.winner is None:
            kind = ir.ExecutionError if faulty else ir.CompileError
            raise kind(f"no candidate for {name} passed:{listed(faulty or list(self._job.builders))}")
        _say(f"  {_summary(record, self._default)}")
        if faulty := [label for label in faulty if label in self._decided]:
            _warn(f"These candidates for {name} misbehaved, and were left out:{listed(faulty)}")
        if self._trials.is_degenerate:
            _warn(
                f"{name} was tuned on data whose result is all zero or NaN, which can hide a wrong candidate"
            )


def _summary(record: Record, default: str) -> str:
    best, usual = record.trials[record.winner or ""], record.trials[default]
    text = f"Winner: {record.winner}, {best}"
    if record.winner == default:
        text += ", the default"
    elif usual.microseconds and best.microseconds:
        text += f", {usual.microseconds / best.microseconds:.2f}x as fast as the default"
    untried = len(record.with_verdict("untried"))
    return f"{text}. The budget left {untried} untried; tune again to go on" if untried else text


def _spills(count: int) -> Trial:
    return Trial("spills", detail=f"{count:,} bytes a thread")


def _rounded(microseconds: float) -> float:
    return float(f"{microseconds:.5g}")


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _warn(text: str) -> None:
    warnings.warn(text, TuningWarning, stacklevel=1)
