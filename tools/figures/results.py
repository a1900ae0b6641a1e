"""Reads the benchmarks' JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path


@dataclass(frozen=True)
class Row:
    labels: dict[str, str]  # the case, and the kernel
    microseconds: float
    rate: float | None
    unit: str | None
    peers: dict[str, float]  # their microseconds

    def ratio(self, peers: str) -> float | None:
        """The peer's time over ours. Of several, as in "eager/compiled" or "*", the fastest counts."""
        times = [time for name, time in self.peers.items() if peers == "*" or name in peers.split("/")]
        return min(times) / self.microseconds if times else None


def rows(folder: Path, runs: str, only: Mapping[str, str]) -> list[Row]:
    """The results in the files that match `runs`, if each label in `only` matches one of "this|that"."""
    found = []
    for path in (path for pattern in runs.split() for path in sorted(folder.glob(f"{pattern}.json"))):
        document = json.loads(path.read_text())
        for result in document["results"]:
            labels = result["case"] | {"kernel": result["kernel"]}
            if document["benchmark"] == "cases":
                labels = {"example": path.stem.partition("-")[2]} | labels
            if result["failure"]:
                raise ValueError(f"{path.name} has a failure: {labels}: {result['failure']}")
            if all(any(fnmatch(labels[key], x) for x in wanted.split("|")) for key, wanted in only.items()):
                peers = {name: timing["microseconds"] for name, timing in result["peers"].items()}
                microseconds = result["timing"]["microseconds"]
                found.append(Row(labels, microseconds, result["rate"], document["unit"], peers))
    if not found:
        raise ValueError(f"{folder} has no result of {runs!r} with {dict(only)}")
    return found
