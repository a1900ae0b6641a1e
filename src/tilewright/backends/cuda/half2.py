"""Additions and multiplications of 16-bit floats, two to an instruction.

The IR widens their operands to float32 and rounds the result, which comes to the same as rounding once.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.backends.cuda import fast_dequant
from tilewright.backends.cuda.fast_dequant import ONES
from tilewright.backends.expressions import C_TYPES, bare
from tilewright.backends.simt.role import Reader, Role
from tilewright.ir.scalars import convert
from tilewright.passes.layout.register_layouts import Layout

_SIGNS = 0x80008000
_MAX_OPS = 64  # in one expression, which spells out an operand at each of its uses


def arithmetic(role: Role, value: ir.Value, layout: Layout, budget: int = _MAX_OPS) -> Reader | None:
    """Reads the words of a tile that one such operation makes of tiles of its own type; else None."""
    if not budget:
        return None
    if value.dtype in ONES and (inner := _before_reshape(role, value, layout)):
        return arithmetic(role, inner, role.layouts[inner], budget - 1)
    rounding = value.made_by("cast") if value.dtype in ONES else None
    if rounding and (whole := fast_dequant.words(role, value, value.dtype, layout)):
        return whole
    op = rounding.operands[0].made_by("add", "sub", "mul", "fma_odd") if rounding else None
    if op is None or op.result.dtype is not ir.dtypes.float32:
        return None
    if op.name in ("add", "sub") and isinstance(term := op.operands[1], ir.Const):
        shift = -term.value if op.name == "sub" else term.value
        if whole := fast_dequant.words(role, op.operands[0], value.dtype, layout, shift):
            return whole
    share = (budget - 1) // max(sum(x.is_tile for x in op.operands), 1)
    readers = [read for x in op.operands if (read := _narrow(role, x, value.dtype, layout, share))]
    if len(readers) < len(op.operands):
        return None
    fma, one, (a, b) = f"fma_{C_TYPES[value.dtype]}x2", ONES[value.dtype], readers[:2]
    if op.name == "fma_odd":
        return lambda i: f"{fma}({a(i)}, {b(i)}, {readers[2](i)})"
    if op.name == "mul":
        return lambda i: f"{fma}({a(i)}, {b(i)}, {_SIGNS:#x})"  # adding -0 keeps the sign of a zero
    return lambda i: f"{fma}({b(i)}, {one | _SIGNS * (op.name == 'sub'):#x}, {a(i)})"


def _narrow(role: Role, wide: ir.Value, dtype: ir.DType, layout: Layout, budget: int) -> Reader | None:
    if isinstance(wide, ir.Const):
        number = bare(role.scalar(wide))
        is_exact = convert(wide.value, dtype) == wide.value
        return (lambda _: f"pair_{C_TYPES[dtype]}({number}, {number})") if is_exact else None
    widening = wide.made_by("cast")
    if widening is None or (x := widening.operands[0]).dtype is not dtype:
        return fast_dequant.words(role, wide, dtype, layout)
    # CUDA's own `word_reader` would come back here with a new budget.
    return arithmetic(role, x, layout, budget) or Role.word_reader(role, x, layout)


def _before_reshape(role: Role, value: ir.Value, layout: Layout) -> ir.Value | None:
    """The tile whose registers `value` only renames."""
    move = value.made_by("reshape", "transpose") if role.layouts.get(value) == layout else None
    return move.operands[0] if move and move.operands[0] in role.layouts else None
