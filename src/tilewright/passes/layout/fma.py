"""Exact float32 dots, which no tensor core makes: each thread keeps a block of sums in its registers.

To the scheduler these are one more kind of core, so their operands arrive through the same rings.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright import ir
from tilewright.ir import dtypes
from tilewright.ir.integers import round_up
from tilewright.passes.analysis import tma
from tilewright.passes.layout.mma import EXACT_FLOAT32, ONE_LINE, Split, TensorCores
from tilewright.passes.layout.register_layouts import Layout, Mode
from tilewright.passes.remarks import Miss

VECTOR = 4  # elements in one read of shared memory
_LANES = 4, 8  # a warp's grid; each read is then at most 128 bytes, which shared memory serves at once
_MIN_SIDE = 16


@dataclass(frozen=True)
class ThreadSplit(Split):
    """A grid of warps, each a grid of lanes. `runs` is how many neighbouring rows and columns a lane has."""

    runs: tuple[int, int] = (1, 1)

    @property
    def height(self) -> int:
        return self.rows // self.row_groups

    def accumulator(self) -> Layout:
        (down, across), (tall, wide) = _LANES, self.runs
        lanes = Mode(across, 1, wide), Mode(down, 0, tall)
        warps = Mode(self.row_groups, 0, self.height), Mode(self.column_groups, 1, self.width)
        columns = Mode(wide, 1, 1), Mode(self.width // (across * wide), 1, across * wide)
        rows = Mode(tall, 0, 1), Mode(self.height // (down * tall), 0, down * tall)
        return Layout(lanes + warps, columns + rows)


@dataclass(frozen=True)
class FmaCores(TensorCores):
    """`across` tells for each operand whether M or N, and not K, is its contiguous axis."""

    across: tuple[bool, bool] = (False, True)

    is_exact = True

    @staticmethod
    def of(kernel: ir.Kernel) -> FmaCores | None:
        """Those for a kernel whose dots are all exact float32 ones, if it is such a kernel."""
        dots = [op for op in kernel.body.walk() if op.name in ("dot", "mma")]
        if not dots or not all(op.name == "dot" and _is_exact(op) for op in dots):
            return None
        left, right = max(dots, key=lambda op: op.result.type.size).operands[:2]
        return FmaCores(across=(_contiguous_axis(left) == 0, _contiguous_axis(right) == 1))

    def takes(self, dtype: ir.DType) -> bool:
        return dtype is dtypes.float32

    def refusal(self, dot: ir.Op, warps: int = 0) -> Miss | None:
        if _is_exact(dot) and min(dot.result.shape) >= _MIN_SIDE:
            return None
        return ONE_LINE if 1 in dot.result.shape else EXACT_FLOAT32

    def step(self, dtype: ir.DType) -> int:
        return VECTOR

    def can_transpose(self, dtype: ir.DType) -> bool:
        return True

    def takes_registers(self, left: ir.Value, warps: int) -> bool:
        return False

    def warps_for(self, shape: ir.Shape) -> int:
        size = math.prod(shape)
        return 8 if size >= 128 * 64 else 4 if size >= 32 * 32 else 1

    def split(self, shape: ir.Shape, warps: int) -> ThreadSplit:
        """The grid in which a thread has the fewest sums, and then reads the fewest operands."""
        grids = [self._of_warps(shape, n, warps // n) for n in range(1, warps + 1) if warps % n == 0]
        return min(grids, key=lambda g: (g.rows * g.columns, g.height // _LANES[0] + g.width // _LANES[1]))

    def _of_warps(self, shape: ir.Shape, *groups: int) -> ThreadSplit:
        # A warp's share is a multiple of 8, the period of a swizzle, so lanes need few distinct addresses.
        rows, columns = (round_up(size, 8 * count) for size, count in zip(shape, groups, strict=True))
        shares = rows // groups[0] // _LANES[0], columns // groups[1] // _LANES[1]
        # Along K a lane reads one row's elements, and lanes on neighbouring rows meet no bank conflict.
        tall, wide = (
            math.gcd(n, VECTOR) if across else 1 for n, across in zip(shares, self.across, strict=True)
        )
        return ThreadSplit(1, groups[0], groups[1], rows, columns, (tall, wide))


def _is_exact(dot: ir.Op) -> bool:
    return dot.operands[0].dtype is dtypes.float32 and not dot.attrs["tf32"]


def _contiguous_axis(operand: ir.Value) -> int:
    load = operand.made_by("load")
    view = ir.View.of(load.operands[0]) if load else None
    axis = tma.unit_axis(view) if view and not view.is_shared else None
    return 1 if axis is None else axis
