"""Whether a loop goes on, for passes that look a step ahead or work before it."""

from __future__ import annotations

from tilewright import ir


def has_direction(loop: ir.Op) -> bool:
    """Whether the loop is a `while`, or a `for` whose step has a known sign."""
    return loop.name == "while" or not loop.operands[2].facts.low <= 0 <= loop.operands[2].facts.high


def in_range(b: ir.Builder, position: ir.Value, stop: ir.Value, step: ir.Value) -> ir.Value:
    """Whether a `for` that has a direction has not yet ended at `position`."""
    return b.apply("lt" if step.facts.low > 0 else "gt", position, stop)


def narrowed(b: ir.Builder, position: ir.Value, loop: ir.Op) -> ir.Value:
    """A position that a `for` will reach, known to fit in 32 bits if its variable does."""
    low, high, _ = facts = loop.body.args[0].facts
    if position.facts.fits(ir.dtypes.int32) or not facts.fits(ir.dtypes.int32):
        return position
    return b.apply("max", b.apply("min", position, high), low)


def may_go_on(loop: ir.Op) -> ir.Value:
    """Of a `while`: whether loads can be made for its next step."""
    condition, kind = loop.body.yields[0], loop.attrs.get("speculative")
    if kind == "endless":
        return ir.Const(True, ir.dtypes.bool_)
    return both.operands[0] if kind and (both := condition.made_by("and")) else condition
