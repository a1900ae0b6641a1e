"""Puts the cycle counts of a GPU's SMs on one axis.

An SM's counter is exact, but has an origin of its own. The global timer is the same everywhere, but ticks
only every 32 ns to 1 µs. Many readings of both give the counters' rate, and each one's origin.
"""

from __future__ import annotations

import numpy as np

_MIN_TICKS = 4  # on some SM; fewer say too little about the rate


def align(
    launches: np.ndarray, sms: np.ndarray, times: np.ndarray, cycles: np.ndarray
) -> tuple[str, float, np.ndarray]:
    """The axis' unit, how much of it a cycle is, and when each track starts.

    `times` and `cycles` have a row for each track, with the readings at its start and end. Where the timer
    is too coarse for the kernel, the unit is cycles, and each launch begins at once on all SMs.
    """
    if not len(sms):
        return "ns", 1.0, np.zeros(0)
    # A counter may stand still between launches, so each launch finds its origins anew.
    _, groups = np.unique(launches << 16 | sms, return_inverse=True)
    origins = np.full(groups.max() + 1, np.iinfo(np.int64).max)
    np.minimum.at(origins, groups, cycles[:, 0])
    x, y = (cycles - origins[groups, None]).astype(float), (times - times.min()).astype(float)
    mean_x, mean_y = ((np.bincount(groups, v.mean(1)) / np.bincount(groups))[groups] for v in (x, y))
    dx, dy = x - mean_x[:, None], y - mean_y[:, None]
    ticks = np.diff(np.unique(y))
    if len(ticks) and np.abs(dy).max() * 2 >= _MIN_TICKS * min(ticks.min(), 1024) and (dx * dy).sum() > 0:
        rate = float((dx * dy).sum() / (dx * dx).sum())
        starts = mean_y + rate * dx[:, 0]
        return "ns", rate, starts - starts.min()
    lengths = np.zeros(launches.max() + 1)
    np.maximum.at(lengths, launches, x[:, 1])
    return "cycles", 1.0, x[:, 0] + (np.cumsum(lengths) - lengths)[launches]
