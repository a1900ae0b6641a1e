"""A timeline as one HTML file that needs nothing else."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tilewright.passes.instrument import Site
from tilewright.timeline.spans import Call
from tilewright.timeline.summary import headline


def render(calls: Sequence[Call], level: int, notes: Sequence[str]) -> str:
    data = {"level": level, "notes": list(notes), "calls": [_call(call) for call in calls]}
    # Without a "<", nothing that an author wrote can end the element that holds it.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return Path(__file__).with_name("page.html").read_text(encoding="utf-8").replace("$TIMELINE", text)


def _call(call: Call) -> dict[str, Any]:
    """A row's spans are one flat list, of each one's site, start, length, number and block."""
    sites: dict[Site, int] = {}
    rows = []
    for row in call.rows():
        spans: list[int] = []
        for track in row.tracks:
            block = -1 if track.block is None else track.block
            for site, start, end, number in track.spans:
                spans += sites.setdefault(site, len(sites)), round(start), round(end) - round(start)
                spans += number, block
        rows.append({"place": f"{call.place_name} {row.place}", "role": row.role, "spans": spans})
    return {
        "title": headline(call),
        "unit": call.unit,
        "duration": call.duration,
        "waiting": list(call.waiting().items()),
        "sites": [{"kind": site.kind, "name": site.name, "source": _source(site)} for site in sites],
        "rows": rows,
    }


def _source(site: Site) -> str:
    return f"{site.location}: {site.location.text.strip()}" if site.location else ""
