"""Arithmetic on sizes and addresses."""

from collections.abc import Iterable


def ceil_div(number: int, step: int) -> int:
    return -(-number // step)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def power_of_two(least: int) -> int:
    """The smallest one that is `least` or more."""
    return 1 << (least - 1).bit_length()


def merge_overlaps(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Half-open ranges in order, with those that overlap joined and the empty ones dropped."""
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low < merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], high)
        elif low < high:
            merged.append((low, high))
    return merged
