"""What a span, a slice or an integer selects from one axis, by Python's rules."""

from __future__ import annotations

import itertools
import math

from tilewright import ir
from tilewright.ir.builder import collect_terms
from tilewright.language.arrays import Dimension, as_index, constant_int
from tilewright.language.context import LARGEST_CAPACITY, builder, current, fail
from tilewright.language.loops import Span
from tilewright.language.sizes import learn_alignment

Cut = tuple[ir.Value, Dimension]  # where along the old axis the new one starts, and the new one
_WIDEST_VECTOR = 16  # in elements


def position(index: ir.Value, size: ir.Value, name: str) -> ir.Value:
    """An integer, or each integer of a tile, counted from the start of an axis of `size`."""
    context, b = current(), builder()
    if index.is_scalar and not _is_covered(index, size):
        inside = b.apply("and", b.apply("lt", index, size), b.apply("ge", index, b.apply("neg", size)))
        context.demand(inside, "index ", index, f" is out of bounds for an axis of {name} with size ", size)
    return from_start(index, size)


def from_start(index: ir.Value, size: ir.Value) -> ir.Value:
    if index.facts.low >= 0:
        return index
    b = builder()
    return b.apply("select", b.apply("lt", index, 0), b.apply("add", index, size), index)


def _is_covered(index: ir.Value, size: ir.Value) -> bool:
    """Whether `index` is the variable of a loop that stays within an axis of `size`."""
    context = current()
    limit, step = context.ranges.get(index, (None, 0))
    return (
        limit is not None and step == 1 and size.host and context.decide(builder().apply("le", limit, size))
    )


