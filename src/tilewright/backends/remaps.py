"""Where an element of a padded or merged view lies, as C."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright import ir
from tilewright.backends.expressions import times, total

Scalar = Callable[[ir.Value], str]


def digits(merge: ir.Merge, index: str, scalar: Scalar) -> list[str]:
    """An index along a merged axis, split up. 32-bit division is several times as fast."""
    unsigned, signed = ("u32", "int") if merge.size.facts.fits(ir.dtypes.int32) else ("u64", "i64")
    rest, found = f"({unsigned}){index}", []
    for digit in merge.digits[:0:-1]:
        found.append(f"{rest} % ({unsigned}){scalar(digit.places)}")
        rest += f" / ({unsigned}){scalar(digit.places)}"
    return [f"({signed})({text})" for text in [rest, *found[::-1]]]


def resolve(view: ir.View, indices: Sequence[str], scalar: Scalar) -> list[str]:
    """The indices along the view's starts, with the digits of those along merged axes added in."""
    found, rank = list(indices), len(indices) - len(view.remap.merges)
    for axis, merge in reversed(list(enumerate(view.remap.merges, rank))):
        for digit, text in zip(merge.digits, digits(merge, found[axis], scalar), strict=True):
            found[digit.axis] = total([found[digit.axis], times(text, digit.step)])
    return found


def within(fences: Sequence[ir.Fence], indices: Sequence[str], scalar: Scalar) -> list[str]:
    """The conditions for resolved indices not to lie in padding."""
    return [
        condition
        for axis, low, high in fences
        for condition in (f"{indices[axis]} >= {scalar(low)}", f"{indices[axis]} < {scalar(high)}")
    ]
