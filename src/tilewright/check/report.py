"""A run's findings, and `report.json`."""

from __future__ import annotations

import hashlib
import json
import platform
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

import tilewright as tw
from tilewright.check.results import EXIT_STATUS, CheckResult, PairResult, Part, Speed, Status, worst
from tilewright.runtime.files import write_atomically

FORMAT, VERSION = "tilewright-check", 1
_SPEEDUPS = (0, 0.5, 1, 1.5, 2)


@dataclass
class Report:
    machine: dict[str, str | None]
    request: dict[str, Any]
    pairs: list[PairResult] = field(default_factory=list)
    complete: bool = False
    time: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    left_out: list[str] = field(default_factory=list)
    """The Python files of a batch that are in no pair, and that none imported."""

    @property
    def verdict(self) -> Status:
        return worst([*(pair.verdict for pair in self.pairs), "pass" if self.complete else "inconclusive"])

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]

    @property
    def fast_p(self) -> dict[str, float]:
        """The share of all pairs that pass and are over p times faster. A flagged speed counts only at 0."""
        speeds = [pair.speed for pair in self.pairs if pair.verdict == "pass"]
        trusted = [speed.speedup for speed in speeds if speed and not speed.flag]
        is_timed = self.request["check"] in (None, "timing-matrix")
        return {
            f"{p:g}": (sum(x > p for x in trusted) if p else len(speeds)) / max(len(self.pairs), 1)
            for p in (_SPEEDUPS if is_timed else (0,))
        }

    def save(self, path: Path) -> None:
        head = {
            "format": FORMAT,
            "version": VERSION,
            "verdict": self.verdict,
            "exit_status": self.exit_status,
        }
        document = head | {"fast_p": self.fast_p} | asdict(self)
        write_atomically(path, (json.dumps(document, indent=1, allow_nan=False) + "\n").encode())


def load(path: Path) -> Report:
    """Raises ValueError for a damaged file, and ArgumentError for one that must not be written over."""
    document = json.loads(path.read_bytes())
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise tw.ArgumentError(
            f"{path} is no report of `tilewright check`", hint="Choose another --run-root."
        )
    if document.get("version") != VERSION:
        message = f"{path} has version {document.get('version')!r}, and this Tilewright reads {VERSION}"
        raise tw.ArgumentError(message, hint="Upgrade Tilewright, or choose another --run-root.")
    try:
        pairs = [PairResult(**x | {"checks": list(map(_check, x["checks"]))}) for x in document["pairs"]]
        rest = document["complete"], document["time"], document.get("left_out", [])
        return Report(document["machine"], document["request"], pairs, *rest)
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None


def machine(device: str) -> dict[str, str | None]:
    return {
        "card": None if device == "cpu" else torch.cuda.get_device_name(device),
        "platform": platform.platform(),
        "python": platform.python_version(),
        "tilewright": tw.__version__,
        "checker": _checker_digest(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
    }


def _checker_digest() -> str:
    """A batch must not keep the passes of a checker that saw less, whatever its version number."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]


def _check(x: dict[str, Any]) -> CheckResult:
    parts = [Part(**part | {"speed": part["speed"] and Speed(**part["speed"])}) for part in x["parts"]]
    return replace(CheckResult(**x), parts=parts)
