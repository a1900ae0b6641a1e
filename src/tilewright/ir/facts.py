"""What is known of an integer without running the kernel: its bounds, and a number that divides it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ir.dtypes import DType

# Sizes and integer arguments up to this bound are told apart from larger ones. It leaves room to add
# a tile's width, or two of them, and still compute in 32 bits.
SMALL = (1 << 30) - 1


class Facts(NamedTuple):
    low: int
    high: int
    multiple: int = 1  # 0 only for the number 0, which every number divides

    @staticmethod
    def of_type(dtype: DType) -> Facts:
        return Facts(-(1 << 64), 1 << 64) if dtype.is_float else Facts(*dtype.bounds)

    @staticmethod
    def exactly(number: int) -> Facts:
        return Facts(number, number, abs(number))

    def fits(self, dtype: DType) -> bool:
        low, high = dtype.bounds
        return low <= self.low and self.high <= high

    def union(self, other: Facts) -> Facts:
        multiple = math.gcd(self.multiple, other.multiple)
        return Facts(min(self.low, other.low), max(self.high, other.high), multiple)


def induction(start: Facts, stop: Facts, step: Facts) -> Facts:
    """Facts of the variable of `range(start, stop, step)`."""
    low = start.low if step.low > 0 else min(start.low, stop.low + 1)
    high = start.high if step.high < 0 else stop.high - 1 if step.low > 0 else max(start.high, stop.high - 1)
    multiple = math.gcd(start.multiple, step.multiple) or 1
    return Facts(low, max(low, high // multiple * multiple), multiple)


def extent(start: Facts, limit: Facts, capacity: int) -> Facts:
    low, high = (min(max(n, 0), capacity) for n in (limit.low - start.high, limit.high - start.low))
    return Facts(low, high, math.gcd(start.multiple, limit.multiple, capacity))


def infer(name: str, operands: Sequence[Facts], dtype: DType) -> Facts:
    """Facts of an elementwise operation on integers, whose result has type `dtype`."""
    found = _unwrapped(name, operands)
    if found is None:
        return Facts.of_type(dtype)
    if found.fits(dtype):
        return found
    # Wrapping keeps only the powers of two among the divisors.
    return Facts(*dtype.bounds, found.multiple & -found.multiple or 1)


def _unwrapped(name: str, operands: Sequence[Facts]) -> Facts | None:
    a, b = operands[0], operands[-1]
    common = math.gcd(a.multiple, b.multiple)
    match name:
        case "cast" | "broadcast":
            return a
        case "select":
            return operands[1].union(b)
        case "neg":
            return Facts(-a.high, -a.low, a.multiple)
        case "add":
            return Facts(a.low + b.low, a.high + b.high, common)
        case "sub":
            return Facts(a.low - b.high, a.high - b.low, common)
        case "mul":
            corners = [x * y for x in a[:2] for y in b[:2]]
            return Facts(min(corners), max(corners), a.multiple * b.multiple)
        case "min":
            return Facts(min(a.low, b.low), min(a.high, b.high), common)
        case "max":
            return Facts(max(a.low, b.low), max(a.high, b.high), common)
        case "floordiv" if b.low > 0:
            corners = [x // y for x in a[:2] for y in b[:2]]
            exact = b.low == b.high and a.multiple % b.low == 0
            return Facts(min(corners), max(corners), a.multiple // b.low if exact else 1)
        case "floordiv" if b.low == 0:
            return Facts(min(a.low, 0), max(a.high, 0))
        case "mod" if b.low == b.high > 0 and a.multiple % b.low == 0:
            return Facts.exactly(0)
        case "mod" if b.low >= 0:
            high = max(b.high - 1, 0)
            return Facts(0, min(high, a.high) if a.low >= 0 else high, common)
        case "and" if a.low >= 0 or b.low >= 0:
            return Facts(0, min(x.high for x in (a, b) if x.low >= 0))
        case "shr" if b.low >= 0:
            corners = [x >> min(y, 64) for x in a[:2] for y in b[:2]]
            return Facts(min(corners), max(corners))
        case "shr" if a.low >= 0:
            return Facts(0, a.high)
        case "lt" | "le" | "gt" | "ge":
            a, b = (a, b) if name[0] == "l" else (b, a)
            strict = int(name[1] == "t")
            return Facts(int(a.high + strict <= b.low), int(a.low + strict <= b.high))
        case "eq" | "ne" if a.high < b.low or b.high < a.low:
            return Facts.exactly(int(name == "ne"))
    return None
