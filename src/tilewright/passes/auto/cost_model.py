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

from tilewright.passes.auto.tiling import Array, Counts, Table
from tilewright.passes.auto.workload import LINE, Access, Dot, Loop
from tilewright.passes.target import MAX_REGISTERS, WARP

_PANEL = 64  # elements in a line of a stage or a subtile
_MAX_STAGES = 8
_SPARE_REGISTERS = 48


class Costs(NamedTuple):
    launch: float = 2.26
    cluster: float = 0.939
    second_pass: float = 0.808
    partial_sum: float = 1.51e-06  # each that is written, and read again
    multiply: float = 1.98e-05  # one sum, along one line
    min_columns: float = 71.5  # an MMA with fewer takes as long as with this many
    step: float = 0.0135
    tile_start: float = 0.125
    fetch: float = 0.000967  # one line, by one SM
    cache: float = 9.19e-06  # one line, out of the cache that all SMs share
    on_32: float = 1.57  # how much dearer a line is whose row starts on a multiple of only that many bytes
    on_16: float = 2.87
    narrow: float = 2.15  # the same for columns that make no whole panels, and so come in half lines
    felt: float = 0.27  # the share of such surcharges that an SM pays even when the cache is idle
    memory: float = 3.38e-07  # one byte
    finish: float = 4.85e-05  # one result, rounded and stored
    narrow_finish: float = 1.09  # how much dearer that is in subtiles of half a panel
    unhidden: float = 0.71  # the share of that which remains when the next tile's MMAs run beside it
    idle: float = 0.224  # the share of an idle SM's time that the others gain, in power and cache


COSTS = Costs()
_INSTRUCTION = 1 / (128 * 1700)  # for one element: an SM has 128 lanes, at about 1.7 GHz


def _sides(table: Table, dot: Dot) -> tuple[Array, Array]:
    """The rows and the columns that the tensor cores see."""
    is_transposed, m, n = table.column(lambda x: x.is_transposed), table.length(dot.m), table.length(dot.n)
    return np.where(is_transposed, n, m), np.where(is_transposed, m, n)


def _warps(table: Table) -> Array:
    sides = np.array([_sides(table, dot) for dot in table.work.dots], int)
    largest = [max(shapes, key=math.prod) for shapes in sides.transpose(2, 0, 1).tolist()]
    return np.array([table.work.options.warps or table.chip.tensor_cores.warps_for(x) for x in largest])


def _staged(table: Table) -> list[Access]:
    return [x for x in table.work.accesses if x.feeds_dot]


