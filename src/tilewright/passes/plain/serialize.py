"""Runs a `parallel` loop whose atomics acquire or release in one block, iteration after iteration.

Metal's atomics order nothing between threadgroups, and one threadgroup may never run while another waits.
"""

from __future__ import annotations

from contextlib import ExitStack

from tilewright import ir
from tilewright.ir.ordering import has_order
from tilewright.ir.rewrite import replace_ops
from tilewright.passes.remarks import Miss, Remark, remark

_RELAXED = Miss(
    "Metal's atomics cannot acquire or release between threadgroups.",
    "Hand the data over from one tw.parallel loop to the next.",
)


def serialize_ordered(kernel: ir.Kernel) -> tuple[ir.Kernel, list[Remark]]:
    grids = [op for op in kernel.body.walk() if op.name == "parallel" and has_order([op])]
    remarks = [remark(op.location, "launch", "serial", "runs in one threadgroup", _RELAXED) for op in grids]
    return replace_ops(kernel, grids, _in_one_block), remarks


def _in_one_block(rewriter: ir.Rewriter, grid: ir.Op) -> list[ir.Value]:
    b, ranges = rewriter.b, zip(rewriter.all(grid.operands), grid.attrs["steps"], strict=True)
    with b.block(b.loop_variable(0, 1, 1)) as body, ExitStack() as nest:
        rewriter.bind(grid.body.args, [nest.enter_context(b.loop(0, size, step)) for size, step in ranges])
        rewriter.visit_all(grid.body.ops)
    b.location = grid.location
    b.add("parallel", [ir.Const(1)], [], [body], steps=(1,))
    return []
