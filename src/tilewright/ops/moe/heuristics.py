"""Chooses the kernel and tile for a grouped GEMM, from sizes that the host knows."""

from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.ir.integers import power_of_two, round_up
from tilewright.kernels.gemm.blockscale import BLOCK
from tilewright.kernels.gemm.fp8_sm90 import BM, BN
from tilewright.kernels.moe.grouped import grouped_blockscale_matmul, grouped_matmul
from tilewright.kernels.moe.grouped_sm90 import grouped_blockscale_matmul_hopper
from tilewright.ops.gemm.blockscale_heuristics import (
    aligned_operands,
    choose_bm,
    choose_bn,
    scaled_tile,
    suits_wide_tiles,
    swaps_operands,
)
from tilewright.runtime import targets

_FEW_TOKENS = 16
_DIRECT_BYTES = 32 * tw.KB  # of weights, that a block holds at once


def grouped_bm(rows: int, w: Tensor) -> int:
    """Tall enough that most experts need one tile, and so have their weights read once."""
    chip = targets.chip_of(w.device)
    return min(choose_bm(2 * rows // w.shape[0], chip), 64 if w.dtype == torch.float32 else BM)


def multiply_groups(
    a: Tensor,
    w: Tensor,
    a_scale: Tensor | None,
    w_scale: Tensor | None,
    table: Tensor,
    out: Tensor,
    bm: int,
) -> None:
    chip, tiles, N = targets.chip_of(a.device), table.shape[0], w.shape[1]
    is_wide, (a, w) = suits_wide_tiles(chip, bm, tiles, N), aligned_operands(a, w, bm)
    if a_scale is None:
        bn = BN if is_wide else 64 if a.dtype == torch.float32 else choose_bn(chip, tiles, N)
        bk = (64 if chip.backend == "metal" else 128) // a.itemsize
        grouped_matmul(a, w, table, out, bm=bm, bn=bn, bk=bk, swap=swaps_operands(chip, bm))
    elif is_wide:
        grouped_blockscale_matmul_hopper(a, w, a_scale, w_scale, table, out)
    else:
        grouped_blockscale_matmul(a, w, a_scale, w_scale, table, out, **scaled_tile(a, bm, tiles, N))


def suits_direct_product(tokens: int, k: int, w: Tensor, down: Tensor | None) -> bool:
    """It reads an expert anew for each token, so tokens must seldom choose the same one."""

    def fits(matrix: Tensor, rows: int) -> bool:
        return matrix.shape[2] % BLOCK == 0 and matrix.stride(2) == 1 and _direct_rows(k, matrix) >= rows

    is_few = tokens == 1 or (tokens <= _FEW_TOKENS and 2 * tokens * k <= w.shape[0])
    # Each block of `down` repeats the SwiGLU, which costs about as much as four of its rows.
    is_cheap = down is None or (tokens <= 2 and fits(down, 4))
    return targets.chip_of(w.device).is_hopper and is_few and fits(w, 1) and is_cheap


def direct_tile(k: int, w: Tensor) -> dict[str, Any]:
    return {"bk": w.shape[2], "rows": power_of_two(min(_direct_rows(k, w), 8) + 1) // 2}


def _direct_rows(k: int, w: Tensor) -> int:
    return _DIRECT_BYTES // (k * w.shape[2] * w.itemsize)


def new_rows(w: Tensor, rows: int) -> Tensor:
    """An unwritten operand for `w`, whose rows are aligned."""
    return w.new_empty((rows, round_up(w.shape[-1], 16 // w.itemsize)))[:, : w.shape[-1]]
