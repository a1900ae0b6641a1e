"""Builds branches and loops around pieces of Python, carrying the variables that they change."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import ir
from tilewright.frontend.evaluation import evaluate
from tilewright.frontend.forms import Fixed, Form, Unusable, join
from tilewright.language.arrays import Array, as_tile, describe
from tilewright.language.context import builder, current, fail
from tilewright.language.loops import SerialLoop

Variables = dict[str, Any]
_MAX_ATTEMPTS = 8


def truth(x: Any) -> ir.Value:
    """A Python value as a condition."""
    if not isinstance(x, Array):
        return ir.Const(evaluate(bool, x), ir.dtypes.bool_)
    b, value = builder(), as_tile(x).value
    if value.type.size > 1:
        fail(
            f"the truth of {describe(x)} is ambiguous",
            hint="Use .any() or .all(), or choose for each element with tw.where, & and |.",
        )
    return ir.as_value(b.cast(b.reshape(value, ()), ir.dtypes.bool_))


Pairing = Callable[[Any, Any], tuple[Sequence[Any], Sequence[Any]]]


def branch(
    condition: ir.Value,
    then: Callable[[], Any],
    otherwise: Callable[[], Any],
    pair: Pairing = lambda a, b: ([a], [b]),
) -> list[Any] | None:
    """Runs one of two functions at run time. `pair` picks from their results the values to merge.

    If no one kernel can hold both sides but the arguments choose between them, it specialises on the
    condition and returns None. The caller then runs only the side that is taken.
    """
    context, location, in_parallel = current(), builder().location, current().in_parallel
    with context.attempt() as withdraw:
        try:
            return _both(condition, then, otherwise, pair)
        except ir.CompileError:
            if not condition.host:
                raise
    withdraw()
    context.b.location, context.in_parallel = location, in_parallel
    context.decide(condition)
    return None


def _both(
    condition: ir.Value, then: Callable[[], Any], otherwise: Callable[[], Any], pair: Pairing
) -> list[Any]:
    context, b = current(), builder()
    location, blocks, outcomes = b.location, [], []
    for holds, build in ((condition, then), (b.apply("not", condition), otherwise)):
        with b.block() as block, context.given(holds):
            outcomes.append(build())
        blocks.append(block)
    b.location = location
    sides = pair(*outcomes)
    forms = [join(values) for values in zip(*sides, strict=True)]
    for form, *offers in zip(forms, *sides, strict=True):
        is_lost = isinstance(form, Fixed) and isinstance(form.value, Unusable)
        if condition.host and is_lost and not any(isinstance(x, Unusable) for x in offers):
            fail("the sides of this branch cannot be merged")
    columns = []
    for block, values in zip(blocks, sides, strict=True):
        with b.inside(block):
            columns.append(_leaves(forms, values))
    pairs, merged = list(zip(*columns, strict=True)), {}
    if any(block.ops for block in blocks):
        # A choice between scalars from outside stays outside, where the host may be able to make it.
        inner = [p for p in dict.fromkeys(pairs) if not all(x.is_scalar and b.is_visible(x) for x in p)]
        blocks[0].yields, blocks[1].yields = [x for x, _ in inner], [y for _, y in inner]
        results = b.add("if", [condition], [x.type for x, _ in inner], blocks).results
        merged = dict(zip(inner, results, strict=True))
    return _rebuild(forms, [merged.get(p) or b.apply("select", condition, *p) for p in pairs])


def _leaves(forms: Sequence[Form], values: Sequence[Any]) -> list[ir.Value]:
    return [
        ir.as_value(leaf) for form, value in zip(forms, values, strict=True) for leaf in form.leaves(value)
    ]


def _rebuild(forms: Sequence[Form], leaves: Sequence[ir.Value]) -> list[Any]:
    remaining = iter(leaves)
    return [form.rebuild(remaining) for form in forms]


def _carry(
    state: Variables,
    head: Callable[[], list[ir.Value]],
    body: Callable[[list[ir.Value], Variables], Variables],
) -> tuple[ir.Block, list[Form], list[ir.Value]]:
    """Builds a loop's body, again and again until the forms of its variables settle."""
    b, location = builder(), builder().location
    seen = [[value] for value in state.values()]
    forms = [join(values, keep_constants=False) for values in seen]
    for _ in range(_MAX_ATTEMPTS):
        b.location = location
        inits, own = _leaves(forms, list(state.values())), head()
        carried = [ir.Value(x.type, name=x.name) for x in inits]
        with current().attempt() as withdraw, b.block(*own, *carried) as block:
            after = body(own, dict(zip(state, _rebuild(forms, carried), strict=True)))
        b.location = location
        ends = [after[name] for name in state]
        seen = [[*values, end] for values, end in zip(seen, ends, strict=True)]
        before, forms = forms, [join(values, keep_constants=False) for values in seen]
        if forms == before:
            with b.inside(block):
                block.yields += _leaves(forms, ends)
            return block, forms, inits
        withdraw()
    fail("the types of this loop's variables change on every iteration")


def serial_loop(
    loop: SerialLoop[Any], state: Variables, body: Callable[[Any, Variables], Variables]
) -> Variables:
    """A `for`. `body` takes an item and the variables, and returns the variables."""
    b, bounds = builder(), (loop.start, loop.stop, loop.step)

    def iteration(own: list[ir.Value], variables: Variables) -> Variables:
        if loop.step.facts.low > 0 and loop.stop.host:
            gap = math.gcd(own[0].facts.multiple, loop.stop.facts.multiple) or 1
            current().ceilings[own[0]] = b.apply("sub", loop.stop, gap)
        with current().counting(own[0], *bounds):
            return body(loop.item(own[0]), variables)

    block, forms, inits = _carry(state, lambda: [b.loop_variable(*bounds)], iteration)
    results = b.add("for", [*bounds, *inits], [x.type for x in inits], [block]).results
    return dict(zip(state, _rebuild(forms, results), strict=True))


def while_loop(
    first: ir.Value, state: Variables, body: Callable[[Variables], tuple[Variables, ir.Value]]
) -> Variables:
    """A `while`. `body` returns the variables, and whether to go on."""
    b = builder()

    def iteration(own: list[ir.Value], variables: Variables) -> Variables:
        with current().given(first):
            after, again = body(variables)
        b.current.yields.append(again)
        return after

    block, forms, inits = _carry(state, list, iteration)
    results = b.add("while", [first, *inits], [x.type for x in inits], [block]).results
    return dict(zip(state, _rebuild(forms, results), strict=True))
