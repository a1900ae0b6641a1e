"""Rounding of sizes."""


def ceil_div(number: int, step: int) -> int:
    return -(-number // step)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def power_of_two(least: int) -> int:
    """The smallest one that is `least` or more."""
    return 1 << (least - 1).bit_length()
