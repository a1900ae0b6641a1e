"""Which arguments share memory. A kernel is specialised on that, so it may reorder all other accesses."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from tilewright.runtime.arguments import Array

Pair = tuple[int, int]
AliasedPairs = tuple[Pair, ...]
AliasRange = tuple[int, int, int, int]  # arrays i and j overlap if low < pointer j - pointer i < high


def alias_ranges(arrays: Sequence[Array], written: Collection[int]) -> list[AliasRange]:
    """For each pair of which one is written, the distances at which the ranges of their addresses meet."""
    found, written = [], set(written)
    for j, (other_low, other_high) in enumerate(x.reach for x in arrays):
        for i, (low, high) in enumerate(x.reach for x in arrays[:j]):
            if high and other_high and (i in written or j in written):
                found.append((i, j, low - other_high, high - other_low))
    return found


def aliased_pairs(
    pointers: Sequence[int], reaches: Sequence[tuple[int, int]], written: Collection[int]
) -> AliasedPairs:
    """Those of the pairs that do meet. It sorts the ranges, since lists may bring a thousand arrays."""
    ranges = [
        (p + low, p + high, i)
        for i, (p, (low, high)) in enumerate(zip(pointers, reaches, strict=True))
        if high
    ]
    found: list[Pair] = []
    earlier: list[tuple[int, int]] = []  # the ends and numbers of ranges that may still be open
    furthest = -math.inf
    for start, end, j in sorted(ranges):
        earlier = [pair for pair in earlier if start < pair[0]] if start < furthest else []
        if earlier:
            found += [(min(i, j), max(i, j)) for _, i in earlier if i in written or j in written]
        earlier.append((end, j))
        furthest = max(furthest, end)
    return tuple(sorted(found))


def groups(count: int, aliased: AliasedPairs) -> list[int]:
    """For each array, the lowest index among those that a chain of overlaps joins it to."""
    joined = list(range(count))
    for i, j in aliased:
        low, high = sorted((joined[i], joined[j]))
        joined = [low if group == high else group for group in joined]
    return joined
