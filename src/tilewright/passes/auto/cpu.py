"""Tiles for the CPU. The costs are rough, since they only have to rank the tilings."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from tilewright.passes.auto import dots
from tilewright.passes.auto.streams import contiguous_sizes
from tilewright.passes.auto.tiling import Array, Model, Table, Tiling
from tilewright.passes.auto.workload import Access, Dim, Workload
from tilewright.passes.target import Chip

# In nanoseconds, on one core with AVX2.
_FMA = 0.02
_UPDATE = 0.04  # of one element of an accumulator, after a dot
_INSTRUCTION = 0.1  # on one element
_BYTE = 0.06  # to or from a tensor
_RUN = 20  # of adjacent bytes, whose first lines the prefetcher misses
_ACCESS = 10  # its checks and its loop
_WAKING = 3000  # the other threads
_CACHED_ELEMENTS = 1 << 12  # arithmetic on a larger tile leaves the L1 cache, and then the L2
_STRIDED = 1.5  # for each element of a copy that cycles through 16 cache lines; more lines cost more
_MAX_CONTIGUOUS = 3  # sizes that vary independently
_STRAGGLING = 0.05  # of a tile's time, for which the other threads wait at the end


def tilings(work: Workload, chip: Chip) -> list[Tiling]:
    sizes = (dots.sizes_for(work, *x) for x in _dot_shapes(work)) if work.dots else _sizes_without_dots(work)
    found = list(map(Tiling, sizes))
    # An axis may be a fraction of a size, as that of packed numbers is.
    table = Table(work, chip, found)
    is_whole = np.all([table.length(dim) % 1 == 0 for dim in work.dims.values()], axis=0)
    return list(itertools.compress(found, is_whole)) or found


def _sizes_without_dots(work: Workload) -> Iterator[tuple[int, ...]]:
    contiguous = sorted(contiguous_sizes(work).intersection(work.sizes))[-_MAX_CONTIGUOUS:]
    for across, *along in itertools.product(
        (1, 4, 16, 64), *[(4, 16, 64, 128, 256, 1024, 4096)] * len(contiguous)
    ):
        own = dict(zip(contiguous, along, strict=True))
        yield tuple(own.get(size, across) for size in work.sizes)


def _dot_shapes(work: Workload) -> Iterator[tuple[int, int, int]]:
    """Rows, columns and bytes of K."""
    if any(loop.is_uneven for loop in work.loops):  # as under a causal mask, which wastes half of a tile
        yield from itertools.product((16, 32, 64, 128), (64, 128), [1024])
        return
    widths = 16, 64, 128, 256, 384, 512
    yield from itertools.product((64, 128, 256, 384, 512), widths, [1024])
    # Few rows mostly wait for memory, and the next operands are prefetched only if they are small.
    yield from itertools.product((8, 16, 32), widths, [256])
    if all(dot.itemsize >= 4 for dot in work.dots):  # the larger operand is then read where it lies
        yield from itertools.product((1, 4, 8), (512, 2048, 4096), [1024])
        yield from itertools.product((1, 4, 8), [64], [16384])
        yield from itertools.product([64], (1, 4, 8), [16384])


def estimate(table: Table, measures: Sequence[Array]) -> Array:
    work, counts, threads = table.work, table.counts(measures), table.chip.num_sms
    # Dots and copies work only within a tile's extents.
    mean = {x.step: measures[x.length] / counts.steps[x] for x in counts.steps if x.step.sizes}
    first = {x.step: np.minimum(measures[x.length], table.length(x.step)) for x in work.grid if x.step.sizes}
    usual, longest = (_tile_time(table, measures, extents) for extents in (mean, mean | first))
    waves = np.ceil(counts.tiles / threads)
    sharing = (np.minimum(counts.tiles, threads) > 1) * (_WAKING + _STRAGGLING * longest)
    return (np.maximum(waves * usual, longest) + sharing) / 1000


def _tile_time(table: Table, measures: Sequence[Array], extents: dict[Dim, Array]) -> Array:
    work, counts = table.work, table.counts(measures)

    def lengths(*shape: Dim) -> list[Array]:
        return [extents.get(dim, table.length(dim)) for dim in shape]

    def access_time(x: Access) -> Array:
        shape = lengths(*x.shape)
        elements = math.prod(shape)
        runs = 0 if x.unit_axis is None else elements / shape[x.unit_axis]
        time = _ACCESS + runs * _RUN + elements * x.itemsize * _BYTE
        if x.feeds_dot:
            return time
        is_strided = x.unit_axis not in (None, len(shape) - 1)
        padding = table.elements(x.shape) - elements
        return time + padding * _INSTRUCTION + is_strided * elements * _STRIDED * (shape[-1] / 16) ** 0.5

    time = np.zeros(len(table.tilings)) + sum(counts.repeats(x.loops) * access_time(x) for x in work.accesses)
    for dot in work.dots:
        m, n, k = lengths(dot.m, dot.n, dot.k)
        time = time + counts.repeats(dot.loops) * m * n * (k * _FMA + _UPDATE)
    for x in work.arithmetic:
        elements = table.elements(x.shape)
        slowdown = np.clip(elements / _CACHED_ELEMENTS, 1, 64) ** 0.25
        time = time + counts.repeats(x.loops) * elements * x.weight * _INSTRUCTION * slowdown
    return time


MODEL = Model(tilings, estimate)
