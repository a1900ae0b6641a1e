"""Chooses the tiles and the groups of the top-k kernel."""

import math
from typing import Any

from torch import Tensor

import tilewright as tw
from tilewright.ir.integers import power_of_two
from tilewright.kernels import topk as kernels

MAX_WIDTH = 8192  # columns of a tile, which waits in shared memory
MAX_K = MAX_WIDTH // 8  # so that a tile holds k groups of eight
_ELEMENTS = 4096  # of a tile that has several rows
_FEW_ELEMENTS = 1024  # the same, when larger tiles would be too few to fill a GPU
_FEW_TILES = 128
_ROWS_OF_A_LINE, _ROWS_OF_A_SECTOR = 32, 8

_topk_in_8_warps = tw.jit(warps=8)(kernels.topk)


def rows_per_tile(rows: int, width: int) -> int:
    return max((_ELEMENTS if rows * width >= _FEW_TILES * _ELEMENTS else _FEW_ELEMENTS) // width, 1)


def reading_tile(x: Tensor) -> kernels.Shape:
    """If neighbours in memory are in different rows, it takes many rows to read whole cache lines."""
    is_across = x.stride(-1) != 1 and x.stride(-2) == 1
    rows = min(power_of_two(x.shape[-2]), _ROWS_OF_A_LINE) if is_across else 1
    width = min(power_of_two(x.shape[-1]), _ELEMENTS // rows)
    return _ELEMENTS // width, width


def tiling(x: Tensor, k: int) -> dict[str, Any]:
    """The constants of `kernels.topk`. They are powers of two, since each choice is compiled apart."""
    left, max_k, reading = x.shape[-1], power_of_two(k), reading_tile(x)
    together = min(reading[0], _ROWS_OF_A_SECTOR) if x.stride(-1) != 1 else 1
    sizes: list[int] = []
    while left > (MAX_WIDTH if sizes else min(max(MAX_WIDTH // together, 16 * max_k), MAX_WIDTH)):
        # The square root makes the summary as long as the groups that are read again.
        balanced = power_of_two(math.isqrt(left // max_k))
        sizes.append(min(max(balanced, 4), MAX_WIDTH // max_k, _ELEMENTS // reading[0]))
        left = left // sizes[-1] + 1
    width = max(power_of_two(left), 8)
    tile_rows = rows_per_tile(math.prod(x.shape[:-1]), max([width, *(max_k * size for size in sizes)]))
    if not sizes:
        return {"max_k": max_k, "tile": (max(tile_rows, min(together, MAX_WIDTH // width)), width)}
    summary = (reading[0], reading[1] * (2 if max_k >= 32 else 1))
    return {"max_k": max_k, "tile": (tile_rows, width), "sizes": tuple(sizes), "summary_tile": summary}


def select(x: Tensor, values: Tensor | None, indices: Tensor, largest: bool = True) -> None:
    constants = tiling(x, indices.shape[-1])
    # On the way back down a row has one block, which more warps make quicker.
    kernel = _topk_in_8_warps if "sizes" in constants and 32 <= constants["max_k"] <= 256 else kernels.topk
    kernel(x, values, indices, largest=largest, **constants)
