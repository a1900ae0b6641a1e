"""The order in which persistent blocks walk a grid of tiles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import int32
from tilewright.ir.nodes import Const, Value

BAND = 16  # tile rows that are walked together, so that a wave's operands stay in L2


@dataclass(frozen=True)
class TileOrder:
    """Gives each cluster's piece of work on a grid of tiles a number, its `tile_id`.

    For one `tile_id`, the blocks of a cluster take neighbouring tiles along `axis`; past the grid's edge a
    block's tile is empty. The last two axes are walked in bands of rows.
    """

    sizes: Sequence[Value]
    steps: Sequence[int]
    cluster: int = 1
    axis: int = 0
    band: int = BAND

    def counts(self, b: Builder) -> list[Value]:
        strides = [step * (self.cluster if i == self.axis else 1) for i, step in enumerate(self.steps)]
        return [b.ceil_div(b.apply("max", n, 0), s) for n, s in zip(self.sizes, strides, strict=True)]

    def count(self, b: Builder) -> Value:
        total: Value = Const(1)
        for count in self.counts(b):
            total = b.apply("mul", total, count)
        return total

    def starts(self, b: Builder, tile_id: Value, block: Value) -> list[Value]:
        """Where the tile begins that `block` takes for `tile_id`."""
        counts = [b.apply("max", count, 1) for count in self.counts(b)]
        indices: list[Value] = []
        if len(counts) > 1 and self.band > 1:
            plane = _as_divisor(b, b.apply("mul", counts[-2], counts[-1]), tile_id)
            indices = self._banded(
                b, b.apply("mod", tile_id, plane) if counts[:-2] else tile_id, *counts[-2:]
            )
            tile_id = b.apply("floordiv", tile_id, plane)
        for axis in reversed(range(len(counts) - len(indices))):
            indices.insert(0, b.apply("mod", tile_id, counts[axis]) if axis else tile_id)
            tile_id = b.apply("floordiv", tile_id, counts[axis])
        # The clamp never changes an index; it lets the facts show that the index is small.
        indices = [b.apply("min", i, b.apply("sub", n, 1)) for i, n in zip(indices, counts, strict=True)]
        first = b.apply("mul", indices[self.axis], self.cluster)
        indices[self.axis] = b.apply("add", first, b.apply("mod", block, self.cluster))
        return [b.apply("mul", b.apply("max", i, 0), s) for i, s in zip(indices, self.steps, strict=True)]

    def _banded(self, b: Builder, tile_id: Value, rows: Value, columns: Value) -> list[Value]:
        band = max(self.band // self.cluster, 1) if self.axis == len(self.sizes) - 2 else self.band
        in_band = _as_divisor(b, b.apply("mul", columns, band), tile_id)
        first = b.apply("mul", b.apply("floordiv", tile_id, in_band), band)
        height = b.apply("max", b.extent(first, rows, band), 1)
        inside = b.apply("mod", tile_id, in_band)
        return [b.apply("add", first, b.apply("mod", inside, height)), b.apply("floordiv", inside, height)]


def _as_divisor(b: Builder, count: Value, tile_id: Value) -> Value:
    """Divides `tile_id` as `count` does, and has 32 bits if that has. A wider division is a call on a GPU."""
    return b.apply("min", count, max(tile_id.facts.high + 1, 1)) if tile_id.facts.fits(int32) else count
