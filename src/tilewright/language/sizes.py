"""Gives sizes that a kernel computes the facts that those of its arguments have."""

from __future__ import annotations

import math

from tilewright import ir
from tilewright.ir.facts import SMALL
from tilewright.language.context import builder, current

_LARGEST_UNIT = 256


def bounded(size: ir.Value) -> ir.Value:
    """`size`, known to be positive and to fit in 32 bits if the arguments make it so."""
    b = builder()
    if not size.host or 1 <= size.facts.low <= size.facts.high <= SMALL:
        return size
    # Clamping will change nothing, but keeps only the divisors that the bounds share.
    unit = math.gcd(size.facts.multiple, _LARGEST_UNIT)
    most = SMALL // unit * unit
    if not current().decide(b.apply("and", b.apply("ge", size, 1), b.apply("le", size, most))):
        return size
    return b.apply("min", b.apply("max", size, unit), most)


def loop_limit(size: ir.Value) -> ir.Value:
    """A product of three sizes might overflow, for all its facts tell, and then so might a span's end."""
    return bounded(size) if size.facts.high >> 62 else size