def stages(table: Table) -> Array:
    """How many fit, beside the staging of the results and one stage of each outer ring."""
    staged = _staged(table)
    depth, zero = max((len(x.loops) for x in staged), default=0), np.zeros(len(table.tilings))
    inner = sum((table.nbytes(x) for x in staged if len(x.loops) == depth), zero)
    outer = sum(table.nbytes(x) for x in staged if len(x.loops) < depth)
    staging = 2 * LINE * np.minimum(table.length(table.work.dots[-1].m), 128) * table.chip.is_hopper
    return np.minimum((table.chip.buffer_bytes - staging - outer) // np.maximum(inner, 1), _MAX_STAGES)


def fits(table: Table) -> Array:
    chip, work, warps = table.chip, table.work, _warps(table)
    held = np.max([sum(table.elements(shape) * n for shape, n in dot.held) for dot in work.dots], axis=0)
    budget = np.where(chip.is_hopper & (warps > 4), np.where(warps > 8, 160, 232), MAX_REGISTERS)
    if not all(chip.tensor_cores.takes(dot.op.operands[0].dtype) for dot in work.dots):
        budget = budget / 2  # a loop of outer products holds its operands too
    least_stages = work.options.stages or (2 if chip.max_stages else 0)
    return (held / (4 * WARP * warps) + _SPARE_REGISTERS <= budget) & (stages(table) >= min(least_stages, 8))


def with_wgmma(table: Table, measures: Sequence[Array], costs: Costs = COSTS) -> Array:
    """A step takes as long as the slowest of the tensor cores, TMA and the cache."""
    work, num_sms, counts = table.work, table.chip.num_sms, table.counts(measures)
    blocks, cluster = counts.tiles * counts.parts, table.column(lambda x: x.options.cluster or 1)
    waves = np.ceil(blocks / num_sms)

    fetch = cache = nbytes = finish = multiply = steps = zero = np.zeros(len(table.tilings))
    largest = np.max([zero, *map(table.nbytes, _staged(table))], axis=0)
    for x in work.accesses:
        size, alignment = table.nbytes(x), measures[x.alignment]
        filled = math.prod(
            _filled(table, axis, measures, counts) for axis in work.grid if axis in x.moves_with
        )
        nbytes = nbytes + size * filled * math.prod(counts.steps[loop] for loop in x.moves_with)
        is_narrow = x.unit_axis is not None and table.length(x.shape[x.unit_axis]) * x.itemsize % LINE > 0
        if not (x.feeds_dot or x.loops):
            weight: Array = 2 if not x.is_store else 13 if not x.suits_tma else 1 if alignment >= 32 else 2
            finish = finish + costs.finish * size / 2 * weight * np.where(is_narrow, costs.narrow_finish, 1)
            continue
        weight = 1 if alignment >= 64 else costs.on_32 if alignment == 32 else costs.on_16
        weight = weight * np.where(is_narrow, costs.narrow, 1) * (1 if x.suits_tma else 4)
        share, lines = np.where(size == largest, cluster, 1), size / LINE * counts.repeats(x.loops)
        # Copies stop at a tensor's edge, but in a wave the fullest tile sets the pace.
        fetch = fetch + costs.fetch * lines * (1 + (weight - 1) * costs.felt / share) * np.minimum(
            2 * filled, 1
        )
        cache = cache + costs.cache * lines * filled * weight / share * blocks / waves

    for dot in work.dots:
        tall, wide = _sides(table, dot)
        sums = np.ceil(tall / 64) * 64 * _slowest(wide, costs.min_columns)
        multiply = multiply + (
            costs.multiply * sums * table.length(dot.k) * dot.itemsize / LINE * counts.repeats(dot.loops)
        )
        steps = steps + counts.repeats(dot.loops)
    for y in work.arithmetic:
        time = _INSTRUCTION * y.weight * table.elements(y.shape) * counts.repeats(y.loops)
        multiply, finish = (multiply + time, finish) if y.loops else (multiply, finish + time)
    tile = costs.tile_start + costs.step * steps + _slowest(multiply, fetch, cache)
    finish = np.where(table.is_split, 2 * costs.finish * _accumulated(table), finish)

    busy_waves = waves - costs.idle * (waves - blocks / num_sms)
    if any(loop.is_uneven for loop in work.loops):  # the longest tile takes twice as long as the middle one
        busy_waves = _slowest(blocks / num_sms, 2.0)
    busy = _slowest(busy_waves * tile + (waves - 1) * costs.unhidden * finish, costs.memory * nbytes) + finish
    return costs.launch + costs.cluster * (cluster > 1) + busy + _second_pass(table, counts, costs)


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


def _filled(table: Table, axis: Loop, measures: Sequence[Array], counts: Counts) -> Array:
    """The share of the tiles along an axis that lies inside the tensor."""
    return measures[axis.length] / (counts.steps[axis] * table.length(axis.step))


def _accumulated(table: Table) -> Array:
    work = table.work
    return (
        sum(table.elements(work.shape(x)) for x in work.accumulation.loop.results) if work.accumulation else 0
    )


def _second_pass(table: Table, counts: Counts, costs: Costs) -> Array:
    time = costs.second_pass + costs.partial_sum * counts.parts * counts.tiles * _accumulated(table)
    return np.where(table.is_split, np.where(counts.parts > 1, time, np.inf), 0)


def _slowest(*times: Array) -> Array:
    """A little more than the longest, since things that overlap also get in each other's way."""
    cubes = (time * time * time for time in times)
    return np.cbrt(np.sqrt(functools.reduce(np.add, (x * x for x in cubes))))
