"""What a benchmark found, as a table and as JSON."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tilewright.harness import machine
from tilewright.harness.timing import Timing
from tilewright.ir import ArgumentError
from tilewright.runtime.files import write_atomically

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Result:
    """One kernel on one case. A kernel that failed has no timing."""

    case: dict[str, str]
    kernel: str
    timing: Timing | None = None
    peers: dict[str, Timing] = field(default_factory=dict)
    work: float | None = None  # for one call, in the report's unit times seconds
    error: float | None = None
    failure: str | None = None

    @property
    def rate(self) -> float | None:
        return self.work / self.timing.microseconds * 1e6 if self.work and self.timing else None

    @property
    def ratios(self) -> dict[str, float]:
        """Each peer's time over ours: above 1, ours is faster."""
        ours = self.timing
        return {name: t.microseconds / ours.microseconds for name, t in self.peers.items()} if ours else {}


@dataclass(frozen=True)
class Report:
    benchmark: str
    results: list[Result]
    unit: str | None = None
    notes: list[str] = field(default_factory=list)
    inconclusive: bool = False
    device: str | None = None  # if not the machine's best

    @property
    def exit_status(self) -> int:
        return 1 if any(result.failure for result in self.results) else 3 if self.inconclusive else 0

    def show(self, console: Console | None = None) -> None:
        console = console or Console()
        if self.results:
            table = self._table()
            # Wrapped cells would make figures unreadable, so a narrow console scrolls instead.
            table.width = console.measure(table, options=console.options.update_width(1000)).maximum
            console.print(table, crop=False)
        failures = [
            f"FAILED {r.kernel}, {' '.join(r.case.values())}: {r.failure}" for r in self.results if r.failure
        ]
        for line in [*self.notes, *failures]:
            console.print(Text(line), soft_wrap=True)

    def save(self, path: Path) -> None:
        document = {
            "version": FORMAT_VERSION,
            "benchmark": self.benchmark,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "machine": machine.description(self.device),
            "unit": self.unit,
            "results": [asdict(r) | {"rate": r.rate, "ratios": r.ratios} for r in self.results],
            "notes": self.notes,
        }
        try:
            write_atomically(path, (json.dumps(document, indent=1, allow_nan=False) + "\n").encode())
        except OSError as error:
            raise ArgumentError(f"cannot write {path}: {error.strerror}") from None

    def _table(self) -> Table:
        peers = list(dict.fromkeys(name for result in self.results for name in result.peers))
        rows = [self._cells(result, peers) for result in self.results]
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        filled = [i for i in range(len(rows[0])) if any(row[i][1] for row in rows)]
        for i in filled:
            is_label = i <= len(self.results[0].case)
            table.add_column(Text(rows[0][i][0]), justify="left" if is_label else "right", no_wrap=True)
        for row in rows:
            table.add_row(*(Text(row[i][1]) for i in filled))
        return table

    def _cells(self, result: Result, peers: list[str]) -> list[tuple[str, str]]:
        """The heading and the text of each cell in a row."""
        timing = result.timing
        cells = [
            *result.case.items(),
            ("kernel", result.kernel),
            ("error", "FAILED" if result.failure else "" if result.error is None else f"{result.error:.1e}"),
            ("us", _figure(timing.microseconds if timing else None)),
            ("spread", f"{timing.spread:.1%}" if timing and timing.spread else ""),
            (self.unit or "", _figure(result.rate)),
        ]
        for name in peers:
            peer, ratio = result.peers.get(name), result.ratios.get(name)
            cells += [(f"{name} us", _figure(peer.microseconds) if peer else ""), ("ratio", _ratio(ratio))]
        return cells


def check_destination(path: Path | None) -> None:
    """To be called before a long run, so that its results are not lost to a slip in the path."""
    if path is not None and not path.parent.is_dir():
        raise ArgumentError(f"cannot write {path}: there is no folder {path.parent}")


def _figure(x: float | None) -> str:
    return "" if x is None else f"{x:,.0f}" if x >= 1000 else f"{x:.1f}" if x >= 10 else f"{x:.3g}"


def _ratio(x: float | None) -> str:
    return "" if x is None else f"{x:.3f}x" if x >= 0.01 else f"{x:.1g}x"
