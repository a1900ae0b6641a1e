"""Estimates how long a loop with dots takes on a GPU, in microseconds, with each of its tilings.

K is counted in lines of 128 bytes: the tensor cores take as long over a line of one type as of another.
Only the order of the estimates matters.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.passes.analysis.resources import SUBTILE_BYTES
from tilewright.passes.auto.tiling import Array, Counts, Table
from tilewright.passes.auto.workload import LINE, Access, Dim
from tilewright.passes.layout.mma import WARP_ROWS
from tilewright.passes.target import BLOCK_REGISTERS, MAX_REGISTERS, WARP, WARPGROUP

_MAX_STAGES = 8
_MAX_TABLES = 64  # for which what depends on no call is kept
_SPARE_REGISTERS = 48  # beside the tiles that a dot leaves in a thread's registers
_PRODUCER_REGISTERS = 4 * 32  # four warps', for each lane


class Costs(NamedTuple):
    launch: float = 1.94
    cluster: float = 0.672
    second_pass: float = 0.573
    partial_load: float = 0.61  # each time that it loads parts
    partial_sum: float = 8.98e-07  # each that is written, and read again
    multiply: float = 1.87e-05  # one sum, along one line
    min_columns: float = 50.2  # an MMA with fewer takes as long as with this many
    step: float = 0.0115
    tile_start: float = 0.167
    fetch: float = 0.000912  # one line, by one SM
    cache: float = 6.31e-06  # one line, out of the cache that all SMs share
    on_32: float = 1.53  # how much dearer a line is whose row starts on a multiple of only that many bytes
    on_16: float = 3.43
    half_line: float = 2.15  # the same where a tile's rows come in halves of lines
    quarter_line: float = 4.0
    felt: float = 0.283  # the share of such surcharges that an SM pays even when the cache is idle
    uneven_memory: float = 0.14  # the surcharges where the blocks lie unevenly over the chip
    uneven_cache: float = 0.391
    multicast: float = 1.42  # a cluster divides the cost of what it shares by this power of its size
    latency: float = 1.15  # from a stage's release until it is full again
    line: float = 0.00317  # what the MMAs of one line cost beside their sums
    fill: float = 4.35e-06  # one byte of the first stage
    memory: float = 1.19e-06  # one byte, at 1 TB/s
    finish: float = 4.54e-05  # one result, rounded and stored
    half_finish: float = 0.197  # the surcharge on that in subtiles of half a line
    quarter_finish: float = 0.893
    transposed_finish: float = 1.72  # how much dearer it is if the dot was transposed
    partial_finish: float = 0.000104  # one sum of a split, stored in the workspace
    idle: float = 0.245  # the share of an idle SM's time that the others gain, in power and cache
    unhidden: float = 0.8  # the share of the finish that remains when the next tile's MMAs run beside it
    instruction: float = 2.5e-06  # on one element
    one_warpgroup: float = 1.6  # how much dearer that is when no other warps fill its waits
    round_trip: float = 0.5  # from the MMAs through a reduction or a function, and back


COSTS = Costs()


def _sides(table: Table, *shape: Dim) -> tuple[Array, Array]:
    """The rows and the columns of a dot's result, as the tensor cores see them."""
    m, n = map(table.length, shape)
    return np.where(table.is_transposed, n, m), np.where(table.is_transposed, m, n)


@functools.lru_cache(_MAX_TABLES)
def _warps(table: Table) -> Array:
    sides = np.array([_sides(table, dot.m, dot.n) for dot in table.work.dots], int)
    largest = [max(shapes, key=math.prod) for shapes in sides.transpose(2, 0, 1).tolist()]
    return np.array([table.work.options.warps or table.chip.tensor_cores.warps_for(x) for x in largest])


def _staged(table: Table) -> list[Access]:
    return [x for x in table.work.accesses if x.feeds_dot]


def _staging(table: Table) -> Array:
    """The bytes of the slots through which TMA stores the last result: see `Epilogue.of`."""
    stores = [x for x in table.work.accesses if x.is_store and x.suits_tma and len(x.shape) == 2]
    if not (stores and table.chip.is_hopper):
        return 0
    rows, columns = _sides(table, *stores[-1].shape)
    row, width = columns * np.where(table.is_split, 4, stores[-1].itemsize), 0 * rows
    for nbytes in (32, 64, 128):
        width = np.where((row % nbytes == 0) & (rows * nbytes <= SUBTILE_BYTES), nbytes, width)
    # Warpgroups that hold different columns cannot cut the result, and so store it from registers.
    return 2 * rows * width * (WARP_ROWS * _warps(table) <= np.ceil(rows / 64) * 64)


