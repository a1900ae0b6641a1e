"""Division of a tile by a scalar, a row or a column, with one reciprocal for each divisor.

`ptxas` takes a reciprocal for each quotient, and then branches on the operands' range, so no two overlap.
"""

from __future__ import annotations

import math

from tilewright import ir
from tilewright.backends.cuda.role import Role, Rule
from tilewright.backends.expressions import bare
from tilewright.backends.simt import tiles

_MIN_SHARING = 4  # quotients for each divisor
_MIN_QUOTIENTS = 16  # fewer save less than the second version of their code takes to fetch
_MAX_ADDED_REGISTERS = 32


def _shares_divisors(role: Role, op: ir.Op) -> bool:
    x, divisor = op.operands
    if op.result.is_scalar or op.result.dtype is not ir.dtypes.float32 or "remat" in op.attrs:
        return False
    if isinstance(divisor, ir.Const) and abs(math.frexp(divisor.value)[0]) == 0.5:  # an exact multiplication
        return False
    count = role.layouts[op.result].count
    if role.has_mmas or (
        count > _MAX_ADDED_REGISTERS and x not in role.arrays
    ):  # all quotients exist at once
        return False
    divisors = 1 if divisor.is_scalar else role.layouts[op.result].project(divisor.shape).count
    return count >= max(_MIN_SHARING * divisors, _MIN_QUOTIENTS)


def _divide(role: Role, op: ir.Op) -> None:
    if not _shares_divisors(role, op):
        tiles.RULES["div"](role, op)
        return
    layout = role.layouts[op.result]
    x, divisor = (role.reader(y, layout) for y in op.operands)
    name = role.define(op.result, x)
    role.line(f"divide<{layout.count}>({name}, [&](int i) {{ return {bare(divisor('i'))}; }});")


RULES: dict[str, Rule] = {"div": _divide}
