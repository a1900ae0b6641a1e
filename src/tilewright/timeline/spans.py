"""What a timeline holds, whichever target it came from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.passes.instrument import Site

Mark = tuple[float, int, int]  # its time, code and number


class Span(NamedTuple):
    site: Site
    start: float
    end: float
    number: int  # a tile's id or an event's index; -1 for anything else


@dataclass(frozen=True)
class Track:
    """One role of one block, or on the CPU one thread. `place` is the number of its SM or thread."""

    place: int
    role: str
    block: int | None
    start: float
    end: float
    waited: float
    spans: list[Span]


class Row(NamedTuple):
    """Tracks of one place and role that never overlap."""

    place: int
    role: str
    tracks: list[Track]


@dataclass(frozen=True)
class Call:
    """One call of a kernel. Times count `unit`s from its start; `dropped` marks found no room."""

    kernel: str
    target: str
    unit: str  # "ns", "cycles" or "steps"
    place_name: str  # "SM" or "thread"
    tracks: list[Track]
    dropped: int

    @property
    def duration(self) -> float:
        return max((track.end for track in self.tracks), default=0)

    def waiting(self) -> dict[str, float]:
        """Each role's share of its time that went on waiting for events."""
        totals: dict[str, list[float]] = defaultdict(lambda: [0, 0])
        for track in self.tracks:
            totals[track.role][0] += track.waited
            totals[track.role][1] += track.end - track.start
        return {role: waited / time if time else 0 for role, (waited, time) in totals.items()}

    def rows(self) -> list[Row]:
        """Blocks that share an SM at the same time get a row each."""
        lanes: dict[tuple[int, str], list[list[Track]]] = defaultdict(list)
        for track in sorted((x for x in self.tracks if x.spans), key=lambda x: x.start):
            rows = lanes[track.place, track.role]
            if (row := next((row for row in rows if row[-1].end <= track.start), None)) is None:
                rows.append(row := [])
            row.append(track)
        roles = list(self.waiting())
        ordered = sorted(lanes, key=lambda lane: (lane[0], roles.index(lane[1])))
        return [Row(*lane, row) for lane in ordered for row in lanes[lane]]


def pair(marks: Iterable[Mark], sites: Sequence[Site], block: int = -1) -> list[Span]:
    """The spans between a track's marks, outer ones first. Any whose end was dropped stop at the last mark.

    A tile that has no number of its own is a whole block's work, and takes the block's.
    """
    spans: list[Span] = []
    unfinished: list[int] = []
    time = 0.0
    for time, code, number in marks:
        if code % 2:
            at = unfinished.pop()
            spans[at] = spans[at]._replace(end=time)
        else:
            site = sites[code // 2]
            unfinished.append(len(spans))
            spans.append(Span(site, time, time, block if site.kind == "tile" and number < 0 else number))
    for at in unfinished:
        spans[at] = spans[at]._replace(end=time)
    return spans
