"""Tells the axes that a loop's last step may leave short from those that are whole at every step."""

from __future__ import annotations

from functools import partial

from tilewright import ir
from tilewright.ir.builder import collect_terms
from tilewright.language.context import builder, current

_MAX_DEPTH = 8


def may_fall_short(clipped: ir.Value, other: ir.Value) -> bool:
    """Whether a loop's end may cut one axis, while the other is whole or is carried from an earlier step."""
    context, op = current(), other.made_by("extent")
    carried = op.operands[1] if op and ir.is_const(op.operands[0], 0) else other
    # What a loop carries may well be cut by a span that is the same at each of its steps.
    is_earlier = _is_carried(carried) and context.b.is_inside(clipped.block, carried.block)
    # A whole axis that has once met a clipped one is carried when the loop's body is built again.
    if not (isinstance(other, ir.Const) or is_earlier or context.b.location in context.ragged):
        return False
    if is_ragged := _may_be_ragged(clipped):
        context.ragged.add(context.b.location)
    return is_ragged


def is_shortest_at_ends(clipped: ir.Value, whole: ir.Value) -> bool:
    """Whether an axis that is `whole` at the ends of its loops is so between them too."""
    return isinstance(whole, ir.Const) and clipped.facts.high <= whole.value and _is_concave(clipped)


def _is_concave(x: ir.Value) -> bool:
    """In the loops' variables, where it is positive. A bound that may count from the end is not."""
    if ir.as_value(x).host:
        return True
    if op := x.made_by("extent"):
        return _is_linear(op.operands[0]) and _is_concave(op.operands[1])
    return all(map(_is_concave, op.operands)) if (op := x.made_by("min")) else _is_linear(x)


def _is_linear(x: ir.Value) -> bool:
    if (x := ir.as_value(x)).host or x in current().open_loops:
        return True
    op = x.made_by("add", "sub", "mul")
    if op is None or (op.name == "mul" and not any(ir.as_value(y).host for y in op.operands)):
        return False
    return all(map(_is_linear, op.operands))


def _may_be_ragged(extent: ir.Value) -> bool:
    """It specialises on the arguments that rule it out."""
    if op := extent.made_by("min"):  # of two axes that have met
        return any(_may_be_ragged(ir.as_value(x)) for x in op.operands)
    if (op := extent.made_by("extent")) is None:
        return False
    start, capacity, loops = _unwrapped(op.operands[0]), op.attrs["capacity"], current().open_loops
    stops, unknowns = [stop for _, stop, _ in loops.values()], [x for x in _terms(start) if not x.host]
    # A start that is read from memory is like an index: that it lies inside the tensor is taken on trust.
    is_walked = any(map(_is_carried, unknowns)) or (unknowns and all(x in loops for x in unknowns))
    for end in _alternatives(op.operands[1]):
        length = builder().difference(end, start)
        if length.made_by("extent"):
            if _may_be_ragged(length):
                return True
        elif (end in stops or is_walked) and not _divides(capacity, length):
            return True
    return False


def _unwrapped(bound: ir.Value) -> ir.Value:
    """A slice's bound as it was written, before a negative one was counted from the end."""
    op = bound.made_by("select")
    test = op and op.operands[0].made_by("lt")
    return op.operands[2] if op and test and test.operands == [op.operands[2], ir.Const(0)] else bound


def _is_carried(x: ir.Value) -> bool:
    return x.op is None and not isinstance(x, ir.Const) and x not in current().open_loops


def _terms(x: ir.Value) -> dict[ir.Value, int]:
    collect_terms(x, 1, terms := dict[ir.Value, int]())
    return {term: factor for term, factor in terms.items() if factor}


def _alternatives(x: ir.Value) -> list[ir.Value]:
    x = _unwrapped(x)
    least = x.made_by("min") if not x.host else None
    return [y for operand in least.operands for y in _alternatives(ir.as_value(operand))] if least else [x]


def _divides(n: int, x: ir.Value, depth: int = _MAX_DEPTH) -> bool:
    context, b = current(), builder()
    if x.facts.multiple % n == 0:
        return True
    if x.host:
        return context.decide(b.apply("eq", b.apply("mod", x, n), 0))
    if not depth:
        return False
    divides, rest = partial(_divides, n, depth=depth - 1), ir.as_value(0)
    for term, factor in _terms(x).items():
        if term.facts.multiple * factor % n == 0:
            continue
        if term in context.open_loops:  # it stands for its first value, if each step adds a multiple
            term, _, step = context.open_loops[term]
            if not divides(b.apply("mul", step, factor)):
                return False
        elif not term.host and (op := term.made_by("min", "max", "extent", "mul")):
            enough = any if op.name == "mul" else all
            if op.attrs.get("capacity", 0) % n == 0 and enough(map(divides, op.operands)):
                continue
        rest = b.apply("add", rest, b.apply("mul", term, factor))
    return divides(ir.as_value(rest))
