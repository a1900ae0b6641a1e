"""Where an element of a padded or merged view lies, as C."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright import ir
from tilewright.backends.expressions import times, total
from tilewright.ir.remaps import RECIPROCAL_BITS

Scalar = Callable[[ir.Value], str]


def digits(merge: ir.Merge, index: str, scalar: Scalar) -> list[str]:
    """An index along a merged axis, split up."""
    is_small = merge.size.facts.fits(ir.dtypes.int32)
    unsigned, signed = ("u32", "int") if is_small else ("u64", "i64")
    rest, found = f"({unsigned}){index}", []
    for digit in merge.digits[:0:-1]:
        places = f"({unsigned}){scalar(digit.places)}"
        quotient = _scaled(rest, scalar(digit.reciprocal)) if is_small else f"({rest} / {places})"
        found.append(f"{rest} - {quotient} * {places}")
        rest = quotient
    return [f"({signed})({text})" for text in [rest, *found[::-1]]] if merge.digits else []


def _scaled(number: str, reciprocal: str) -> str:
    """A quotient by multiplication. Compilers lift that out of a loop's branches, but never a division."""
    high, low = f"(u64)(u32)((u64){reciprocal} >> 32)", f"(u64)(u32){reciprocal}"
    return f"(u32)(({high} * {number} + ({low} * {number} >> 32)) >> {RECIPROCAL_BITS - 32})"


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
