"""MMAs on SIMD-group matrices."""

from __future__ import annotations

from tilewright import ir
from tilewright.backends.expressions import bare, convert, digit, times, total
from tilewright.backends.metal.role import Role, Rule
from tilewright.backends.simt import addresses
from tilewright.backends.simt.role import Reader
from tilewright.passes.layout.register_layouts import Layout
from tilewright.passes.layout.simdgroup import SIDE, MatrixSplit

_PER_COLUMN = 4  # registers for 16 rows and 8 columns: a pair in each of two matrices


def _from_shared(role: Role, op: ir.Op, side: int, layout: Layout, k: str) -> Reader:
    """Reads the step of an operand that starts at `k`."""
    view = ir.View.of(op.operands[side])

    def read(register: str) -> str:
        indices = role.indices(layout, 2, register)
        indices[1 - side] = total([indices[1 - side], k])
        at = addresses.base_indices(view, [role.scalar(x) for x in view.starts], indices)
        return f"*{addresses.pointer(role, view.base, at)}"

    return read


def _from_registers(role: Role, op: ir.Op, count: int, k: str) -> Reader:
    read, per_pass = role.reader(op.operands[0], role.layouts[op]), op.operands[0].shape[1] // 2

    def register(i: str) -> str:
        passes = times(digit(i, _PER_COLUMN, count, count), per_pass)
        return total([digit(i, 1, _PER_COLUMN, count), digit(k, 2, per_pass, 0), passes])

    return lambda i: read(register(i))


def _widened(role: Role, name: str, count: int, read: Reader, dtype: ir.DType) -> None:
    role.line(f"float {name}[{count}];")
    role.for_each(count, lambda i: f"{name}[{i}] = {bare(convert(read(i), dtype, ir.dtypes.float32))};")


def _mma(role: Role, op: ir.Op) -> None:
    (left, right, acc, accumulate), value = op.operands, op.result
    split = role.plan.chip.tensor_cores.split(value.shape, role.warps)
    assert isinstance(split, MatrixSplit) and isinstance(accumulate, ir.Const)
    if not accumulate.value:
        role.declare(value, zeroed=True)
    elif role.can_overwrite(acc, op) and role.layouts[acc] == role.layouts[value]:
        role.adopt(value, role.arrays[acc])
    else:
        role.define(value, role.reader(acc, role.layouts[value]))

    rows, columns, per_pass = split.left_operand(SIDE, left.dtype), split.right_operand(), split.width // 2
    count = role.layouts[value].count

    def multiply(i: str) -> str:
        row = total([digit(i, 1, _PER_COLUMN, count), times(digit(i, per_pass, count, count), _PER_COLUMN)])
        column = times(digit(i, _PER_COLUMN, per_pass // _PER_COLUMN, count), 2)
        return f"multiply_matrices({role.arrays[value]} + {i}, left + {row}, right + {column});"

    with role.each(left.shape[1], SIDE, "k") as k:
        read = (
            _from_registers(role, op, rows.count, k) if left.is_tile else _from_shared(role, op, 0, rows, k)
        )
        _widened(role, "left", rows.count, read, left.dtype)
        _widened(role, "right", columns.count, _from_shared(role, op, 1, columns, k), right.dtype)
        role.for_each(count, multiply, 2)


RULES: dict[str, Rule] = {"mma": _mma}
