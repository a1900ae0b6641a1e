"""Dots of packed bits on the binary tensor cores, in the layouts of `passes.expand.bits`."""

from __future__ import annotations

from tilewright import ir
from tilewright.backends.cuda.role import Role, Rule
from tilewright.backends.expressions import bare
from tilewright.passes.expand import bits


def _bit_dot(role: Role, op: ir.Op) -> None:
    *layouts, result = bits.layouts_of(op, role.warps)
    left, right = (role.reader(x, layout) for x, layout in zip(op.operands, layouts, strict=True))
    *_, rows, columns = op.result.shape
    steps, strips, panels = op.operands[0].shape[-1] // bits.WORDS, rows // bits.ROWS, columns // bits.COLUMNS
    name = role.declare(op.result, zeroed=True)
    with role.each(result.count // 4) as i, role.each(steps, index="j") as j:
        a = f"({i} / {panels} * {steps} + {j}) * 2"
        b = f"(({i} / {panels * strips} * {panels} + {i} % {panels}) * {steps} + {j})"
        words = ", ".join(map(bare, [left(f"({a})"), left(f"({a} + 1)"), right(b)]))
        role.line(f"count_common_bits({name} + 4 * {i}, {words});")


def _bit_planes(role: Role, op: ir.Op) -> None:
    read = role.reader(op.operands[0], bits.layouts_of(op, role.warps)[0])

    nbytes = op.result.shape[-1] // 8

    def plane(i: str) -> str:
        words = ", ".join(bare(read(f"({i} / {nbytes} * 4 + {j})")) for j in (0, 2, 1, 3))
        return f"(int)transpose_bits(four_bytes({words}, {i} % {nbytes}), lane)"

    role.define(op.result, plane)


RULES: dict[str, Rule] = {"bit_dot": _bit_dot, "bit_planes": _bit_planes}
