"""Makes an operand that is cut out of a loaded tile a load of its own, which an MMA can read in its stage.

kv = cache[n, :].copy()                 kv = cache[n, :].copy()
acc += p @ kv[:, :512]           ->     acc += p @ cache[n, :512]

If the whole tile is still needed, the scheduler gives both loads one buffer.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright import ir
from tilewright.passes.analysis.aliasing import groups_touched
from tilewright.passes.plain.simplify import simplify


def load_sliced_operands(kernel: ir.Kernel) -> ir.Kernel:
    users, chosen = ir.users_of(kernel.body), set[ir.Op]()
    for grid in (op for op in kernel.body.walk() if op.name == "parallel"):
        slices = [op for op in grid.walk() if op.name == "slice" and _is_operand(op.result, users)]
        written = groups_touched([grid], written=True) if slices else set()
        chosen.update(op for op in slices if _can_load(op, written))
    return simplify(ir.replace_ops(kernel, chosen, _load)) if chosen else kernel


def _is_operand(x: ir.Value, users: Mapping[ir.Value, Sequence[ir.Op]]) -> bool:
    return any(
        (op.name == "dot" and x in op.operands[:2])
        or (op.name == "transpose" and _is_operand(op.result, users))
        for op in users[x]
    )


def _cut_axes(op: ir.Op) -> list[int]:
    return [axis for axis, size in enumerate(op.result.shape) if size < op.operands[0].shape[axis]]


def _can_load(op: ir.Op, written: set[int]) -> bool:
    if not (load := op.operands[0].made_by("load")) or load.result.block is not op.result.block:
        return False
    view = ir.View.of(load.operands[0])
    if view.is_shared or view.remap or groups_touched([load]) & written:
        return False
    is_indexed = [any(x.shape and x.shape[axis] > 1 for x in view.starts) for axis in _cut_axes(op)]
    return not any(is_indexed) and all(map(view.is_full, _cut_axes(op)))


def _load(rewriter: ir.Rewriter, op: ir.Op) -> list[ir.Value]:
    b, view = rewriter.b, ir.View.of(rewriter[op.operands[0].definition.operands[0]])
    starts, extents = list(view.starts), list(view.extents)
    for axis in _cut_axes(op):
        (base, step), extents[axis] = view.axes[axis], ir.Const(op.result.shape[axis])
        if base is not None:
            starts[base] = b.apply("add", starts[base], op.attrs["starts"][axis] * step)
    return [b.load(replace(view, starts=tuple(starts), shape=op.result.shape, extents=tuple(extents)))]
