"""The rows and lines of a report, as plain text that the terminal and the page both show."""

from __future__ import annotations

from collections import Counter

from tilewright.check.config import PARTS
from tilewright.check.report import Report
from tilewright.check.results import PairResult, Speed

Row = tuple[str, str, str]  # a name, a status and a detail


def rows(pair: PairResult, *, trials: bool = False) -> list[Row]:
    """One for each check, cell and tool; for each trial too, or else only those that were left out."""
    found: list[Row] = []
    for check in pair.checks:
        has_parts = check.name in PARTS and bool(check.parts)
        found.append((check.name, check.status, "" if has_parts else check.detail))
        for part in check.parts:
            if has_parts or trials or part.status == "not run":
                found.append(
                    (f"  {part.name}", part.status, speed(part.speed) if part.speed else part.detail)
                )
    return found


def overview(pair: PairResult) -> Row:
    detail = pair.cause or (speed(pair.speed) if pair.speed else "")
    return pair.name, pair.verdict, detail


def speed(x: Speed) -> str:
    times = f"{x.candidate_us:,.1f} us against {x.reference_us:,.1f} us"
    text = f"{x.speedup:.2f}x: {times}, spread {x.spread:.0%}"
    return f"FLAGGED {text}; that is {x.flag}" if x.flag else text


def omissions(report: Report) -> list[str]:
    """Sentences that name all that the verdict does not cover."""
    lines = [f"Only {name} was asked for."] if (name := report.request["check"]) else []
    for status, label in (("inconclusive", "Undecided"), ("not run", "Not run or switched off")):
        found: dict[str, dict[str, None]] = {}  # for each check its parts, in order and each once
        for check in (check for pair in report.pairs for check in pair.checks):
            statuses = dict.fromkeys(PARTS.get(check.name, ()) if check.parts else (), "not run")
            statuses |= {part.name: part.status for part in check.parts}
            parts = [name for name in statuses if statuses[name] == status]
            if parts or check.status == status:
                found.setdefault(check.name, {}).update(dict.fromkeys(parts))
        names = [f"{name} ({', '.join(parts)})" if parts else name for name, parts in found.items()]
        if names:
            lines.append(f"{label}: {', '.join(names)}.")
    if count := len(report.left_out):
        lines.append(f"{count} file{'s are' if count > 1 else ' is'} in no pair.")
    return lines


def place(report: Report) -> str:
    return f"On {report.machine['card'] or 'the CPU'}, with torch {report.machine['torch']}."


def totals(report: Report) -> list[str]:
    counts = Counter(pair.verdict for pair in report.pairs)
    verdicts = ", ".join(f"{n} {verdict}" for verdict, n in counts.most_common())
    skipped = Counter(
        f"{name.strip()} ({detail.partition(chr(10))[0][:80]})"
        for pair in report.pairs
        if pair.verdict == "pass"
        for name, status, detail in rows(pair)
        if status in ("not run", "inconclusive") and detail
    )
    flagged = [x.name for x in report.pairs if x.verdict == "pass" and x.speed and x.speed.flag]
    return [
        f"{len(report.pairs)} pair{'s' * (len(report.pairs) != 1)}: {verdicts}",
        ", ".join(f"fast_{p} = {share:.1%}" for p, share in report.fast_p.items()),
        *(f"Flagged, so its speed counts only in fast_0: {name}" for name in flagged),
        *(f"Not run for {n} that passed: {what}" for what, n in skipped.most_common()),
        *(f"In no pair, and imported by none: {file}" for file in report.left_out),
    ]
