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
    text = f"{x.speedup:.2f}x: {times}, spread {max(x.candidate_spread, x.reference_spread):.0%}"
    return f"FLAGGED {text}; that is {x.flag}" if x.flag else text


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
    return [
        f"{len(report.pairs)} pair{'s' * (len(report.pairs) != 1)}: {verdicts}",
        ", ".join(f"fast_{p} = {share:.1%}" for p, share in report.fast_p.items()),
        *(f"Not run for {n} that passed: {what}" for what, n in skipped.most_common()),
    ]
