"""Computes a float32 `exp` as an `exp2` where its argument comes from narrower floats.

That takes three instructions in place of eight. It errs as if the argument had been rounded to float32 once
more, which is nothing beside the rounding that it has had. The hardware's `exp2` flushes subnormal results,
so it computes the result's square root, which is subnormal only where the result is 0.
"""

from __future__ import annotations

import math

from tilewright import ir


def lower_exp(kernel: ir.Kernel) -> ir.Kernel:
    exps = [op for op in kernel.body.walk() if op.name == "exp" and op.result.dtype is ir.dtypes.float32]
    coarse = _from_narrow_floats(kernel) if exps else set()
    return ir.replace_ops(kernel, {op for op in exps if op.operands[0] in coarse}, _by_exp2)


def _from_narrow_floats(kernel: ir.Kernel) -> set[ir.Value]:
    """Narrow floats, and the floats that are computed from them in the same step of any loop."""
    found: set[ir.Value] = set()

    def visit(block: ir.Block) -> None:
        for op in block.ops:
            for inner in op.blocks:
                visit(inner)
            slots = ir.carried(op) if op.blocks else ((x, op.operands, None) for x in op.results)
            for result, sources, _ in slots:
                if result.dtype.is_narrow_float or (result.dtype.is_float and found.intersection(sources)):
                    found.add(result)

    visit(kernel.body)
    return found


def _by_exp2(rewriter: ir.Rewriter, exp: ir.Op) -> list[ir.Value]:
    b, factor = rewriter.b, ir.constant(math.log2(math.e) / 2, ir.dtypes.float32)
    root = b.apply("exp2_ftz", b.apply("mul", rewriter[exp.operands[0]], factor))
    return [b.apply("mul", root, root)]