def cut(dimension: Dimension, key: Span | slice) -> Cut:
    b, size = builder(), ir.as_value(dimension.extent)
    if isinstance(key, Span):
        if key.capacity == 1 and ir.is_const(key.extent, 1) and _is_covered(key.first, size):
            return key.first, Dimension(dimension.axis, key.extent, 1)
        return _forward(dimension, key.first, b.apply("add", key.first, key.extent), key.capacity)
    step = 1 if key.step is None else constant_int(key.step, "the step of a slice")
    start, stop = (None if x is None else as_index(x, "a slice bound") for x in (key.start, key.stop))
    if step == 0:
        fail("the step of a slice must not be zero")
    if step < 0:
        first, unit = _backward(dimension, start, stop)
    elif start is None and stop is None:
        first, unit = ir.Const(0), dimension
    elif isinstance(start, ir.Const) and start.value < 0 and stop is None and dimension.capacity:
        first, unit = _last(dimension, min(-start.value, dimension.capacity))
    elif ir.is_const(start or ir.Const(0), 0) and stop and ir.is_const(stop, 1) and _is_span(size):
        first, unit = ir.Const(0), Dimension(dimension.axis, ir.Const(1), 1)
    else:
        first, unit = _forward(dimension, start or ir.Const(0), stop or size, None)
    if step == 1:
        return first, unit
    capacity = unit.capacity and -(-unit.capacity // abs(step))
    extent = b.ceil_div(unit.extent, abs(step))
    if capacity and abs(step) > 1:
        extent = b.extent(0, extent, capacity)
    return first, Dimension(ir.Axis(unit.axis.base, unit.axis.step * step), extent, capacity)


def _last(dimension: Dimension, count: int) -> Cut:
    """`[-count:]`, which needs room for only that many, however the axis is clipped."""
    b, size = builder(), ir.as_value(dimension.extent)
    extent = ir.Const(1) if count == 1 and _is_span(size) else b.extent(0, size, count)
    return b.apply("max", b.apply("sub", size, count), 0), Dimension(dimension.axis, extent, count)


def _is_span(size: ir.Value) -> bool:
    """Whether this is the length of a loop's span, which is never empty."""
    clipped = size.made_by("extent")
    return bool(clipped and current().ranges.get(clipped.operands[0], (None, 0))[0] == clipped.operands[1])


def _wrapped(bound: ir.Value, size: ir.Value, least: int) -> ir.Value:
    b = builder()
    return b.apply(
        "select", b.apply("lt", bound, 0), b.apply("max", b.apply("add", bound, size), least), bound
    )


def _bounded(length: ir.Value, dimension: Dimension, skipped: int = 0) -> int | None:
    """The capacity for `length` elements of an axis, if the facts give one."""
    bounds = [length.facts.high] if length.facts.high <= LARGEST_CAPACITY else []
    if dimension.capacity is not None:
        bounds.append(dimension.capacity - skipped)
    elif isinstance(size := ir.as_value(dimension.extent), ir.Const) and not length.made_by("extent"):
        bounds += [size.value - skipped] if size.value <= LARGEST_CAPACITY else []
    return max(min(bounds), 1) if bounds else None


def _forward(dimension: Dimension, start: ir.Value, stop: ir.Value, capacity: int | None) -> Cut:
    context, b, size = current(), builder(), ir.as_value(dimension.extent)
    length = b.difference(stop, start)
    if not isinstance(length, ir.Const):  # dividing only one bound termwise would hide what cancels
        length = b.difference(_divided_termwise(stop), _divided_termwise(start))
    # A slice that keeps its direction can only get shorter when a bound wraps around.
    keeps_direction = length.facts.low >= 0 or stop.facts.low >= 0
    first, last = _wrapped(start, size, 0), _wrapped(stop, size, 0)
    wraps = first != start or last != stop
    if wraps and (not keeps_direction or length.facts.high > LARGEST_CAPACITY or start.facts.high < 0):
        length = b.difference(last, first)
    capacity = capacity or _bounded(length, dimension, max(first.facts.low, 0))
    clipped = length.made_by("extent")

    if wraps:
        limit = b.apply("min", last, size)
    elif clipped and size.host and (end := _host_end(start, clipped)):
        if context.decide(b.apply("le", end, size)):
            return first, Dimension(dimension.axis, length, capacity)
        limit = size
    elif stop.host and size.host:
        limit = stop if context.decide(b.apply("le", stop, size)) else size
    elif isinstance(length, ir.Const) and capacity is not None and length.value >= capacity:
        if size.host and (end := context.greatest(stop)) and context.decide(b.apply("le", end, size)):
            return first, Dimension(dimension.axis, ir.Const(capacity), capacity)
        limit = size
    else:
        limit = b.apply("min", stop, size)
    if capacity is not None:
        return first, Dimension(dimension.axis, b.extent(first, limit, capacity), capacity)
    extent, asked = b.apply("max", b.difference(limit, first), 0), _multiplied_out(stop, start)
    return first, Dimension(dimension.axis, extent, None, asked if asked.host else None)


def _multiplied_out(stop: ir.Value, start: ir.Value) -> ir.Value:
    """`stop - start`, with products of sums expanded, so that `(h + 1) * G - h * G` is `G`."""
    b, terms, products = builder(), dict[ir.Value, int](), dict[frozenset[ir.Value], tuple[ir.Value, int]]()
    collect_terms(stop, 1, terms)
    collect_terms(start, -1, terms)
    for term, factor in terms.items():
        sides: list[dict[ir.Value, int]] = [{}, {}]
        product = term.made_by("mul")
        for side, operand in zip(sides, product.operands if product else (term, ir.Const(1)), strict=True):
            collect_terms(operand, 1, side)
        for (x, i), (y, j) in itertools.product(*(side.items() for side in sides)):
            value, count = products.get(key := frozenset((x, y)), (b.apply("mul", x, y), 0))
            products[key] = value, count + factor * i * j
    total: ir.Value = ir.Const(0)
    for value, count in products.values():
        total = b.apply("add", total, b.apply("mul", value, count))
    return ir.as_value(total)


def _divided_termwise(bound: ir.Value) -> ir.Value:
    """`(a + b) // n` as `a // n + b // n` if n divides `a`, so that `k.stop // 2 - k.start // 2` cancels."""
    b, quotient = builder(), bound.made_by("floordiv")
    total = quotient.operands[0].made_by("add") if quotient else None
    if not quotient or not total or total.result.facts[:2] == bound.dtype.bounds:
        return bound
    divisor = quotient.operands[1]
    if not isinstance(divisor, ir.Const) or divisor.value < 1:
        return bound
    if all(term.facts.multiple % divisor.value for term in total.operands):
        return bound
    return b.apply("add", *(b.apply("floordiv", term, divisor) for term in total.operands))


def share_alignment(extent: ir.Value, size: ir.Value) -> None:
    """A size that spans run to is known to be aligned only if its own tensor is contiguous along it.

    Where it cuts an axis of `size` that is, the kernel is specialised on its alignment too.
    """
    clipped = ir.as_value(extent).made_by("extent")
    if clipped and clipped.operands[1].host and not isinstance(size, ir.Const):
        learn_alignment(clipped.operands[1], math.gcd(size.facts.multiple, _WIDEST_VECTOR))


def _host_end(start: ir.Value, clipped: ir.Op) -> ir.Value | None:
    """Where the last of the spans ends that have this start and extent, if the arguments tell."""
    origin, limit = clipped.operands
    end = builder().apply("add", limit, builder().difference(start, origin))
    return end if end.host else None


def _backward(dimension: Dimension, start: ir.Value | None, stop: ir.Value | None) -> Cut:
    b, size = builder(), dimension.extent
    top = b.apply("sub", size, 1)
    first = top if start is None else b.apply("min", _wrapped(start, size, -1), top)
    last = ir.Const(-1) if stop is None else b.apply("min", _wrapped(stop, size, -1), top)
    length = b.apply("max", b.difference(first, last), 0)
    if start is None and stop is None:
        return first, dimension
    plain = start is not None and stop is not None and start.facts.low >= 0 and stop.facts.low >= -1
    capacity = _bounded(b.difference(start, stop) if plain and start and stop else length, dimension)
    return first, Dimension(dimension.axis, b.extent(0, length, capacity) if capacity else length, capacity)
