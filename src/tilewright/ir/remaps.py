"""What a view may do besides walking its array's axes: merge several into one, and reach past an edge."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.ir.nodes import Value

RECIPROCAL_BITS = 62


class Digit(NamedTuple):
    """One of the axes that were merged. It takes some `places` along `axis`, `step` apart."""

    axis: int
    step: int
    places: Value
    reciprocal: Value  # `2**RECIPROCAL_BITS // places + 1`, by which a 32-bit index is divided
    spare: int | None  # if known: how much longer `axis` is than from the first place to the last


class Merge(NamedTuple):
    """An axis of `size` whose index is a mixed-radix number, with the highest digit first."""

    size: Value
    digits: tuple[Digit, ...]


class Fence(NamedTuple):
    """Elements whose index along `axis` is not in `range(low, high)` are not touched, and read as zero."""

    axis: int
    low: Value
    high: Value


@dataclass(frozen=True, slots=True)
class Remap:
    """Each merge is one more axis, numbered after the array's own, on which a view may start and move.

    From the last merge to the first, an element's index along it is split into digits, which add to its
    indices along earlier axes. Fences apply to the sums. A merge with no digits moves nothing,
    so a fence on it is a mask. A view with any other fence is never written.
    """

    merges: tuple[Merge, ...] = ()
    fences: tuple[Fence, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.merges or self.fences)

    @property
    def operands(self) -> list[Value]:
        merged: list[Value] = []
        for size, digits in self.merges:
            merged += [size, *(x for digit in digits for x in (digit.places, digit.reciprocal))]
        return merged + [x for fence in self.fences for x in (fence.low, fence.high)]

    @property
    def attrs(self) -> dict[str, Any]:
        merges = tuple(tuple((d.axis, d.step, d.spare) for d in merge.digits) for merge in self.merges)
        return {"merges": merges, "fences": tuple(fence.axis for fence in self.fences)} if self else {}

    @staticmethod
    def of(operands: Iterable[Value], attrs: dict[str, Any]) -> Remap:
        rest = iter(operands)
        merges = [
            Merge(
                next(rest), tuple(Digit(a, step, next(rest), next(rest), spare) for a, step, spare in digits)
            )
            for digits in attrs.get("merges", ())
        ]
        fences = [Fence(axis, next(rest), next(rest)) for axis in attrs.get("fences", ())]
        return Remap(tuple(merges), tuple(fences))

    @property
    def has_digits(self) -> bool:
        return any(merge.digits for merge in self.merges)

    def fences_on(self, axis: int | None) -> list[Fence]:
        return [fence for fence in self.fences if fence.axis == axis]
