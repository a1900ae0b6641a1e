"""Tiles for the CPU."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.passes.auto import dots, streams
from tilewright.passes.auto.tiling import Model, Tiling
from tilewright.passes.auto.workload import Workload
from tilewright.passes.target import Chip


def tilings(work: Workload, chip: Chip) -> Iterator[Tiling]:
    if work.dots:
        yield Tiling(dots.sizes_for(work, 128, 256, 128))
    else:
        yield from streams.tilings(work, chip)


MODEL = Model(tilings, streams.estimate)
