"""Tiles, warps and clusters for a loop without dots on a GPU, and an estimate of its time in microseconds.

Such a loop takes as long as the slowest of memory, the busiest SM, and its blocks' waits one after another.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilewright import ir
from tilewright.ir.integers import ceil_div, power_of_two
from tilewright.passes.auto.retiling import pointwise_sizes
from tilewright.passes.auto.tiling import Array, Counts, Model, Table, Tiling
from tilewright.passes.auto.workload import Access, Dim, Loop, Workload
from tilewright.passes.plain.split_loop import Split
from tilewright.passes.target import BLOCK_REGISTERS, WARP, Chip

_ALONG = [8 << i for i in range(15)]  # sizes along a contiguous axis
_ACROSS = [1 << i for i in range(12)]
_PER_THREAD = (8, 16, 32)  # elements of the largest tile
_CLUSTERS = (2, 4, 8)
_MAX_ELEMENTS = 1 << 15  # that a block holds of one tile, unless no tiling has fewer
_MAX_TRANSPOSED = 64 * 64  # elements; 128 x 128 takes nearly twice as long
# Times a row's cost: each thread sends a vector of column sums, and folds every warp's.
_ACROSS_A_CLUSTER = 32
_BLOCKS_PER_SM = (1, 2, 4, 8)  # that a split may aim for
_FINISHING_TILE = 64, 32  # the parts that a split's second launch loads together, and its columns


class Costs(NamedTuple):
    launch: float = 1.31
    cluster: float = 0.278
    second_launch: float = 1.38
    second_warp: float = 0.0101  # for each of its warps, whose sums it must fold
    partial: float = 1.41e-06  # one byte of a split's parts, written and read again
    block: float = 0.0673  # for an SM to start one
    latency: float = 0.105  # of a load
    reduction: float = 0.00494
    cluster_reduction: float = 0.331
    memory: float = 1.16e-06  # one byte, at 1 TB/s
    row: float = 16.0  # what each row of a tile wastes, in bytes
    sm: float = 9.58e-06  # one byte, through one SM
    transfer: float = 1.83e-05  # what it adds to the wait of the block that asked for it
    cluster_block: float = 0.103  # for a cluster to get its SMs
    issue: float = 3.13e-06  # one instruction for one element, on one SM
    thread: float = 0.00057  # the same in a thread that nothing else hides
    fold: float = 0.783  # instructions for each partial result of a warp that a thread takes
    overhead: float = 58.6  # instructions of each step of a thread, beside its elements'
    narrow: float = 10.5  # instructions for each element that is loaded or stored by itself
    tail: float = 0.507  # the share of the last step's arithmetic that runs while memory is idle
    merged: float = 0.7  # what is left of a block's work, if several passes become one
    passes: float = 0.2  # the share of their arithmetic that memory does not hide, if they stay apart
    cache: float = 44600000.0  # bytes that stay in L2 until they are read again


COSTS = Costs()


def contiguous_sizes(work: Workload) -> set[int]:
    """The open sizes that lie along some tensor's contiguous axis."""
    dims = [x.shape[x.unit_axis] for x in work.accesses if x.unit_axis is not None]
    return {size for dim in dims for size in dim.sizes}


def repeated_passes(work: Workload) -> set[Loop]:
    """The loops that read a tensor which another loop reads too."""
    loads = [x for x in work.accesses if x.loops and not x.is_store]
    pairs = itertools.permutations(loads, 2)
    return {x.loops[-1] for x, y in pairs if x.tensor is y.tensor and x.loops[-1] is not y.loops[-1]}


def largest_tiles(table: Table) -> Array:
    shapes = {x.shape for x in table.work.accesses} | {x.shape for x in table.work.arithmetic}
    return np.max([np.ones(len(table.tilings)), *map(table.elements, shapes)], axis=0)


def _leaders(work: Workload) -> dict[int, int]:
    """For each open size, the first that cuts the same length in other tiles, as a second pass does."""
    lengths = {size: work.measures[x.length] for x in work.grid + work.loops for size in x.step.sizes}
    tiles = [{size for dim in x.shape for size in dim.sizes} for x in work.accesses]

    def is_alike(a: int, b: int) -> bool:
        return a == b or (lengths.get(a, a) == lengths.get(b, b) and not any({a, b} <= x for x in tiles))

    return {size: next(x for x in work.sizes if is_alike(x, size)) for size in work.sizes}


def _transposes(work: Workload) -> bool:
    """Whether one tile meets tensors that are contiguous along different axes."""
    found = {(frozenset(x.shape), x.shape[x.unit_axis]) for x in work.accesses if x.unit_axis is not None}
    return len(found) > len(dict(found))


