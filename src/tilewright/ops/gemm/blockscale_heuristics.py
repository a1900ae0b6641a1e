"""Chooses the kernel and tile for a block-scaled GEMM. The grouped GEMMs share these rules."""

from typing import Any

from torch import Tensor

import tilewright as tw
from tilewright.ir.integers import ceil_div, power_of_two
from tilewright.kernels.gemm.blockscale import BLOCK
from tilewright.kernels.gemm.blockscale.hopper import blockscale_matmul_hopper
from tilewright.kernels.gemm.blockscale.matmul import blockscale_matmul
from tilewright.kernels.gemm.fp8_sm90 import BM, BN
from tilewright.ops.gemm import launch
from tilewright.passes import Chip
from tilewright.runtime import targets

_SHORT = 32  # the tallest tile that does little but read its weights


def multiply(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out: Tensor) -> None:
    chip, (M, N) = targets.chip_of(a.device), out.shape
    bm = choose_bm(M, chip)
    tiles, (a, b) = ceil_div(M, bm), aligned_operands(a, b, bm)
    if suits_wide_tiles(chip, bm, tiles, N):
        blockscale_matmul_hopper(a, b, a_scale, b_scale, out)
    else:
        blockscale_matmul(a, b, a_scale, b_scale, out, **scaled_tile(a, bm, tiles, N))


def aligned_operands(a: Tensor, w: Tensor, bm: int) -> tuple[Tensor, Tensor]:
    """Aligned copies pay only where there is more to do than read the weights."""
    if not a.is_cuda or bm <= _SHORT:
        return a, w
    return launch.aligned(a, a.itemsize == 1), launch.aligned(w, w.itemsize == 1)


def choose_bm(rows: int, chip: Chip) -> int:
    return min(power_of_two(max(rows, 16)), 64 if chip.backend == "metal" else BM)


def swaps_operands(chip: Chip, bm: int) -> bool:
    return chip.is_hopper and bm <= _SHORT


def choose_bn(chip: Chip, tiles: int, columns: int) -> int:
    return 64 if chip.backend == "metal" or tiles * ceil_div(columns, BLOCK) <= chip.num_sms // 2 else BLOCK


def suits_wide_tiles(chip: Chip, bm: int, tiles: int, columns: int) -> bool:
    """A wide tile takes about 1.5 times as long as a narrow one."""

    def waves(width: int) -> int:
        return ceil_div(tiles * ceil_div(columns, width), chip.num_sms)

    return chip.is_hopper and bm == BM and 1.5 * waves(BN) < waves(BLOCK)


def scaled_tile(a: Tensor, bm: int, tiles: int, columns: int) -> dict[str, Any]:
    chip = targets.chip_of(a.device)
    is_older_gpu = chip.backend == "cuda" and not chip.is_hopper
    return {
        "bm": bm,
        # Off Hopper, the four warps of a tile this tall lack the registers for a wider one.
        "bn": 64 if is_older_gpu and bm == 64 else choose_bn(chip, tiles, columns),
        "swap": swaps_operands(chip, bm),
        "operands": tw.float8_e4m3fn if chip.tensor_cores.has_float8 else tw.bfloat16,
    }
