"""Finds the inner loop that only accumulates, whose steps can then be shared among blocks."""

from __future__ import annotations

from typing import NamedTuple

from tilewright import ir
from tilewright.ir.ops import OPS
from tilewright.ir.ordering import has_order
from tilewright.ir.signals import has_signals

# For each operation that folds into an accumulator: the fold, and the operands that the accumulator can be.
_FOLDS = {
    "add": ("add", (0, 1)), "sub": ("add", (0,)), "fma": ("add", (2,)), "dot": ("add", (3,)),
    "min": ("min", (0, 1)), "max": ("max", (0, 1)),
}  # fmt: skip


class Accumulation(NamedTuple):
    loop: ir.Op
    folds: list[str]  # "add", "min" or "max", for each value that it carries


def accumulation(grid: ir.Op) -> Accumulation | None:
    """The one loop of a `parallel` loop's body, if each step only folds something into what it carries.

    Nothing may be written until it ends, and no dot may follow it.
    """
    ops = grid.body.ops
    loops = [op for op in ops if op.name == "for" and op.results]
    if len(loops) != 1 or not all(x.host for x in loops[0].operands[:3]) or not _needs_only_host(grid):
        return None
    (loop,), end = loops, ops.index(loops[0]) + 1
    before, after = ([x for op in part for x in op.walk()] for part in (ops[:end], ops[end:]))
    if any(op.name == "shared" or (OPS[op.name].effect == "write" and op.name != "check") for op in before):
        return None
    is_ordered = has_order(after) or has_signals(after)  # its tiles may wait for each other
    if is_ordered or any(op.name == "dot" for op in after) or loop.operands[2].facts.low < 1:
        return None
    partial = _following(loop)
    steering = [
        x for op in loop.body.walk() if op.blocks for x in op.operands[: 3 if op.name == "for" else 1]
    ]
    checked = [x for op in loop.body.walk() if op.name == "check" for x in op.operands]
    if not partial.isdisjoint(steering + checked):
        return None
    folds: list[str] = []
    for arg, last in zip(loop.body.args[1:], loop.body.yields, strict=True):
        # A narrow float is rounded at each step, which other groupings would change too much.
        if len(found := _folds(last, arg, partial)) != 1 or None in found or arg.dtype.itemsize < 4:
            return None
        folds += filter(None, found)
    return Accumulation(loop, folds)


def _needs_only_host(grid: ir.Op) -> bool:
    own = set(grid.defined())
    return all(x in own or x.host or x.type.kind == "tensor" for op in grid.walk() for x in op.inputs())


def _following(loop: ir.Op) -> set[ir.Value]:
    """The values in a loop that depend on what it carries."""
    found, count = set(loop.body.args[1:]), 0
    while count < len(found):
        count = len(found)
        for op in loop.body.walk():
            for result, flows, arg in ir.carried(op) if op.blocks else ():
                found.update([] if found.isdisjoint(flows) else [result, arg or result])
            found.update([] if op.blocks or found.isdisjoint(op.operands) else op.results)
    return found


def _folds(value: ir.Value, source: ir.Value, partial: set[ir.Value]) -> set[str | None]:
    """The folds that lead from `source` to `value`. None stands for any other step."""
    found: set[str | None] = set()
    while value is not source:
        op = value.made_by("if", "for", *_FOLDS)
        if op is None or value.type != source.type:
            return {None}
        if op.blocks:
            flows, arg = next((flows, arg) for result, flows, arg in ir.carried(op) if result is value)
            found |= _folds(flows[1], arg or source, partial)
            value = flows[0]
            continue
        fold, places = _FOLDS[op.name]
        taken = [i for i, x in enumerate(op.operands) if x in partial]
        if len(taken) != 1 or taken[0] not in places:
            return {None}
        found.add(fold)
        value = op.operands[taken[0]]
    return found
