"""Keeps a loop to a few builds, however its number of rows changes from call to call."""

from __future__ import annotations

import functools

import numpy as np

from tilewright.ir.integers import power_of_two, round_up
from tilewright.passes.auto.tiling import Array

MAX_BUILDS = 12  # of one loop, as its rows run from 1 to `MAX_ROWS`
MAX_ROWS = 8192


# Each call with a new size rounds all its measures, of which most have not changed.
@functools.lru_cache(4096)
def rounded(length: int) -> int:
    """Lengths that no tile tells apart, or that differ by a few hundredths, get one choice."""
    if length <= 16:
        return power_of_two(max(length, 1))
    return round_up(length, max(1 << max(length.bit_length() - 7, 0), 16))


def rounded_rows(rows: int) -> int:
    return rounded(rows if rows <= 256 else round_up(rows, 64 if rows <= 2048 else 128))


ROWS = np.array(sorted({rounded_rows(rows) for rows in [*range(1, 16), *range(16, MAX_ROWS + 1, 16)]}))
# Each doubling of the rows counts alike, but for the first few. Round numbers are met far more often.
_WEIGHTS = np.diff(np.log([16, *(ROWS + 16)])) + 0.6 * ((ROWS & -ROWS) / ROWS) ** 2 * np.minimum(ROWS / 16, 1)
# A decoder spends most of its time on very few.
_WEIGHTS *= np.where(ROWS <= 16, 16, np.where(ROWS <= 32, 4, 1))


def menu(times: Array) -> Array:
    """From the estimates for each of `ROWS` and each tiling, the few tilings that lose least over all rows.

    For each of `ROWS` it gives their numbers, the fastest first.
    """
    times = np.minimum(times, 1e30)
    losses = np.minimum(times / times.min(1, keepdims=True) - 1, 1e3)
    losses = _WEIGHTS[:, None] * losses * (1 + 20 * losses)  # one large loss is worse than many small ones
    picks: list[int] = []
    # The first picks are compromises, so each is made again once the others are there.
    for _ in range(2 * MAX_BUILDS):
        picks = picks[1 - MAX_BUILDS :]
        least = losses[:, picks].min(1, keepdims=True, initial=np.inf)
        picks.append(int(np.minimum(losses, least).sum(0).argmin()))
    return np.array(picks, np.int16)[times[:, picks].argsort(1, kind="stable")]
