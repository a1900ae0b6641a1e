"""Gives equal indices into one tensor one name, so that the loads that have them can share a buffer.

The builder merges equal arithmetic, but not loads: `x[rows[m], k]`, written twice, reads `rows` twice.
"""

from __future__ import annotations

from collections.abc import Hashable

from tilewright import ir
from tilewright.ir.ops import is_pure
from tilewright.passes.analysis.aliasing import groups_touched


def share_indices(kernel: ir.Kernel) -> ir.Kernel:
    earlier: dict[ir.Op, list[ir.Value]] = {}
    for loop in (op for op in kernel.body.walk() if op.name == "parallel"):
        if any(op.name == "dot" for op in loop.walk()):
            _find(loop.body, _numbers(loop), {}, earlier)

    def load(rewriter: ir.Rewriter, op: ir.Op) -> list[ir.Value]:
        b, view = rewriter.b, op.operands[0].definition
        renamed = b.emit("view", rewriter.all(earlier[op]), view.result.type, **view.attrs)
        return [b.emit("load", [renamed], op.result.type, **op.attrs)]

    return ir.replace_ops(kernel, earlier, load)


def _numbers(loop: ir.Op) -> dict[ir.Value, ir.Value]:
    """For each value, the first that is computed alike from memory that the loop does not write."""
    written = groups_touched([loop], written=True)
    firsts: dict[Hashable, ir.Value] = {}
    numbers: dict[ir.Value, ir.Value] = {}
    for op in loop.body.walk():
        reads_tensor = op.name == "load" and not ir.View.of(op.operands[0]).is_shared
        is_constant = reads_tensor and not groups_touched([op]) & written
        if is_constant or (is_pure(op.name) and len(op.results) == 1):
            key = op.name, op.result.type, *op.attrs.items(), *(numbers.get(x, x) for x in op.operands)
            numbers[op.result] = firsts.setdefault(key, op.result)
    return numbers


def _find(
    block: ir.Block,
    numbers: dict[ir.Value, ir.Value],
    named: dict[tuple[ir.Value, ir.Value], ir.Value],
    earlier: dict[ir.Op, list[ir.Value]],
) -> None:
    """Notes the view operands that each load of a matrix can take from those before it in its scope."""
    for op in block.ops:
        if op.name == "load" and sum(size > 1 for size in op.result.shape) > 1:
            own = op.operands[0].definition.operands
            if (found := [named.setdefault((own[0], numbers.get(x, x)), x) for x in own]) != own:
                earlier[op] = found
        for inner in op.blocks:
            _find(inner, numbers, dict(named), earlier)
