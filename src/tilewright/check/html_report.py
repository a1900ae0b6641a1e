"""A report as one HTML page, without scripts."""

from __future__ import annotations

from html import escape
from urllib.parse import quote

from tilewright.check import tables
from tilewright.check.report import Report
from tilewright.check.results import PairResult, rank

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>tilewright check</title>
<style>
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem; }
p { margin: .3rem 0; overflow-wrap: anywhere; }
table { border-collapse: collapse; width: 100%; margin: 1rem 0; }
th, td { text-align: left; vertical-align: top; padding: .25rem 1rem .25rem 0; }
td { border-top: 1px solid #8884; white-space: pre; }
td:last-child, pre, code { font: 13px/1.7 ui-monospace, monospace; }
td:last-child, pre { white-space: pre-wrap; overflow-wrap: anywhere; }
td:last-child { width: 100%; }
pre { background: #8882; padding: .5rem; }
h2 { margin: 2.5rem 0 .5rem; overflow-wrap: anywhere; }
.status { font-weight: 600; color: light-dark(#8a5a00, #e3b341); }
.pass { color: light-dark(#116329, #56d364); }
.fail, .broken { color: light-dark(#b3261e, #ff7b72); }
</style>
"""


def render(report: Report) -> str:
    lines = [f"{tables.place(report)} Started on {report.time[:10]} at {report.time[11:16]} UTC."]
    lines += tables.omissions(report) if report.complete else ["This run has not finished."]
    pairs = sorted(report.pairs, key=lambda pair: rank(pair.verdict))
    body = [f"<h1>tilewright check: {_status(report.verdict)}</h1>", *map(_paragraph, lines)]
    if len(pairs) > 1 or report.left_out:
        overview = [
            (f'<a href="#pair-{i}">{escape(name)}</a>', status, detail.partition("\n")[0])
            for i, (name, status, detail) in enumerate(map(tables.overview, pairs))
        ]
        body += [*map(_paragraph, tables.totals(report)), _table("pair", overview)]
    body += [_section(i, pair) for i, pair in enumerate(pairs)]
    return _HEAD + "\n".join(body) + "\n</html>\n"


def _section(index: int, pair: PairResult) -> str:
    rows = [(escape(name), status, detail) for name, status, detail in tables.rows(pair, trials=True)]
    files = {"Reference": pair.reference, "Candidate": pair.candidate}
    links = [f'<a href="{quote(log)}">{escape(log.rpartition("/")[2])}</a>' for log in pair.logs]
    return "\n".join(
        [
            f'<h2 id="pair-{index}">{escape(pair.name)}: {_status(pair.verdict)}</h2>',
            f"<pre>{escape(pair.cause)}</pre>" if pair.cause else "",
            *(f"<p>{role}: <code>{escape(file)}</code></p>" for role, file in files.items() if file),
            _table("check", rows) if rows else "",
            *map(_paragraph, pair.notes),
            *(f"<p>To repeat it:</p><pre>{escape(x.repeat)}</pre>" for x in pair.checks if x.repeat),
            f"<p>Logs: {', '.join(links)}</p>" if links else "",
        ]
    )


def _table(heading: str, rows: list[tables.Row]) -> str:
    """The names are HTML already."""
    cells = (f"<tr><td>{x}</td><td>{_status(y)}</td><td>{escape(z)}</td></tr>\n" for x, y, z in rows)
    return f"<table>\n<tr><th>{heading}</th><th>result</th><th>detail</th></tr>\n{''.join(cells)}</table>"


def _status(status: str) -> str:
    return f'<span class="status {escape(status)}">{escape(status)}</span>'


def _paragraph(words: str) -> str:
    return f"<p>{escape(words)}</p>"
