"""MMAs that each warp makes by itself, on fragments that it loads from shared memory."""

from __future__ import annotations

from tilewright import ir
from tilewright.backends.cuda import mma_operands
from tilewright.backends.cuda.role import Role, Rule
from tilewright.backends.cuda.sparsity import Positions
from tilewright.backends.expressions import bare, total
from tilewright.backends.simt import addresses
from tilewright.ir.sparsity import positions_of
from tilewright.passes.layout import mma


def _load_fragments(role: Role, op: ir.Op, side: int, to: str, across: str, depth: int) -> str:
    """Four 8 x 16-byte matrices: 16 rows of A, or 16 columns of B, by one step of K; if sparse, 8 by two."""
    view = ir.View.of(op.operands[side])
    layout, half_step = role.plan.shared[view.base], mma.STEP_BYTES // 2 // view.base.dtype.itemsize
    is_transposed = view.axes[side].base == layout.inner
    # A's matrices go across first, and B's along K first.
    second, deeper = ("lane / 16", "lane / 8 % 2") if side else ("lane / 8 % 2", "lane / 16")
    if side and positions_of(op) is not None:
        second, deeper = "0", "lane / 8"
    within = ["lane % 8", "0"][:: -1 if is_transposed else 1]
    corner = mma_operands.own_corner(role, mma_operands.split_of(role, op))[side]
    own = total([corner, f"{second} * 8", within[0]]), total([f"{deeper} * {half_step}", within[1]])
    order = -1 if side else 1
    offset = addresses.periodic_offset(role, view, own[::order], (across, str(depth))[::order])
    address = role.shared_address(view.base, offset)
    return f"ldmatrix<{str(is_transposed).lower()}>({to}, {address});"


def _mma(role: Role, op: ir.Op) -> None:
    left, right, _, accumulate = op.operands[:4]
    split, acc = mma_operands.split_of(role, op), mma_operands.accumulator(role, op)
    if not ir.is_const(accumulate, True):
        role.for_each(
            role.layouts[op.result].count, lambda i: f"if (!{role.scalar(accumulate)}) {acc}[{i}] = 0;"
        )
    step, depth = role.plan.chip.tensor_cores.step(left.dtype), left.shape[1]
    words = mma_operands.left_words(role, op) if left.is_tile else ""
    positions = Positions(role, op)
    columns = 16 // positions.ratio  # of B, in one load
    for k in range(0, depth, step):
        instruction = role.unit.helpers.mma_sync(left.dtype, right.dtype, positions.selector(k))
        with role.out.braces():
            first = f"{words} + {4 * k // step} + {4 * depth // step} * i" if words else "a + 4 * i"
            role.line("u32 b[4];" if words else f"u32 a[{4 * split.passes}], b[4];")
            if not words:
                rows = f"{split.height * split.row_groups} * i"
                role.line("#pragma unroll")
                role.line(
                    f"for (int i = 0; i < {split.passes}; i++) {_load_fragments(role, op, 0, first, rows, k)}"
                )
            with role.each(split.width, columns, "j") as j:
                role.line(_load_fragments(role, op, 1, "b", j, k * positions.ratio))
                result = bare(total([acc, f"{split.width // 2} * i", f"{j} / 2"]))
                role.line("#pragma unroll")
                with role.out.braces(f"for (int i = 0; i < {split.passes}; i++)"):
                    role.line(f"{instruction}({', '.join([result, first, 'b', *positions.word('i', k)])});")
                    if columns == 16:
                        role.line(f"{instruction}({result} + 4, {first}, b + 2);")


def _nothing(role: Role, op: ir.Op) -> None:
    """These MMAs are over when they return."""


RULES: dict[str, Rule] = {"mma": _mma, "mma_wait": _nothing}
