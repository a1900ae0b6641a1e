"""What tuning found, kept in one JSON file for each device, kernel, source and shape class."""

from __future__ import annotations

import hashlib
import json
import math
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tilewright import ir
from tilewright.backends import cpu
from tilewright.runtime import disk_cache, executors
from tilewright.runtime.executors.cuda import Cuda
from tilewright.runtime.files import read_json, write_atomically

FORMAT, VERSION = "tilewright tuning", 1
FAULTS = ("wrong", "crashed", "hung")
VERDICTS = ("timed", "untried", "refused", "spills", *FAULTS)


class DamagedRecord(ir.ArgumentError):
    """The file is no tuning record, and may be replaced."""


class NewerRecord(ir.ArgumentError):
    """A later release wrote the file, and it must be left alone."""


class TuningWarning(RuntimeWarning):
    """A candidate misbehaved, or a call runs untuned."""


class Key(NamedTuple):
    device: str
    kernel: str
    shape_class: str
    source: str


@dataclass(frozen=True)
class Trial:
    verdict: str = "untried"
    microseconds: float | None = None
    detail: str = ""

    def __str__(self) -> str:
        if self.verdict == "timed":
            return f"{self.microseconds:,.2f} us"
        return f"{self.verdict}: {self.detail}" if self.detail else self.verdict


@dataclass
class Record:
    """Candidates go by their labels, such as "bm=64, warps=4", which are matched and never evaluated."""

    key: Key
    example: str
    """The arguments with which the times were taken."""
    winner: str | None = None
    trials: dict[str, Trial] = field(default_factory=dict)

    def ranking(self) -> list[str]:
        """The candidates that passed: the winner, and then the fastest first."""
        timed = [label for label, trial in self.trials.items() if trial.verdict == "timed"]
        return sorted(timed, key=lambda label: (label != self.winner, self.trials[label].microseconds))

    def with_verdict(self, *verdicts: str) -> list[str]:
        return [label for label, trial in self.trials.items() if trial.verdict in verdicts]


def device_name(executor: executors.Executor) -> str | None:
    """All that tells one device's timings from another's, or None for a target that is not tuned."""
    if isinstance(executor, Cuda):
        import torch

        name = torch.cuda.get_device_name(executor.gpu.index)
        return f"{name}, {executor.architecture}, {executor.sm_count} SMs"
    if instructions := getattr(executor, "instructions", None):
        return f"{cpu.processor_name()}, {instructions}, {cpu.thread_count()} threads"
    return None


def directory() -> Path | None:
    """Where records are kept, or None if they last only as long as the process."""
    if stated := os.environ.get("TILEWRIGHT_TUNING_DIR"):
        return Path(os.path.expanduser(stated))
    return folder / "tuning" if (folder := disk_cache.directory()) else None


def folder_of(kernel: str) -> Path | None:
    name = re.sub(r"[^A-Za-z0-9_.]+", "_", kernel).strip("._")[:100] or "kernel"
    return folder / name if (folder := directory()) else None


def path_of(key: Key) -> Path | None:
    """The names are part of the format: a release that changed them would not find older records."""
    name = f"{_digest(key.device, key.kernel, key.shape_class)}-{_digest(key.source)}.json"
    return folder / name if (folder := folder_of(key.kernel)) else None


def _digest(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def stale_paths(key: Key) -> set[Path]:
    """Those of the records of the same class for another source."""
    path = path_of(key)
    return set(path.parent.glob(path.name.partition("-")[0] + "-*.json")) - {path} if path else set()


def find(key: Key) -> Record | None:
    """Raises DamagedRecord or NewerRecord for a file that is there and cannot be used."""
    path = path_of(key)
    if path is None or not os.path.exists(path):
        return None
    record = read(path)
    if record.key != key:
        raise _damaged(path, "it is for another device, kernel, source or shape class than its name says")
    return record


def save(record: Record) -> None:
    if (path := path_of(record.key)) is None:
        return
    fields = {"format": FORMAT, "version": VERSION, **record.key._asdict()}
    trials = {label: asdict(trial) for label, trial in record.trials.items()}
    fields |= {"example": record.example, "winner": record.winner, "trials": trials}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps(fields, indent=2).encode() + b"\n")


def read(path: Path) -> Record:
    try:
        fields = read_json(path)
        if _field(fields, "format", str) != FORMAT:
            raise ValueError(f'its "format" is not "{FORMAT}"')
        if (version := _field(fields, "version", int)) > VERSION:
            raise NewerRecord(
                f"the tuning record {path} has version {version}, and this release reads up to {VERSION}",
                hint="Upgrade Tilewright, or name another folder in TILEWRIGHT_TUNING_DIR.",
            )
        if version < 1:
            raise ValueError(f"there is no version {version}")
        return _from_version_1(fields)
    except OSError as error:
        raise _damaged(path, error.strerror or str(error)) from None
    except (ValueError, OverflowError, RecursionError) as error:
        raise _damaged(path, str(error)) from None


def _damaged(path: Path, reason: str) -> DamagedRecord:
    return DamagedRecord(f"the tuning record {path} is damaged: {reason}", hint="Tuning again replaces it.")


def _from_version_1(fields: dict[str, Any]) -> Record:
    record = Record(
        Key(*(_field(fields, name, str) for name in Key._fields)),
        _field(fields, "example", str),
        _field(fields, "winner", str, type(None)),
        {label: _trial(label, trial) for label, trial in _field(fields, "trials", dict).items()},
    )
    if record.winner is not None and record.winner not in record.ranking():
        raise ValueError(f"its winner, {record.winner!r}, is not among the trials that were timed")
    return record


def _trial(label: str, fields: Any) -> Trial:
    if (verdict := _field(fields, "verdict", str)) not in VERDICTS:
        raise ValueError(f"{label!r} has the unknown verdict {verdict!r}")
    microseconds = _field(fields, "microseconds", float, int) if verdict == "timed" else None
    if microseconds is not None and not 0 < float(microseconds) < math.inf:
        raise ValueError(f"{label!r} cannot have taken {microseconds} microseconds")
    return Trial(verdict, microseconds, _field(fields, "detail", str, type(None)) or "")


def _field(fields: Any, name: str, *kinds: type) -> Any:
    if not isinstance(fields, dict):
        raise ValueError(f'it has a {type(fields).__name__} where an object with "{name}" should be')
    if type(value := fields.get(name)) not in kinds:
        raise ValueError(f'"{name}" cannot be {value!r:.60}' if name in fields else f'"{name}" is missing')
    return value
