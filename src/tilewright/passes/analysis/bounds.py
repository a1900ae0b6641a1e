"""Proves that one index is at most another, to drop clips that cannot clip.

The front end cuts a span at the edge of each tensor that it indexes. Where a loop's end is not known
before launch, equal extents then look different, and nothing can tell that a dot's operands agree.
"""

from __future__ import annotations

from tilewright import ir

_DEPTH = 6  # of the search; a failed proof only leaves a clip in place


class Bounds:
    def __init__(self) -> None:
        self._equal: dict[ir.Value, set[ir.Value]] = {}
        self._stops: dict[ir.Value, ir.Value] = {}
        self._serial: set[ir.Value] = set()

    def assume(self, condition: ir.Value) -> None:
        """Notes the equalities in a condition that holds for the whole kernel."""
        if both := condition.made_by("and"):
            for part in both.operands:
                self.assume(part)
        elif (equal := condition.made_by("eq")) and equal.operands[0].dtype is ir.dtypes.int64:
            alike = {y for x in equal.operands for y in self._equal.get(x, {x})}
            self._equal |= dict.fromkeys(alike, alike)

    def enter(self, variable: ir.Value, stop: ir.Value, *, is_serial: bool = False) -> None:
        """Notes a loop's variable, which stays below `stop`. Only a serial one does so in a cluster too."""
        self._serial.update([variable] * is_serial)
        self._stops[variable] = stop

    def is_at_most(self, a: ir.Value, b: ir.Value, depth: int = _DEPTH) -> bool:
        if a == b or a.facts.high <= b.facts.low or b in self._equal.get(a, ()):
            return True
        if not depth:
            return False
        if least := b.made_by("min"):
            return all(self.is_at_most(a, x, depth - 1) for x in least.operands) or self._below(a, b, depth)
        return self._below(a, b, depth)

    def _below(self, a: ir.Value, b: ir.Value, depth: int) -> bool:
        above = [self._stops[a]] if a in self._stops else []
        if least := a.made_by("min"):
            above = least.operands
        elif (span := _span(a)) and self.is_at_most(span.operands[0], span.operands[1], depth - 1):
            above = span.operands[1:]
        return any(self.is_at_most(x, b, depth - 1) for x in above)

    def _is_never_clipped(self, start: ir.Value, limit: ir.Value, capacity: int) -> bool:
        is_aligned = start.facts.multiple % capacity == limit.facts.multiple % capacity == 0
        return is_aligned and start in self._serial and self.is_at_most(self._stops[start], limit)

    def simpler(self, op: ir.Op, xs: list[ir.Value]) -> ir.Value | None:
        """An existing value that `op` would compute from `xs`."""
        if op.name == "min" and op.result.type == ir.INDEX:
            return next((a for a, b in (xs, xs[::-1]) if self.is_at_most(a, b)), None)
        if op.name == "extent":
            if self._is_never_clipped(xs[0], xs[1], op.attrs["capacity"]):
                return ir.Const(op.attrs["capacity"])
            end = xs[1].made_by("add")
            length = xs[1] if ir.is_const(xs[0], 0) else None
            if end and end.operands[0] == xs[0] and _span(xs[1]):
                length = end.operands[1]
            if length and length.facts.low >= 0 and length.facts.high <= op.attrs["capacity"]:
                return length
        return None


def _span(end: ir.Value) -> ir.Op | None:
    """The `extent` operation of the span whose `start + extent` this is."""
    total = end.made_by("add")
    extent = total.operands[1].made_by("extent") if total else None
    return extent if total and extent and extent.operands[0] == total.operands[0] else None
