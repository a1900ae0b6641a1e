"""Which arguments share memory. A kernel is specialised on that, so it may reorder all other accesses."""

from __future__ import annotations

from collections.abc import Container, Sequence

from tilewright.runtime.arguments import Array

Pair = tuple[int, int]
AliasedPairs = tuple[Pair, ...]
AliasRange = tuple[int, int, int, int]  # arrays i and j overlap if low < pointer j - pointer i < high


def pairs_at_risk(count: int, written: Container[int]) -> list[Pair]:
    return [(i, j) for j in range(count) for i in range(j) if i in written or j in written]


def alias_ranges(arrays: Sequence[Array], pairs: Sequence[Pair]) -> list[AliasRange]:
    """For each pair, the distances at which the ranges of their addresses meet."""
    found = []
    for i, j in pairs:
        (low, high), (other_low, other_high) = arrays[i].spec.reach, arrays[j].spec.reach
        if high and other_high:
            found.append((i, j, low - other_high, high - other_low))
    return found


def aliased_pairs(ranges: Sequence[AliasRange], pointers: Sequence[int]) -> AliasedPairs:
    found: AliasedPairs = ()
    for i, j, low, high in ranges:
        if low < pointers[j] - pointers[i] < high:
            found += ((i, j),)
    return found


def groups(count: int, aliased: AliasedPairs) -> list[int]:
    """For each array, the lowest index among those that a chain of overlaps joins it to."""
    joined = list(range(count))
    for i, j in aliased:
        low, high = sorted((joined[i], joined[j]))
        joined = [low if group == high else group for group in joined]
    return joined
