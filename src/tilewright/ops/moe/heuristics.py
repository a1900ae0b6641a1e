"""Chooses the kernel and tile for a block-scaled or grouped product, from sizes that the host knows."""

from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.ir.integers import power_of_two
from tilewright.kernels.gemm.blockscale import BLOCK
from tilewright.kernels.gemm.blockscale.hopper import blockscale_matmul_hopper
from tilewright.kernels.gemm.blockscale.matmul import blockscale_matmul
from tilewright.kernels.gemm.fp8_sm90 import BM, BN
from tilewright.kernels.moe.grouped import grouped_blockscale_matmul, grouped_matmul
from tilewright.kernels.moe.grouped_sm90 import grouped_blockscale_matmul_hopper
from tilewright.ops.gemm import heuristics as dense_model
from tilewright.ops.gemm import launch as dense
from tilewright.ops.gemm.heuristics import Chip

_SHORT = 32  # the tallest tile that does little but read its weights
_FEW_TOKENS = 16
_DIRECT_BYTES = 32 * tw.KB  # of weights, that a block holds at once


def multiply_blockscaled(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out: Tensor) -> None:
    chip, (M, N) = dense_model.chip_of(a.device), out.shape
    height = _height(M, chip)
    tiles, (a, b) = -(-M // height), _fed(a, b, height)
    if _suits_wide_tiles(chip, height, tiles, N):
        blockscale_matmul_hopper(a, b, a_scale, b_scale, out)
    else:
        blockscale_matmul(a, b, a_scale, b_scale, out, **_scaled_tile(a, height, tiles, N))


def tile_height(rows: int, w: Tensor) -> int:
    """Tall enough that most experts need one tile, and so have their weights read once."""
    chip = dense_model.chip_of(w.device)
    return min(_height(2 * rows // w.shape[0], chip), 64 if w.dtype == torch.float32 else BM)


def multiply_groups(
    a: Tensor,
    w: Tensor,
    a_scale: Tensor | None,
    w_scale: Tensor | None,
    table: Tensor,
    out: Tensor,
    height: int,
) -> None:
    chip, tiles, N = dense_model.chip_of(a.device), table.shape[0], w.shape[1]
    is_wide, (a, w) = _suits_wide_tiles(chip, height, tiles, N), _fed(a, w, height)
    if a_scale is None:
        width = BN if is_wide else 64 if a.dtype == torch.float32 else _width(chip, tiles, N)
        depth = (64 if chip.kind == "mps" else 128) // a.itemsize
        grouped_matmul(a, w, table, out, bm=height, bn=width, bk=depth, swap=_swaps(chip, height))
    elif is_wide:
        grouped_blockscale_matmul_hopper(a, w, a_scale, w_scale, table, out)
    else:
        grouped_blockscale_matmul(a, w, a_scale, w_scale, table, out, **_scaled_tile(a, height, tiles, N))


def suits_direct_product(tokens: int, k: int, w: Tensor, down: Tensor | None) -> bool:
    """It reads an expert anew for each token, so tokens must seldom choose the same one."""

    def fits(matrix: Tensor, rows: int) -> bool:
        return matrix.shape[2] % BLOCK == 0 and matrix.stride(2) == 1 and _direct_rows(k, matrix) >= rows

    is_few = tokens == 1 or (tokens <= _FEW_TOKENS and 2 * tokens * k <= w.shape[0])
    # Each block of `down` repeats the SwiGLU, which costs about as much as four of its rows.
    is_cheap = down is None or (tokens <= 2 and fits(down, 4))
    return dense_model.chip_of(w.device).kind == "hopper" and is_few and fits(w, 1) and is_cheap


def direct_tile(k: int, w: Tensor) -> dict[str, Any]:
    return {"bk": w.shape[2], "rows": power_of_two(min(_direct_rows(k, w), 8) + 1) // 2}


def _direct_rows(k: int, w: Tensor) -> int:
    return _DIRECT_BYTES // (k * w.shape[2] * w.itemsize)


def new_rows(w: Tensor, rows: int) -> Tensor:
    """An unwritten operand for `w`, whose rows are aligned."""
    depth, unit = w.shape[-1], 16 // w.itemsize
    return w.new_empty((rows, -(-depth // unit) * unit))[:, :depth]


def _fed(a: Tensor, w: Tensor, height: int) -> tuple[Tensor, Tensor]:
    """Aligned copies pay only where there is more to do than read the weights."""
    if not a.is_cuda or height <= _SHORT:
        return a, w
    return dense.fed(a, a.itemsize == 1), dense.fed(w, w.itemsize == 1)


def _height(rows: int, chip: Chip) -> int:
    return min(power_of_two(max(rows, 16)), 64 if chip.kind == "mps" else BM)


def _swaps(chip: Chip, height: int) -> bool:
    return chip.kind == "hopper" and height <= _SHORT


def _width(chip: Chip, tiles: int, columns: int) -> int:
    return 64 if chip.kind == "mps" or tiles * -(-columns // BLOCK) <= chip.processors // 2 else BLOCK


def _suits_wide_tiles(chip: Chip, height: int, tiles: int, columns: int) -> bool:
    """A wide tile takes about 1.5 times as long as a narrow one."""

    def waves(width: int) -> int:
        return -(-tiles * -(-columns // width) // chip.processors)

    return chip.kind == "hopper" and height == BM and 1.5 * waves(BN) < waves(BLOCK)


def _scaled_tile(a: Tensor, height: int, tiles: int, columns: int) -> dict[str, Any]:
    chip = dense_model.chip_of(a.device)
    has_float8 = chip.kind == "hopper" or (a.is_cuda and torch.cuda.get_device_capability(a.device) >= (8, 9))
    return {
        "bm": height,
        # Off Hopper, the four warps of a tile this tall lack the registers for a wider one.
        "bn": 64 if chip.kind == "cuda" and height == 64 else _width(chip, tiles, columns),
        "swap": _swaps(chip, height),
        "operands": tw.float8_e4m3fn if has_float8 else tw.bfloat16,
    }