def _sizes(work: Workload, chip: Chip) -> list[tuple[Tiling, int]]:
    """Each with the elements of its largest tile. All contiguous axes get one size, as a transpose needs."""
    leaders = _leaders(work)
    # A vector beside a matrix, such as a result for each row, is too little of the traffic to have a say.
    axes = {x: {dim for dim in x.shape if dim != Dim(1)} for x in work.accesses}
    bulk = replace(work, accesses=[x for x in axes if not any(axes[x] < other for other in axes.values())])
    contiguous = {leaders[size] for size in contiguous_sizes(bulk) & {*leaders}}
    others = sorted({*leaders.values()} - contiguous)
    choices = [_ACROSS, (1, 4), *[(1,)] * len(others)][: len(others)][::-1]
    found = []
    for along, *across in itertools.product(_ALONG if contiguous else [1], *choices):
        chosen = dict(zip(others, across, strict=True))
        found.append(Tiling(tuple(chosen.get(leaders[size], along) for size in work.sizes)))
    table = Table(work, chip, found)
    lengths = np.array([table.length(dim) for dim in work.dims.values() if dim.sizes] or [[0.0]])
    is_whole = np.broadcast_to((lengths % 1 == 0).all(0), len(found))
    return [
        (x, int(n)) for x, n, is_kept in zip(found, largest_tiles(table), is_whole, strict=True) if is_kept
    ]


