"""Each kind of tensor core: which dots it takes, how it cuts them up, and the layouts that this fixes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from tilewright import ir
from tilewright.ir import dtypes
from tilewright.ir.integers import ceil_div, round_up
from tilewright.ir.ops import ELEMENTWISE
from tilewright.passes.layout.register_layouts import WARPGROUP, Layout, Mode
from tilewright.passes.remarks import Miss

STEP_BYTES = 32  # of K, in one instruction
WARP_ROWS = 16  # that one warp computes in one instruction
_COLUMNS = 16  # every operand type and layout allows multiples of this
ONE_LINE = Miss(
    "The result is a single row or column.",
    "Multiply by a vector, as in `a[m, k] @ x[k]`, which needs no shared memory.",
)
EXACT_FLOAT32 = Miss(
    "`@` keeps all the bits of float32 operands, and no tensor core does.",
    "Use `tw.matmul(a, b, tf32=True)`, or 16-bit operands.",
)


@dataclass(frozen=True)
class Split:
    """An M x N result shared among groups of warps, which stand in a grid."""

    group: int  # warps that issue one instruction together
    row_groups: int
    column_groups: int
    rows: int  # padded
    columns: int
    # Groups that each hold all the columns, and so all of the left operand that is made of them.
    replicas: int = field(default=1, kw_only=True)

    @property
    def height(self) -> int:
        """Rows of one instruction."""
        return WARP_ROWS * self.group

    @property
    def width(self) -> int:
        """Columns that one group computes."""
        return self.columns // self.column_groups

    @property
    def passes(self) -> int:
        """How many instructions' rows one group computes."""
        return self.rows // self.height // self.row_groups

    def _layout(self, per_word: int, width: int, across: Mode) -> Layout:
        lanes = Mode(4, 1, per_word), Mode(8, 0, 1)
        warps = Mode(self.group, 0, WARP_ROWS), Mode(self.row_groups, 0, self.height), across
        registers = Mode(per_word, 1, 1), Mode(2, 0, 8), Mode(width // (4 * per_word), 1, 4 * per_word)
        return Layout(lanes + warps, (*registers, Mode(self.passes, 0, self.height * self.row_groups)))

    def accumulator(self) -> Layout:
        return self._layout(
            2,
            self.width,
            Mode(self.column_groups, 1, self.width) if self.replicas == 1 else Mode(self.replicas, None),
        )

    def left_operand(self, depth: int, dtype: ir.DType) -> Layout:
        """Of A in registers. For 16-bit types it is the accumulator's, so one MMA can feed the next."""
        return self._layout(4 // dtype.itemsize, depth, Mode(self.column_groups * self.replicas, None))


@dataclass(frozen=True)
class TensorCores:
    """Those that each warp drives by itself, from registers: `mma.sync`."""

    has_float8: bool = False
    by_rows: bool = False  # keep each row in one warp where that is possible
    takes_eight_columns: bool = False

    group = 1
    prefers_swizzle = True
    is_asynchronous = False
    is_exact = False  # whether float32 operands keep all their bits

    def for_kernel(self, kernel: ir.Kernel) -> TensorCores:
        """Rows stay together in kernels that reduce a dot's result, or multiply it again."""
        readers = [op for op in kernel.body.walk() if op.name in ("reduce", "dot", "mma")]
        return replace(self, by_rows=any(self.in_accumulator_layout(op.operands[0]) for op in readers))

    def takes(self, dtype: ir.DType) -> bool:
        if dtype.is_float and dtype.itemsize == 1:
            return self.has_float8
        return dtype.is_narrow_float or dtype in (dtypes.int8, dtypes.uint8, dtypes.float32)

    def supports(self, dot: ir.Op, warps: int = 0) -> bool:
        """Whether a `dot` becomes an `mma` in a role of that many warps."""
        return self.refusal(dot, warps) is None

    def refusal(self, dot: ir.Op, warps: int = 0) -> Miss | None:
        dtype = dot.operands[0].dtype
        if not self.takes(dtype):
            return Miss(f"These tensor cores do not take {dtype}.", "Cast the operands to a 16-bit float.")
        if dtype is dtypes.float32 and not dot.attrs["tf32"]:
            return EXACT_FLOAT32
        if 1 in dot.result.shape:
            return ONE_LINE
        if warps % self.group:
            return Miss(
                f"An MMA takes {self.group} warps together, and there are {warps}.",
                f"Ask for a multiple of {self.group} warps.",
            )
        return None

    def step(self, dtype: ir.DType) -> int:
        """Elements of K in one instruction."""
        return STEP_BYTES // dtype.itemsize

    def can_transpose(self, dtype: ir.DType) -> bool:
        """Whether an operand may have M or N, and not K, as its contiguous axis."""
        return dtype.itemsize == 2

    def takes_registers(self, left: ir.Value, warps: int) -> bool:
        """Whether a left operand that was computed from a dot's result is best left where it is."""
        return left.dtype.itemsize == 2 and self.split(left.shape, warps).column_groups == 1

    def warps_for(self, shape: ir.Shape) -> int:
        size = math.prod(shape)
        return 8 if size > 64 * 128 else 4 if size >= 32 * 32 else 1

    def split(self, shape: ir.Shape, warps: int) -> Split:
        """The grid in which a warp loads the fewest fragments."""
        tiles = ceil_div(shape[0], WARP_ROWS)
        grids = [
            self._grid(shape, warps, n) for n in range(warps, 0, -1) if warps % n == 0 and tiles % n == 0
        ]
        if self.by_rows:
            return grids[0]
        # An author's shared array has no room for the columns that a grid adds.
        exact = [grid for grid in grids if grid.columns == round_up(shape[1], _COLUMNS)]
        return min(exact or grids, key=lambda grid: grid.passes * WARP_ROWS + grid.width)

    def _grid(self, shape: ir.Shape, warps: int, row_groups: int) -> Split:
        column_groups = warps // self.group // row_groups
        is_narrow = self.takes_eight_columns and shape[1] == 8 and column_groups == 1
        rows = round_up(shape[0], WARP_ROWS * self.group)
        columns = 8 if is_narrow else round_up(shape[1], _COLUMNS * column_groups)
        return Split(self.group, row_groups, column_groups, rows, columns)

    def in_accumulator_layout(self, value: ir.Value) -> bool:
        """It is, if it is an elementwise function of a dot's result."""
        seen, pending = {value}, [value]
        while pending:
            op = (value := pending.pop()).op
            if op is None:  # a loop carries it, and each iteration gets what the last one yielded
                args, yields = (value.block.args, value.block.yields) if value.block else ([], [])
                inputs = [x for arg, x in zip(args[::-1], yields[::-1], strict=False) if arg is value]
            elif op.name == "mma" or (op.name == "dot" and self.supports(op)):
                return True
            elif op.blocks:
                inputs = next(flows for result, flows, _ in ir.carried(op) if result is value)
            else:
                inputs = op.operands if op.name in ELEMENTWISE or op.name == "mask" else []
            pending += (x for x in inputs if x.shape == value.shape and x not in seen)
            seen.update(inputs)
        return False


@dataclass(frozen=True)
class WarpgroupCores(TensorCores):
    """Those that four warps drive together, from swizzled shared memory and asynchronously: `wgmma`."""

    has_float8: bool = True
    replicated: frozenset[ir.Shape] = frozenset()

    group = WARPGROUP
    is_asynchronous = True

    def for_kernel(self, kernel: ir.Kernel) -> TensorCores:
        """An author's own MMA of 8 columns is not padded. The compiler's stages have no such width."""
        is_explicit = not any(op.name == "dot" for op in kernel.body.walk())
        return replace(super().for_kernel(kernel), takes_eight_columns=is_explicit)

    def warps_for(self, shape: ir.Shape) -> int:
        """Two warpgroups where they get equal work, and enough of them for the result to fit in registers."""
        tiles, columns = ceil_div(shape[0], WARP_ROWS * WARPGROUP), round_up(shape[1], _COLUMNS)
        groups = 2 if tiles % 2 == 0 else 3 if tiles % 3 == 0 else 1 if tiles * columns <= 256 else 2
        return WARPGROUP * groups

    def split(self, shape: ir.Shape, warps: int) -> Split:
        """By rows as far as they go, and then by columns."""
        row_groups = math.gcd(warps // WARPGROUP, ceil_div(shape[0], WARP_ROWS * WARPGROUP))
        if shape in self.replicated:
            alone = self._grid(shape, row_groups * WARPGROUP, row_groups)
            return replace(alone, replicas=warps // WARPGROUP // row_groups)
        return self._grid(shape, warps, row_groups)


@dataclass(frozen=True)
class NoTensorCores(TensorCores):
    def takes(self, dtype: ir.DType) -> bool:
        return False
