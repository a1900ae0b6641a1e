"""An accumulator that is kept in several parts, by threads or by blocks, and folded at the end.

A sum that starts at -0.0 stays so until something is added to it. A reduction starts at 0.0, and would lose
that sign, so unless the accumulator is known to start at 0.0 the parts keep it themselves.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.ir import dtypes, scalars
from tilewright.ir.builder import is_positive_zero


def _keeps_sign(kind: str, first: ir.Value) -> bool:
    return kind == "add" and first.dtype.is_float and not is_positive_zero(first)


def empty_part(kind: str, dtype: ir.DType, first: ir.Value) -> ir.Const:
    """What each part starts from, if the accumulator's own first value is `first`."""
    return ir.Const(-0.0 if _keeps_sign(kind, first) else scalars.identity(kind, dtype), dtype)


def reduced(b: ir.Builder, x: ir.Value, kind: str, axis: int, extent: ir.Value | None = None) -> ir.Value:
    if x.shape[axis] == 1:
        return x
    type = ir.tile_type(x.dtype, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    return b.emit("reduce", [x, extent or x.shape[axis]], type, kind=kind, axis=axis)


def fold_parts(
    b: ir.Builder, parts: ir.Value, kind: str, first: ir.Value, axis: int, extent: ir.Value | None = None
) -> ir.Value:
    total = reduced(b, parts, kind, axis, extent)
    if total is parts or not _keeps_sign(kind, first):
        return total
    # The bits of -0.0 are those of the least integer.
    integer = dtypes.DTYPES[f"int{8 * parts.dtype.itemsize}"]
    bits = b.emit("bitcast", [parts], ir.tile_type(integer, parts.shape))
    are_empty = b.apply("eq", reduced(b, bits, "max", axis, extent), ir.Const(integer.bounds[0], integer))
    return b.apply("select", are_empty, ir.Const(-0.0, parts.dtype), total)