def tilings(work: Workload, chip: Chip) -> Iterator[Tiling]:
    sized = _sizes(work, chip)
    least = min(elements for _, elements in sized)
    reduces = any(x.reduced for x in work.arithmetic)
    clusters = (
        [1, *_CLUSTERS] if chip.is_hopper and reduces and work.is_alone and not work.accumulation else [1]
    )
    clusters = [work.options.cluster] if work.options.cluster and chip.is_hopper else clusters
    most = _MAX_ELEMENTS if chip.backend == "cuda" else _MAX_ELEMENTS // 8
    is_transposing = _transposes(work)  # all of the tile then passes through each block's shared memory
    for (tiling, elements), cluster in itertools.product(sized, clusters):
        if elements > cluster * most and (elements > least or cluster < clusters[-1]):
            continue
        if is_transposing and elements > max(min(most // 2, _MAX_TRANSPOSED), least):
            continue
        if elements < 4096 * cluster and cluster > clusters[0]:
            continue
        # Two blocks must fit on an SM, so that one loads while the other reduces.
        per_thread = (*_PER_THREAD, 64) if elements > cluster * most // 2 else _PER_THREAD
        counts = {min(power_of_two(ceil_div(elements, cluster * WARP * n)), 32) for n in per_thread}
        for warps in sorted(counts) if work.is_alone and not work.options.warps else [None]:
            # The tiles themselves keep enough bytes in flight, so the loop needs no second version.
            options = (
                ir.Options(warps, 1, cluster if cluster > 1 else None) if work.is_alone else ir.Options()
            )
            yield replace(tiling, options=options)
            if cluster == 1 and elements >= 2048:
                yield from (replace(tiling, options=options, split=x) for x in _splits(work, chip))


@functools.lru_cache(1)
def _splits(work: Workload, chip: Chip) -> list[Split]:
    if not work.accumulation or chip.num_sms == 1:
        return []
    anew, (at_once, columns) = pointwise_sizes(work), _FINISHING_TILE
    sizes = tuple((i, columns if i == anew[-1] else 1) for i in anew)
    shapes = [work.shape(x) for x in work.accumulation.loop.results]
    rest = max(math.prod(dim.factor for dim in x if not {*dim.sizes} & {*anew}) for x in shapes)
    has_open_rest = any({*dim.sizes} - {*anew} for shape in shapes for dim in shape)
    at_once = 1 if has_open_rest else max(int(at_once // rest), 1)
    return [Split(n * chip.num_sms, 1, at_once, sizes) for n in _BLOCKS_PER_SM]


def estimate(table: Table, measures: Sequence[Array], costs: Costs = COSTS) -> Array:
    work, num_sms, counts = table.work, table.chip.num_sms, table.counts(measures)
    cluster, largest = table.column(lambda x: x.options.cluster or 1), largest_tiles(table)
    usual = np.clip(largest / (cluster * WARP * 32), np.minimum(largest / (4 * WARP), 4), 32)
    warps = table.column(lambda x: work.options.warps or x.options.warps or 0)
    threads = WARP * np.where(warps > 0, warps, np.maximum(usual, 1))
    blocks = counts.tiles * counts.parts * cluster

    registers = np.maximum(24 + largest / (cluster * threads), 32)
    limit = np.minimum(BLOCK_REGISTERS / threads, 255)
    spilling = 1 + 4 * np.maximum(registers / limit - 1, 0)
    resident = np.floor(np.minimum(np.minimum(2048 / threads, 32), BLOCK_REGISTERS / threads / registers))
    at_once = num_sms * np.maximum(resident, 1)

    # What one block does
    steps = 1 + sum(counts.repeats(loops) for loops in {x.loops for x in work.accesses} if loops)
    waits = sum(counts.repeats(loops) for loops in {x.loops for x in work.accesses if not x.is_store})
    instructions = costs.overhead * threads * steps
    exchanges: Array = 0
    rows = {x.shape[x.unit_axis] for x in work.accesses if x.unit_axis is not None}
    for y in work.arithmetic:
        each = np.maximum(table.elements(y.shape) / cluster, threads)
        instructions = instructions + y.weight * each * counts.repeats(y.loops)
        if y.reduced:  # one that a loop accumulates is finished after it
            count = 1 if work.shared_loop in y.loops else counts.repeats(y.loops)
            each = costs.fold * threads * threads / WARP * cluster
            each = each * (1 if y.reduced in rows else np.where(cluster > 1, _ACROSS_A_CLUSTER, 1))
            exchanges, instructions = exchanges + count, instructions + each * count
    passes = repeated_passes(work)  # if each takes one step, they become one
    is_merged = math.prod((counts.steps[loop] <= 1 for loop in passes), start=int(bool(passes)))
    own_bytes = nbytes = 0.0
    for i, x in enumerate(work.accesses):
        is_repeated = not x.is_store and any(y.tensor is x.tensor for y in work.accesses[:i])
        each = table.elements(x.shape) / cluster * counts.repeats(x.loops) * (1 - is_merged * is_repeated)
        instructions = instructions + each * (costs.narrow if x.is_narrow else 0.25)
        filled = math.prod(_filled(table, loop, measures, counts) for loop in x.moves_with)
        own = each * x.itemsize * filled * _wasted(table, x, costs)
        own_bytes = own_bytes + own
        repeats = math.prod(counts.steps[loop] for loop in x.moves_with)
        whole = table.nbytes(x) * filled * repeats * _wasted(table, x, costs)
        if is_repeated:
            between = own * np.minimum(blocks, at_once) * bool(x.loops)
            whole = whole * between**2 / (between**2 + costs.cache**2)
        nbytes = nbytes + whole
    instructions = instructions * spilling * np.where(is_merged, costs.merged, 1)
    waits = np.where(is_merged, 1, waits)
    exchange = np.where(cluster > 1, costs.cluster_reduction, costs.reduction)
    alone = costs.latency * waits + exchange * exchanges + costs.thread * instructions / threads
    alone = alone + costs.transfer * own_bytes + costs.cluster_block * (cluster > 1)

    on_sm = np.ceil(blocks / num_sms)
    busiest = on_sm * _slowest(costs.sm * own_bytes, costs.issue * instructions, costs.block)
    waves = np.maximum(blocks / at_once, 1) / 2 + np.ceil(blocks / at_once) / 2
    time = _slowest(costs.memory * nbytes / (table.chip.bandwidth or 1), busiest, waves * alone)
    last_step = costs.issue * instructions / np.where(is_merged, 1, np.maximum(steps - 1, 1))
    time = time + costs.tail * last_step * np.minimum(on_sm, resident)
    time = time + costs.passes * costs.issue * instructions * on_sm * (bool(passes) - is_merged)
    return costs.launch + costs.cluster * (cluster > 1) + time + _second_launch(table, counts, threads, costs)


def _filled(table: Table, loop: Loop, measures: Sequence[Array], counts: Counts) -> Array:
    """The share of a loop's tiles that lies inside the tensor."""
    return measures[loop.length] / np.maximum(counts.steps[loop] * table.length(loop.step), 1)


def _wasted(table: Table, x: Access, costs: Costs) -> Array:
    """By how much short rows multiply the bytes that memory moves."""
    return 1 + costs.row / (x.itemsize * (1 if x.unit_axis is None else table.length(x.shape[x.unit_axis])))


def _second_launch(table: Table, counts: Counts, threads: Array, costs: Costs) -> Array:
    if not (found := table.work.accumulation):
        return 0
    each = sum(table.elements(table.work.shape(x)) * x.dtype.itemsize for x in found.loop.results)
    steps = np.ceil(counts.parts / table.column(lambda x: x.split.at_once if x.split else 1))
    time = (
        costs.second_launch + costs.latency / 2 * steps + costs.partial * each * counts.tiles * counts.parts
    )
    time = time + costs.second_warp * threads / WARP
    return np.where(table.is_split, np.where(counts.parts > 1, time, np.inf), 0)


def _slowest(*times: Array) -> Array:
    """A little more than the longest, since things that overlap also get in each other's way."""
    return np.cbrt(sum(time * time * time for time in times))


MODEL = Model(tilings, estimate)
