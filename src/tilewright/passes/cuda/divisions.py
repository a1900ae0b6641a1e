"""Divides tiles of indices by a size, such as a page's, with a reciprocal that the host works out.

A GPU has no integer division. What stands for one takes some 25 instructions, each waiting for the last.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.ir.remaps import RECIPROCAL_BITS
from tilewright.ir.rewrite import replace_ops


def divide_by_reciprocals(kernel: ir.Kernel) -> ir.Kernel:
    chosen = {op for op in kernel.body.walk() if op.name in ("floordiv", "mod") and _gains(op)}
    return replace_ops(kernel, chosen, _multiply)


def _gains(op: ir.Op) -> bool:
    x, divisor = op.operands
    is_size = divisor.host and not isinstance(divisor, ir.Const) and divisor.facts.low > 0
    are_small = all(
        y.dtype.is_integer and y.facts.low >= 0 and y.facts.fits(ir.dtypes.int32) for y in op.operands
    )
    return x.is_tile and is_size and are_small


def _multiply(rewriter: ir.Rewriter, op: ir.Op) -> list[ir.Value]:
    b = rewriter.b
    x, divisor = (b.cast(y, ir.dtypes.int64) for y in rewriter.all(op.operands))
    reciprocal = b.apply("add", b.apply("floordiv", 1 << RECIPROCAL_BITS, divisor), 1)
    high, low = (b.apply("mul", x, b.apply(name, reciprocal, 1 << 32)) for name in ("floordiv", "mod"))
    result = b.apply("shr", b.apply("add", high, b.apply("shr", low, 32)), RECIPROCAL_BITS - 32)
    # The builder cannot see that these fit in 32 bits.
    result.facts = ir.Facts(0, x.facts.high // divisor.facts.low)
    if op.name == "mod":
        (whole := b.apply("mul", result, divisor)).facts = ir.Facts(0, x.facts.high)
        (result := b.apply("sub", x, whole)).facts = op.result.facts
    return [b.cast(result, op.result.dtype)]
