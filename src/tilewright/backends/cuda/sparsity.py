"""What a sparse MMA's instructions take beside a dense one's."""

from __future__ import annotations

from tilewright import ir
from tilewright.backends.cuda.role import Role
from tilewright.backends.expressions import bare, times, total
from tilewright.ir import sparsity
from tilewright.passes.layout.mma import STEP_BYTES

_KEPT = sparsity.BLOCK_DEPTH // 2  # values of a row that one line of words describes


class Positions:
    """The words of an MMA, in registers; a dense one has none. Depths count the left operand's columns."""

    def __init__(self, role: Role, op: ir.Op) -> None:
        left, words = op.operands[0], sparsity.positions_of(op)
        self.ratio = 1 if words is None else 2  # of K to those columns
        self._step, self._lines, self._name = STEP_BYTES // left.dtype.itemsize, left.shape[1] // _KEPT, ""
        if words is not None:
            layout, self._name = role.plan.positions[op], role.names.fresh("positions")
            read = role.exact_reader(words, layout)
            role.line(f"u32 {self._name}[{layout.count}];")
            # Zeros are undefined to the hardware, and every valid word is at least this one.
            role.for_each(
                layout.count,
                lambda i: (
                    f"pin_word({self._name}[{i}] = greater<u32>({bare(read(i))}, {sparsity.FIRST_TWO:#x}u));"
                ),
            )

    def selector(self, depth: int) -> int | None:
        """Which lanes of each four hold the words for the instruction that starts at `depth`."""
        return depth % _KEPT // self._step if self._name else None

    def word(self, row_pass: str, depth: int) -> list[str]:
        index = bare(total([times(row_pass, self._lines), str(depth // _KEPT)]))
        return [f"{self._name}[{index}]"] if self._name else []
