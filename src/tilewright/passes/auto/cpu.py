"""Tiles for the CPU."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from tilewright.passes.auto import dots
from tilewright.passes.auto.streams import contiguous_sizes
from tilewright.passes.auto.tiling import Array, Model, Table, Tiling
from tilewright.passes.auto.workload import Workload
from tilewright.passes.target import Chip

_ELEMENTS = 4096  # in the largest tile


def tilings(work: Workload, chip: Chip) -> Iterator[Tiling]:
    if work.dots:
        yield Tiling(dots.sizes_for(work, 128, 256, 128))
        return
    contiguous = contiguous_sizes(work)
    for along, across in itertools.product((16, 64, 256, 1024, 4096), (1, 4, 16, 64)):
        yield Tiling(tuple(along if size in contiguous else across for size in work.sizes))


def estimate(table: Table, measures: Sequence[Array]) -> Array:
    work, counts = table.work, table.counts(measures)
    shapes = [x.shape for x in work.accesses] + [x.shape for x in work.arithmetic]
    largest = np.max([np.ones(len(table.tilings)), *map(table.elements, shapes)], axis=0)
    block = 1 + sum(counts.repeats(x.loops) * (1 + table.elements(x.shape) / 1024) for x in work.accesses)
    return np.ceil(counts.tiles / table.chip.num_sms) * block * np.maximum(largest / _ELEMENTS, 1)


MODEL = Model(tilings, estimate)
