"""Shows a report in the terminal. What a candidate wrote stays text: no markup, and no escape codes."""

from __future__ import annotations

import re

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tilewright.check import tables
from tilewright.check.report import Report
from tilewright.check.results import PairResult

_STYLES = {"pass": "green", "fail": "bold red", "broken": "bold red"}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_MAX_CELL_LENGTH = 160


def text(words: str, style: str = "") -> Text:
    return Text(_CONTROLS.sub("?", words), style)


def show_pair(console: Console, pair: PairResult) -> None:
    console.print(_table("check", tables.rows(pair)))
    lines = list(pair.notes)
    for check in pair.checks:
        failed = [x for x in check.parts if x.status == "fail" and x.detail]
        if check.status == "fail":
            causes = [f"{x.name}: {x.detail}" for x in failed] or [check.detail]
            lines += ["", *(f"{check.name}: {x}" for x in causes), f"To repeat it: {check.repeat}"]
    if pair.verdict not in ("pass", "fail"):
        lines += ["", pair.cause]
    for line in lines:
        console.print(text(line), soft_wrap=True)


def show_batch(console: Console, report: Report) -> None:
    console.print(_table("pair", list(map(tables.overview, report.pairs))))
    for line in tables.totals(report):
        console.print(text(line), soft_wrap=True)


def verdict(status: str) -> Text:
    return text(status, _STYLES.get(status, "yellow"))


def _table(heading: str, rows: list[tables.Row]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column(heading, overflow="fold")
    table.add_column("result", no_wrap=True)
    table.add_column("detail", overflow="fold")
    for name, status, detail in rows:
        line = detail.partition("\n")[0]
        line = line if len(line) <= _MAX_CELL_LENGTH else line[: _MAX_CELL_LENGTH - 3] + "..."
        table.add_row(text(name), verdict(status), text(line))
    return table
