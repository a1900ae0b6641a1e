"""What a check found. These fields are those of `report.json`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["pass", "fail", "not run", "inconclusive", "broken"]

EXIT_STATUS: dict[Status, int] = {"fail": 1, "broken": 2, "inconclusive": 3, "not run": 3, "pass": 0}


class Ended(Exception):
    """Ends a check, or a part of one, with a status and its cause."""

    status: Status


class Wrong(Ended):
    status = "fail"

    def __init__(self, message: str, error: float = math.inf) -> None:
        """`error` is the largest difference in an output, as a share of its element's scale."""
        super().__init__(message)
        self.error = error


class CannotRun(Ended):
    status = "not run"


class CannotTell(Ended):
    status = "inconclusive"


class OutOfTime(CannotTell):
    """With more time, a tool might have found a fault."""

    def __init__(self, tool: str, seconds: float) -> None:
        super().__init__(
            f"{tool} did not finish in {seconds:g} s; raise tool_timeout_seconds or shrink the inputs"
        )


@dataclass
class Speed:
    """Medians in microseconds, and interquartile ranges over the medians."""

    reference_us: float
    reference_spread: float
    candidate_us: float
    candidate_spread: float
    speedup: float
    flag: str | None = None
    """Why it does not count in fast_p: it is beyond the card's limits, or too noisy."""

    @property
    def spread(self) -> float:
        return max(self.reference_spread, self.candidate_spread)


@dataclass
class Part:
    """A trial, a cell or a tool."""

    name: str
    status: Status = "pass"
    detail: str = ""
    speed: Speed | None = None


@dataclass
class CheckResult:
    name: str
    status: Status = "pass"
    detail: str = ""
    parts: list[Part] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0
    repeat: str | None = None

    def conclude(self, parts: list[Part]) -> None:
        self.status = worst(part.status for part in parts)
        if self.status != "pass":
            self.detail = next(f"{part.name}: {part.detail}" for part in parts if part.status == self.status)


@dataclass
class PairResult:
    name: str
    reference: str
    candidate: str | None
    verdict: Status = "pass"
    cause: str = ""
    checks: list[CheckResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    logs: list[str] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each file that the verdict rests on."""

    @property
    def speed(self) -> Speed | None:
        """That of the eager cell, by which fast_p goes."""
        return next((p.speed for check in self.checks for p in check.parts if p.name == "eager"), None)


def rank(status: Status) -> int:
    """The worst comes first."""
    return list(EXIT_STATUS).index(status)


def worst(statuses: Iterable[Status]) -> Status:
    return min(statuses, key=rank, default="pass")
