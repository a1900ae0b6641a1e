"""Gives sizes that a kernel computes the facts that those of its arguments have."""

from __future__ import annotations

import math
from functools import partial, reduce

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


def learn_alignment(size: ir.Value, unit: int) -> None:
    """Specialises the kernel on whether a host size is a multiple of `unit`. If so, its facts then say it."""
    b = builder()
    if size.facts.multiple % unit and current().decide(b.apply("eq", b.apply("mod", size, unit), 0)):
        size.facts = size.facts._replace(multiple=math.lcm(unit, size.facts.multiple))


def loop_limit(size: ir.Value) -> ir.Value:
    """A product of three sizes might overflow, for all its facts tell, and then so might a span's end."""
    return bounded(size) if size.facts.high >> 62 else size


def learn_row_alignment(view: ir.View) -> None:
    """Rows that do not lie on 16 bytes may lie on 8 or 4, and cp.async can then still copy them.

    The kernel is specialised on that only here, where such a copy is in question.
    """
    b, itemsize = builder(), view.base.dtype.itemsize
    if view.is_shared or view.base.definition.attrs["alignment"] < 16:
        return
    strides = [x for x in ir.strides_of(view.base) if x.made_by("param") and x.facts.low < x.facts.high]
    for nbytes in (8, 4):
        count = max(nbytes // itemsize, 1)
        unknown = [x for x in strides if x.facts.multiple % count]
        rests = [b.apply("mod", x, count) for x in unknown]
        if not unknown or current().decide(b.apply("eq", reduce(partial(b.apply, "or"), rests), 0)):
            for x in unknown:
                x.facts = x.facts._replace(multiple=count)
            return
