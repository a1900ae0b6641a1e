"""Fills in a page's tables. A comment above each says what it holds:

    <!-- table: matmul; dtype=bf16|f16; across: kernel; show: us, rate, cuBLAS, cuBLAS us -->

That is the files, any filters, a label whose values go side by side, and the columns: our time, our rate,
the ratio to a peer, and a peer's time or rate. Labels that differ among the rows name them.
"""

from __future__ import annotations

import re
from pathlib import Path

from tools.figures.results import Row, rows

_TABLE = re.compile(r"^(<!-- table: (.*) -->\n)(?:\n(?:\|.*\n)+)?", re.MULTILINE)


def filled(page: str, folder: Path) -> str:
    return _TABLE.sub(lambda match: f"{match[1]}\n{_table(match[2], folder)}", page)


def _table(wish: str, folder: Path) -> str:
    runs, *parts = wish.split("; ")
    options = dict(part.split(": ") for part in parts if ": " in part)
    found = rows(folder, runs, dict(part.split("=") for part in parts if ": " not in part))
    across = options.get("across", "")
    names = [key for key in found[0].labels if key != across and len({row.labels[key] for row in found}) > 1]
    lines: dict[tuple[str, ...], dict[str, str]] = {}
    for row in found:
        line = lines.setdefault(tuple(row.labels[key] for key in names), {})
        line |= {_readable(key): _readable(row.labels[key]) for key in names}
        for column in options["show"].split(", "):
            heading, text = _cell(row, column)
            line |= {f"{row.labels[across]}: {heading}" if across else heading: text} if text else {}
    headings = list(dict.fromkeys(heading for line in lines.values() for heading in line))
    body = [[line.get(heading, "") for heading in headings] for line in lines.values()]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [headings, ["---"] * len(headings), *body])


def _cell(row: Row, column: str) -> tuple[str, str]:
    """A heading and a text."""
    peer, _, measure = column.rpartition(" ")
    ratio = row.ratio(peer) if peer else 1
    if measure == "us":
        return f"{peer} µs".strip(), _figure(ratio and row.microseconds * ratio)
    if measure == "rate":
        return f"{peer} {row.unit}".strip(), _figure(ratio and row.rate and row.rate / ratio)
    ratio = row.ratio(column)
    text = f"{ratio:.3f}" if ratio and ratio < 1.1 else _figure(ratio)
    return "to the fastest" if column == "*" else f"to {column}", text


def _figure(x: float | None) -> str:
    return "" if not x else f"{x:,.0f}" if x >= 100 else f"{x:.1f}" if x >= 10 else f"{x:#.3g}"


def _readable(text: str) -> str:
    return re.sub(r"(?<=[\dA-Z])x(?=[\dA-Z])", "\N{MULTIPLICATION SIGN}", text)