@functools.lru_cache(_MAX_TABLES)
def stages(table: Table) -> Array:
    """How many fit, beside the staging of the results and one stage of each outer ring."""
    staged = _staged(table)
    depth, zero = max((len(x.loops) for x in staged), default=0), np.zeros(len(table.tilings))
    inner = sum((table.nbytes(x) for x in staged if len(x.loops) == depth), zero)
    outer = sum(table.nbytes(x) for x in staged if len(x.loops) < depth)
    free = table.chip.buffer_bytes - _staging(table) - outer
    return np.minimum(free // np.maximum(inner, 1), _MAX_STAGES)


def _budget(table: Table) -> Array:
    """The registers of a thread that holds accumulators."""
    free = BLOCK_REGISTERS / WARP - _PRODUCER_REGISTERS * table.chip.is_hopper
    return np.minimum(free / _warps(table), MAX_REGISTERS)


def _overlaps_epilogue(table: Table) -> Array:
    """Whether a 16-bit result can wait in registers while the next tile starts: see `EpilogueOverlap.of`."""
    stores = [x for x in table.work.accesses if x.is_store]
    if len(stores) != 1 or stores[0].itemsize != 2 or not stores[0].suits_tma:
        return False
    words = 1.5 * table.elements(stores[0].shape) / (WARP * _warps(table))
    return ~table.is_split & (words + 32 <= _budget(table))


def fits(table: Table) -> Array:
    """A first sieve. The scheduler has the last word on a tiling that is about to be built."""
    chip, work, warps, budget = table.chip, table.work, _warps(table), _budget(table)
    held = np.max([sum(table.elements(shape) * n for shape, n in dot.held) for dot in work.dots], axis=0)
    if not all(chip.tensor_cores.takes(dot.op.operands[0].dtype) for dot in work.dots):
        budget = budget / 2  # a loop of outer products holds its operands too
    least_stages = work.options.stages or (2 if chip.max_stages else 0)
    return (held / (4 * WARP * warps) + _SPARE_REGISTERS <= budget) & (stages(table) >= min(least_stages, 8))


def with_wgmma(table: Table, measures: Sequence[Array], costs: Costs = COSTS) -> Array:
    """A tile takes as long as the slowest of the tensor cores, TMA and the cache."""
    work, num_sms, counts = table.work, table.chip.num_sms, table.counts(measures)
    blocks, cluster = counts.tiles * counts.parts, table.cluster
    # A cluster lies along the axis whose tiles share the most, and its blocks past the edge are empty.
    shares, padded = _multicast(table), blocks
    for axis, share in zip(work.grid, shares, strict=True):
        padded = padded * np.ceil(counts.steps[axis] / share) * share / counts.steps[axis]
    waves = np.ceil(padded / num_sms)

    fetch = cache = nbytes = finish = multiply = steps = np.zeros(len(table.tilings))
    for x in work.accesses:
        size, alignment = table.nbytes(x), measures[x.alignment]
        axes = [axis for axis in work.grid if axis in x.moves_with]
        filled = math.prod(measures[y.length] / (counts.steps[y] * table.length(y.step)) for y in axes)
        # A window that slides along with the tile finds most of its elements in the cache.
        own = {size for dim in x.shape for size in dim.sizes}
        anew = [y for y in x.moves_with if y not in axes or own.issuperset(y.step.sizes)]
        nbytes = nbytes + size * filled * math.prod(counts.steps[loop] for loop in anew)
        width = LINE if x.unit_axis is None else table.length(x.shape[x.unit_axis]) * x.itemsize
        if not (x.feeds_dot or x.loops):
            weight: Array = np.where(alignment >= 32, 1, 2) if x.suits_tma else 13
            weight = weight if x.is_store else 2
            narrow = _by_width(width, 1 + costs.half_finish, 1 + costs.quarter_finish)
            finish = finish + costs.finish * size / 2 * weight * narrow
            continue
        weight = np.where(alignment >= 64, 1, np.where(alignment == 32, costs.on_32, costs.on_16))
        weight = weight * _by_width(width, costs.half_line, costs.quarter_line) * (1 if x.suits_tma else 4)
        share = math.prod(n for axis, n in zip(work.grid, shares, strict=True) if axis not in axes)
        lines = size / LINE * counts.repeats(x.loops)
        fetch = fetch + costs.fetch * lines * (1 + (weight - 1) * costs.felt * share**-costs.multicast)
        cache = cache + costs.cache * lines * filled * weight * share**-costs.multicast * blocks / waves

    for dot in work.dots:
        tall, wide = _sides(table, dot.m, dot.n)
        sums = np.ceil(tall / 64) * 64 * _slowest(3, wide, costs.min_columns)
        lines = table.length(dot.k) * dot.itemsize / LINE * counts.repeats(dot.loops)
        multiply, steps = multiply + costs.multiply * sums * lines, steps + counts.repeats(dot.loops)
        multiply = multiply + costs.line * lines
    instruction = costs.instruction * np.where(_warps(table) > WARPGROUP, 1, costs.one_warpgroup)
    for y in work.arithmetic:
        time = instruction * y.weight * table.elements(y.shape) * counts.repeats(y.loops)
        multiply, finish = (multiply + time, finish) if y.loops else (multiply, finish + time)
    # The warps wait for the MMAs at each step that goes on to reduce their result, or apply a function to it.
    if chains := [y.loops for y in work.arithmetic if y.loops and y.weight > 1]:
        multiply = multiply + costs.round_trip * counts.repeats(chains[-1])
    # With over half of the SMs but not all, some GPCs get more blocks than their share of the bandwidth.
    active = np.ceil(padded / waves)
    uneven = np.where(active > num_sms / 2, num_sms / active - 1, 0)
    cache = cache * (1 + costs.uneven_cache * uneven)
    # A step cannot be shorter than its share of a trip to memory.
    trips = costs.latency * steps / np.maximum(stages(table), 1)
    tile = costs.tile_start + costs.step * steps + _slowest(3, multiply, fetch, cache, trips)
    finish = finish * np.where(table.is_transposed, costs.transposed_finish, 1)
    finish = np.where(table.is_split, costs.partial_finish * accumulated(table), finish)

    busy_waves = waves - costs.idle * (waves - blocks / num_sms)
    if any(loop.is_uneven for loop in work.loops):  # the longest tile takes twice as long as the middle one
        busy_waves = _slowest(2, blocks / num_sms, 2.0)
    memory = costs.memory * nbytes / table.chip.bandwidth * (1 + costs.uneven_memory * uneven)
    between = finish * np.where(_overlaps_epilogue(table), costs.unhidden, 1)
    busy = _slowest(2, busy_waves * tile + (waves - 1) * between, memory) + finish
    fill = costs.fill * sum(map(table.nbytes, _staged(table)))
    return costs.launch + fill + costs.cluster * (cluster > 1) + busy + _second_pass(table, counts, costs)


def _multicast(table: Table) -> list[Array]:
    """For each axis of the grid, how many neighbouring tiles along it make a cluster."""
    zero, cluster = np.zeros(len(table.tilings)), table.cluster
    staged, grid = _staged(table), table.work.grid
    shared = [sum((table.nbytes(x) for x in staged if axis not in x.moves_with), zero) for axis in grid]
    return [np.where(np.argmax(shared, axis=0) == i, cluster, 1) for i in range(len(grid))]


def _by_width(nbytes: Array, half: float, quarter: float) -> Array:
    """A tile whose rows are no whole lines moves in boxes of half or a quarter of one."""
    return np.where(nbytes % LINE == 0, 1, np.where(nbytes % (LINE // 2) == 0, half, quarter))


def with_mma_sync(table: Table, measures: Sequence[Array]) -> Array:
    """For exact float32, and for other chips' tensor cores: each reads its operands into registers first."""
    counts, tile = table.counts(measures), 0.0
    for dot in table.work.dots:
        rows, columns = table.length(dot.m), table.length(dot.n)
        multiply, read = (4e-5, 40) if table.chip.tensor_cores.supports(dot.op) else (1.4e-4, 18)
        lines = counts.repeats(dot.loops) * table.length(dot.k) * dot.itemsize / LINE
        tile = tile + (lines + 2) * multiply * (rows * columns + read * (rows + columns))
    return np.ceil(counts.tiles * counts.parts / table.chip.num_sms) * tile + _second_pass(
        table, counts, COSTS
    )


def accumulated(table: Table) -> Array:
    work = table.work
    return (
        sum(table.elements(work.shape(x)) for x in work.accumulation.loop.results) if work.accumulation else 0
    )


def _second_pass(table: Table, counts: Counts, costs: Costs) -> Array:
    loads = np.ceil(counts.parts / table.column(lambda x: x.split.at_once if x.split else 1))
    sums = counts.parts * counts.tiles * accumulated(table)
    time = costs.second_pass + costs.partial_load * loads + costs.partial_sum * sums
    return np.where(table.is_split, np.where(counts.parts > 1, time, np.inf), 0)


def _slowest(sharpness: int, *times: Array) -> Array:
    """A little more than the longest, since things that overlap also get in each other's way.

    It is the norm of order `2**sharpness`, which takes only squares and square roots.
    """
    total = sum(functools.reduce(lambda x, _: x * x, range(sharpness), time) for time in times)
    return functools.reduce(lambda x, _: np.sqrt(x), range(sharpness), total)
