"""Chooses the kernels and tile for a low-bit GEMM with more than a few rows."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.ir.integers import ceil_div, round_up
from tilewright.kernels.lowbit.layout import Format
from tilewright.kernels.lowbit.mma import SUBTILE, mma_product
from tilewright.kernels.lowbit.portable import unpacking_product
from tilewright.kernels.lowbit.rows import narrow_rows
from tilewright.ops.core.symbolic import opaque
from tilewright.ops.lowbit.operands import Operands
from tilewright.ops.rowwise.heuristics import row_tiling
from tilewright.passes import Chip, architecture
from tilewright.runtime import targets

# Rows of x, rows of the weights, columns of both, and warpgroups.
_HOPPER_TILES = [
    (16, 64, 512, 1), (16, 128, 512, 2), (32, 64, 256, 1), (32, 128, 256, 2), (64, 64, 256, 1),
    (64, 128, 256, 2), (64, 192, 128, 3), (128, 128, 128, 2), (128, 192, 128, 3), (256, 128, 128, 2),
]  # fmt: skip
_OTHER_TILES = [(16, 128, 256, 2), (32, 128, 128, 2), (64, 128, 128, 2)]
_SMALLEST_GPU = architecture("sm_86")  # the other GPUs' tiles were chosen to fit in its shared memory
_MAX_STAGES = 6
_MAX_EXACT_K = 4096  # tensor cores truncate, so a sum shrinks by about 1e-9 of itself for each column


class Problem(NamedTuple):
    m: int
    n: int
    k: int
    matrices: int
    form: Format
    result_bytes: int
    chip: Chip
    min_parts: int


class Tiling(NamedTuple):
    """The constants of `mma_product`."""

    tile: tuple[int, int, int]
    groups: int
    stages: int
    parts: int
    width: int
    cluster: int


def multiply(operands: Operands, form: Format, exact: bool) -> None:
    x, codes, scales, gate_codes, gate_scales, norm, residual, out, eps = operands
    chip = targets.chip_of(x.device)
    if chip.backend != "cuda":
        return unpacking_product(*operands, form=form, tile=(16 if len(x) <= 16 else 32, 32))
    h, factors = _as_16_bits(x, norm, eps, exact)
    packed = [codes.flatten(2), scales.flatten(1), None, None]
    if gate_codes is not None and gate_scales is not None:
        packed[2:] = gate_codes.flatten(2), gate_scales.flatten(1)
    matrices = 1 if gate_codes is None else 2
    rows = round_up(x.shape[0], 16)  # every tile's height is a multiple of this
    parts = ceil_div(x.shape[1], _MAX_EXACT_K) if exact else 1
    problem = Problem(rows, out.shape[1], len(h) * x.shape[1], matrices, form, out.itemsize, chip, parts)
    return mma_product(h, *packed, factors, residual, out, form=form, **tiling(problem)._asdict())


def _as_16_bits(x: Tensor, norm: Tensor | None, eps: float, exact: bool) -> tuple[Tensor, Tensor | None]:
    is_narrow = norm is None and x.element_size() == 2
    is_aligned = x.stride(1) == 1 and x.stride(0) % 8 == 0 and x.data_ptr() % 16 == 0
    # An MMA's operands have one type, so with bfloat16 rows the scales are rounded to it.
    if is_narrow and is_aligned and not (exact and x.dtype == torch.bfloat16):
        return x[None], None
    h = x.new_empty((2 if exact and not is_narrow else 1, *x.shape), dtype=torch.float16)
    factors, rows = x.new_empty(x.shape[0], dtype=torch.float32), row_tiling(x, operands=2)
    rows.of(narrow_rows, held=rows.held)(x, norm, h, factors, eps)
    return h, factors


@opaque
def tiling(p: Problem) -> Tiling:
    return min(candidates(p), key=lambda candidate: _microseconds(p, candidate))


def candidates(p: Problem) -> Iterator[Tiling]:
    buffer_bytes = (p.chip if p.chip.is_hopper else _SMALLEST_GPU).buffer_bytes
    max_sums = 32768 if p.chip.is_hopper else 8192  # in a block's registers
    for bm, bn, bk, groups in _HOPPER_TILES if p.chip.is_hopper else _OTHER_TILES:
        stage = 2 * bm * bk + p.matrices * bn * bk // p.form.group * p.form.block_bytes
        free_smem = buffer_bytes - min(bm, 2 * SUBTILE) * bn * p.result_bytes
        stages = min(free_smem // stage, _MAX_STAGES)
        if stages > 1 and p.matrices * bm * bn <= max_sums:
            splits = [p.min_parts, *(n for n in (2, 4, 8) if p.min_parts < n <= p.k // bk)]
            splits = [n for n in splits if n == 1 or bm <= 128]
            width = 16 if bm >= 128 else 64  # a short MMA must not wait for a fence of its own
            for parts in splits:
                cluster = 2 if parts == 1 and _outruns_the_cache(p, bm, bn) else 1
                yield Tiling((bm, bn, bk), groups, stages, parts, width, cluster)


def _outruns_the_cache(p: Problem, bm: int, bn: int) -> bool:
    """Whether one wave of these tiles, each fetching for itself, wants `h` faster than the L2 gives it."""
    pairs = ceil_div(p.m, bm) * ceil_div(p.n, 2 * bn)
    is_fastest = (p.form.bits, p.matrices, bm, bn) == (1, 1, 128, 128)
    return is_fastest and 0.9 * p.chip.num_sms < 2 * pairs <= p.chip.num_sms


def _microseconds(p: Problem, t: Tiling) -> float:
    """Fitted on an H100."""
    bm, bn, bk = t.tile
    waves = ceil_div(ceil_div(p.m, bm) * ceil_div(p.n, bn) * t.parts, p.chip.num_sms)
    instructions = ceil_div(p.k, bk * t.parts) * bk // 16 * p.matrices * bn // 64
    # An MMA takes the tensor cores' time or, with few rows, that of widening its weights.
    widening = 11 + 0.15 * bm + (7 if p.form.bits == 2 else 0)
    nanoseconds = max(0.32 * bm, widening) + (4 if p.form.bits == 2 and bm == 128 else 0)
    each = instructions * nanoseconds * (1.38 if t.groups == 1 else 1) / 1e3 + 0.5 + bm * bn / 18e3
    return waves * each + (1.5 + 1.2e-6 * t.parts * p.matrices * p.m * p.n if t.parts > 1 else 0)
