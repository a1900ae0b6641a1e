"""Estimates how long a dense GEMM takes, in microseconds, with a given kernel and tile.

K is counted in lines of 128 bytes: the tensor cores take as long over a line of one type as of another.
The constants were fitted to timings of the candidates on Hopper; only the order of the estimates matters.
"""

import math
from typing import NamedTuple

from tilewright.ir.integers import ceil_div
from tilewright.passes import Chip

LINE = 128
_PANEL = 64


class Operand(NamedTuple):
    is_along_k: bool = True  # K is its contiguous axis
    alignment: int = LINE  # in bytes, of all its rows; 0 if it has no contiguous axis


class Problem(NamedTuple):
    chip: Chip
    batch: int
    m: int
    n: int
    k: int
    itemsize: int = 2
    a: Operand = Operand()
    b: Operand = Operand()
    out_itemsize: int = 2
    out_alignment: int = LINE
    tf32: bool = False
    is_summed: bool = False  # over axes that could not be merged into K
    is_irregular: bool = False  # it has more axes than TMA can take
    has_residual: bool = False
    has_slow_activation: bool = False

    @property
    def is_exact(self) -> bool:
        return self.itemsize == 4 and not self.tf32


class Candidate(NamedTuple):
    kernel: str
    rows: int
    columns: int
    lines: int = 1  # of K, in one step
    cluster: int = 1
    parts: int = 1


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
    missing: float = 0.00165  # one line past a tensor's edge, which TMA fills with zeros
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


def on_hopper(p: Problem, c: Candidate) -> float:
    """A step of K takes as long as the slowest of the tensor cores, TMA and the cache."""
    down, across = ceil_div(p.m, c.rows), ceil_div(p.n, c.columns)
    # A cluster's blocks share the larger operand, and their tiles are neighbours along the other axis.
    shares = (c.cluster, 1) if c.rows > c.columns else (1, c.cluster)
    tiles = p.batch * c.parts * ceil_div(down, shares[1]) * ceil_div(across, shares[0]) * c.cluster
    waves = ceil_div(tiles, p.chip.num_sms)

    fetch = cache = 0.0
    for operand, size, side, count, share in zip(
        (p.a, p.b), (p.m, p.n), (c.rows, c.columns), (down, across), shares, strict=True
    ):
        weight = 1 if operand.alignment >= 64 else COSTS.on_32 if operand.alignment == 32 else COSTS.on_16
        weight *= COSTS.narrow if side % _PANEL and not operand.is_along_k else 1
        line, missing = COSTS.fetch * (1 + (weight - 1) * COSTS.felt / share), count * side - size
        # The scheduler's own copies stop at the last row, or at the last panel of columns.
        unit = (
            side if c.kernel in ("halved", "pingpong") or share > 1 else 1 if operand.is_along_k else _PANEL
        )
        whole, edge = line * side, line * (side - missing) + COSTS.missing * (missing % unit)
        # In a single wave the slowest tile sets the pace. Over many, a block seldom meets the edge.
        fetch += edge if count == 1 else whole + max(edge - whole, 0) / min(count, waves)
        cache += COSTS.cache * size / count * weight / share * tiles / waves
    tall, wide = (c.columns, c.rows) if c.kernel == "skinny" or c.rows < 64 else (c.rows, c.columns)
    multiply = COSTS.multiply * tall * _slowest(wide, COSTS.min_columns)
    steps = ceil_div(ceil_div(p.k * p.itemsize, LINE * c.lines), c.parts)
    tile = COSTS.tile_start + steps * (COSTS.step + c.lines * _slowest(multiply, fetch, cache))

    finish = COSTS.finish * c.rows * c.columns * _finishing_weight(p, c)
    finish *= COSTS.narrow_finish if c.columns % _PANEL else 1
    between, bare = finish, COSTS.finish * c.rows * c.columns
    if c.kernel == "pingpong":
        between, finish = max(COSTS.unhidden * bare, finish - tile), 2 * finish  # half the warps do it
    elif _overlaps_epilogue(p, c, steps):
        between = bare * (COSTS.unhidden + p.has_residual + p.has_slow_activation)
    busy_waves = waves - COSTS.idle * (waves - tiles / p.chip.num_sms)
    nbytes = p.batch * ((p.m + p.n) * p.k * p.itemsize + p.m * p.n * p.out_itemsize)
    busy = _slowest(busy_waves * tile + (waves - 1) * between, COSTS.memory * nbytes) + finish
    return COSTS.launch + COSTS.cluster * (c.cluster > 1) + busy + _second_pass(p, c)


def elsewhere(p: Problem, c: Candidate) -> float:
    """For exact float32, and for other chips' tensor cores: each reads its operands into registers first."""
    tiles = p.batch * c.parts * ceil_div(p.m, c.rows) * ceil_div(p.n, c.columns)
    lines = c.lines * ceil_div(ceil_div(p.k * p.itemsize, LINE * c.lines), c.parts)
    multiply, read = (1.4e-4, 18) if p.is_exact else (4e-5, 40)
    line = multiply * (c.rows * c.columns + read * (c.rows + c.columns))
    return ceil_div(tiles, p.chip.num_sms) * (lines + 2) * line + _second_pass(p, c)


def _overlaps_epilogue(p: Problem, c: Candidate, steps: int) -> bool:
    """Whether the scheduler stores a tile during the next one's MMAs. Small tiles gain little by that."""
    is_held = c.kernel == "tiled" and p.itemsize == p.out_itemsize == 2 and p.out_alignment >= 16
    subtiles = c.columns // math.gcd(c.columns, _PANEL)
    return is_held and 128 * 128 <= c.rows * c.columns <= 128 * 256 and steps >= subtiles


def _finishing_weight(p: Problem, c: Candidate) -> float:
    if c.parts > 1:
        return 2
    store = p.out_itemsize / 2 * (1 if p.out_alignment >= 32 else 2 if p.out_alignment == 16 else 13)
    return store + 2 * p.has_residual + p.has_slow_activation


def _second_pass(p: Problem, c: Candidate) -> float:
    return COSTS.second_pass + COSTS.partial_sum * c.parts * p.batch * p.m * p.n if c.parts > 1 else 0


def _slowest(*times: float) -> float:
    """A little more than the longest, since things that overlap also get in each other's way."""
    return math.pow(sum(time**6 for time in times), 1 / 6)
