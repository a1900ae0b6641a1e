"""Chooses the sparse GEMM's tile, by the bytes that an SM has to move."""

from typing import Any

from tilewright.ir.integers import ceil_div
from tilewright.passes import Chip

_NARROW_TILES = [(128, 128), (128, 64), (64, 64), (128, 32), (64, 32), (128, 16), (64, 16)]
# By the operands' width. FP8 needs registers for two sums of each element.
_TILES = {
    2: [(128, 256), (256, 192), *_NARROW_TILES],
    1: [(128, 192), (128, 208), (128, 224), *_NARROW_TILES],
}
_MAX_STAGES = 8
_SHARED_RATE, _FETCH_RATE = 128, 48  # bytes in a cycle
_LONGEST_8_BIT_SUM = 512  # of K


def _cycles(bm: int, bn: int) -> float:
    """For 64 bytes of K. Shared memory takes the operands in, and gives all of b for each 64 rows."""
    fetched = 32 * bm + 64 * bn
    return max((fetched + 32 * bm + bm * bn) / _SHARED_RATE, fetched / _FETCH_RATE / (1 + (bn >= 128)))


def for_hopper(M: int, N: int, K: int, itemsize: int, out_itemsize: int, chip: Chip) -> dict[str, Any]:
    def time(tile: tuple[int, int]) -> float:
        return ceil_div(ceil_div(M, tile[0]) * ceil_div(N, tile[1]), chip.num_sms) * _cycles(*tile)

    bm, bn = min(_TILES[itemsize], key=time)
    # A narrow tile's MMAs are short, so it takes longer steps to keep the waits between them rare.
    bk = (128 if bn >= 128 else 256 if bm > 64 or bn > 32 else 512) // itemsize
    stage = (bm // 2 + bn) * bk * itemsize + bm * bk // 8
    row = bn * out_itemsize
    staging = bm * (min(row, 128) + (row % 128 if row > 128 else 0))
    # Steps that are taken together pad K, which is worth a sixteenth at most.
    together = [n for n in (2, 4) if n * bk <= _LONGEST_8_BIT_SUM and -ceil_div(K, bk) % n * bk <= K // 16]
    return {
        "tile": (bm, bn, bk),
        "stages": min((chip.buffer_bytes - staging) // stage, _MAX_STAGES),
        "steps": max(together, default=1) if itemsize == 1 else 1,
        "cluster": 2 if bn >= 128 and bm < M else 1,
    }


def for_ampere(M: int, N: int, chip: Chip) -> dict[str, Any]:
    """Tall tiles, since b costs twice what the kept values do; and small ones if those would be too few."""
    is_large = N > 32 and ceil_div(M, 256) * ceil_div(N, 64) >= chip.num_sms
    return {"tile": (256, 64, 64) if is_large else (64, 32, 128)}
