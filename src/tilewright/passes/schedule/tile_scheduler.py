"""The order of tiles whose work grows or shrinks along one axis of the grid, as under a causal mask."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tilewright import ir
from tilewright.ir.tiling import TileOrder

MAX_TILES = (1 << 31) - 1
_TILES_IN_BAND = 512  # about four waves: fewer balance worse, and more lose their operands from L2
_MIN_BAND = 8


def causal_axis(grid: ir.Op) -> tuple[int, bool] | None:
    """The one axis whose index sets how long the loops with dots are, and whether they grow along it."""
    loops = [op for op in grid.walk() if op.name == "for" and any(x.name == "dot" for x in op.walk())]
    found = set()
    for axis, start in enumerate(grid.body.args):
        for loop in loops:
            moves_start, moves_stop = (_follows(bound, start) for bound in loop.operands[:2])
            # A window that slides keeps its length, but not while its start is held at the edge.
            if moves_start != moves_stop or (moves_stop and _is_held_back(loop.operands[0])):
                found.add((axis, moves_stop))
    return found.pop() if len(found) == 1 else None


def _is_held_back(start: ir.Value) -> bool:
    """Whether a loop starts at a `max`, perhaps rounded down to a tile."""
    while (rounding := start.made_by("mul", "floordiv")) and rounding.operands[1].host:
        start = rounding.operands[0]
    return start.made_by("max") is not None


def _follows(value: ir.Value, index: ir.Value) -> bool:
    """Whether arithmetic alone leads from `index` to `value`. What is read from memory has no known order."""
    seen, unseen = set(), [value]
    while unseen:
        if (x := unseen.pop()) not in seen and not x.host:
            seen.add(x)
            unseen += x.op.operands if x.op and x.op.name != "load" else []
    return index in seen


@dataclass(frozen=True)
class CausalOrder(TileOrder):
    """Walks `axis` for a band of the other axes' tiles at a time, to and fro, and ends on the lightest.

    The work then changes little from one tile to the next, and the last wave is short.
    """

    grows: bool = True
    is_persistent: bool = True  # if not, the hardware hands out tiles, and each band starts at its heaviest

    def starts(self, b: ir.Builder, tile_id: ir.Value, block: ir.Value) -> list[ir.Value]:
        counts = [b.apply("max", count, 1) for count in self.counts(b)]
        length, others = counts[self.axis], [axis for axis in range(len(counts)) if axis != self.axis]
        lines = functools.reduce(lambda x, axis: b.apply("mul", x, counts[axis]), others, ir.as_value(1))
        band = b.apply("max", b.ceil_div(_TILES_IN_BAND, length), _MIN_BAND)
        # Counted from the end, so that the last band is whole and leads downhill.
        tile_id = b.apply("sub", b.apply("sub", b.apply("mul", lines, length), 1), tile_id)
        number, inside = _divided(b, tile_id, b.apply("mul", band, length))
        first = b.apply("mul", number, band)
        along, line = _divided(b, inside, b.apply("min", band, b.apply("sub", lines, first)))
        way = b.apply("mod", number, 2) if self.is_persistent else ir.Const(0)
        indices = {self.axis: _mirrored(b, b.apply("eq", way, int(self.grows)), along, length)}
        line = b.apply("add", first, line)
        for axis in reversed(others):
            line, indices[axis] = _divided(b, line, counts[axis])
        # The clamp never changes an index; it lets the facts show that the index is small.
        return [
            b.apply("mul", b.apply("max", b.apply("min", indices[axis], b.apply("sub", count, 1)), 0), step)
            for axis, (count, step) in enumerate(zip(counts, self.steps, strict=True))
        ]


@contextmanager
def snake_order(b: ir.Builder, block: ir.Value, tile_count: ir.Value, blocks: ir.Value) -> Iterator[ir.Value]:
    """A loop over a block's tiles, in which the first block of one wave is the last of the next."""

    def place(wave: ir.Value) -> ir.Value:
        return _mirrored(b, b.apply("eq", b.apply("mod", wave, 2), 1), block, blocks)

    whole = b.apply("floordiv", tile_count, blocks)
    is_in_last = b.apply("lt", place(whole), b.apply("mod", tile_count, blocks))
    waves = b.apply("add", whole, b.cast(is_in_last, ir.dtypes.int64))
    with b.loop(0, waves, 1, "wave") as wave:
        yield b.apply("add", b.apply("mul", wave, blocks), place(wave))


def _mirrored(b: ir.Builder, condition: ir.Value, index: ir.Value, count: ir.Value) -> ir.Value:
    return b.apply("select", condition, b.apply("sub", b.apply("sub", count, 1), index), index)


def _divided(b: ir.Builder, x: ir.Value, y: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Quotient and remainder in 32 bits. A wider division is a call, whose result ptxas takes to differ
    between lanes. If it steers a loop, that loop's MMAs lose their uniform registers."""
    x, y = (b.apply("max", b.apply("min", n, MAX_TILES), least) for n, least in ((x, 0), (y, 1)))
    return b.apply("floordiv", x, y), b.apply("mod", x, y)
