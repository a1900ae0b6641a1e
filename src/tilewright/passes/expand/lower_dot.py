"""Turns each `dot` into MMAs on shared memory, or into a loop of multiply-adds."""

from __future__ import annotations

from collections.abc import Iterable

from tilewright import ir
from tilewright.ir.integers import round_up
from tilewright.passes.layout import mma
from tilewright.passes.remarks import Miss, Misses

TRUE, FALSE = (ir.Const(flag, ir.dtypes.bool_) for flag in (True, False))
Operand = tuple[ir.Op, int]  # a dot, and 0 or 1 for its left or right side


def padded_shape(dot: ir.Op, side: int, warps: int, cores: mma.TensorCores) -> tuple[int, int]:
    """The shape of the shared array that holds an operand of an MMA."""
    split, left = cores.split(dot.result.shape, warps), dot.operands[0]
    depth = round_up(left.shape[1], cores.step(left.dtype))
    return (depth, split.columns) if side else (split.rows, depth)


def operand_view(array: ir.Value, dot: ir.Op, side: int, *stage: ir.Value) -> ir.View:
    """What an MMA sees of that array: all of K, but only the rows or columns that the result has."""
    whole = ir.View.whole(array, *stage)
    shape = (whole.shape[0], dot.result.shape[1]) if side else (dot.result.shape[0], whole.shape[1])
    return whole.box(shape)


def is_narrowed(x: ir.Value) -> bool:
    """Whether it is rounded from float32 to 16 bits, two elements at a time. It is then masked in pairs."""
    cast = x.made_by("cast")
    return bool(
        cast and cast.operands[0].dtype is ir.dtypes.float32 and x.dtype.is_float and x.dtype.itemsize == 2
    )


def _untransposed(x: ir.Value) -> ir.Value | None:
    move = x.made_by("transpose")
    return move.operands[0] if move and move.attrs["order"] == (1, 0) else None


class DotLowering(ir.Rewriter):
    """Copies the body of a role of `warps` warps."""

    def __init__(
        self, outer: ir.Rewriter, body: ir.Block, warps: int, cores: mma.TensorCores, misses: Misses
    ) -> None:
        super().__init__(outer.b, dict(outer.mapping))
        self.warps, self.cores, self.misses = warps, cores, misses
        self.placed: dict[Operand, ir.View] = {}
        self.held: dict[ir.Op, ir.Value] = {}  # left operands that a loop keeps in registers, by their dots
        self.unpacked: set[ir.Value] = set()  # computed from stages, which can be read in any layout
        # An operand that a loop does not change goes to shared memory once, before the loop.
        self._early: dict[ir.Value, list[Operand]] = {}
        for dot in (op for op in body.walk() if op.name == "dot" and op.operands[2].host):
            for side, operand in enumerate(dot.operands[:2]):
                if operand.block is not dot.result.block and cores.supports(dot, warps):
                    self._early.setdefault(operand, []).append((dot, side))

    def visit(self, op: ir.Op) -> None:
        if op.name != "dot":
            self.copy(op)
            self._place_early(op.results)
        elif self.cores.supports(op, self.warps):
            self.start_mma(op)
            self.b.add("mma_wait", pending=0)
        else:
            self._multiply_add(op)

    def _place_early(self, values: Iterable[ir.Value]) -> None:
        for dot, side in [operand for value in values for operand in self._early.get(value, ())]:
            extent = dot.operands[2]
            if not self._stays_in_registers(dot, side) and (
                isinstance(extent, ir.Const) or extent in self.mapping
            ):
                self.placed[dot, side] = self._place(dot, side)

    def start_mma(self, dot: ir.Op) -> None:
        self.issue(dot, self.operands(dot))

    def operands(self, dot: ir.Op) -> list[ir.Value]:
        """Brings both to where an MMA reads them."""
        return [self.held.get(dot) or self._operand(dot, 0), self._operand(dot, 1)]

    def _operand(self, dot: ir.Op, side: int) -> ir.Value:
        if (dot, side) not in self.placed and self._stays_in_registers(dot, side):
            return self._masked(dot, side)
        return self.b.view(self.placed.get((dot, side)) or self._place(dot, side))

    def issue(self, dot: ir.Op, operands: list[ir.Value]) -> None:
        b, type = self.b, dot.result.type
        acc = [self[dot.operands[3]], TRUE] if dot.operands[3:] else [b.emit("undefined", [], type), FALSE]
        exact = {"exact": True} if self.cores.is_exact else {}
        unpacked = {"unpacked": True} if dot.operands[0] in self.unpacked and operands[0].is_tile else {}
        self.bind(dot.results, [b.emit("mma", [*operands, *acc], type, **exact, **unpacked)])

    def _stays_in_registers(self, dot: ir.Op, side: int) -> bool:
        return not side and self.why_not_in_registers(dot) is None

    def why_not_in_registers(self, dot: ir.Op) -> Miss | None:
        """Why the left operand must go through shared memory, as the right one always does."""
        left, cores = dot.operands[0], self.cores
        if left.shape[1] % (step := cores.step(left.dtype)):
            return Miss(f"K must be padded to a multiple of {step}.", "Use a tile size that is one.")
        is_unpacked = left in self.unpacked and cores.split(dot.result.shape, self.warps).column_groups == 1
        if not (left.dtype.itemsize == 2 if is_unpacked else cores.takes_registers(left, self.warps)):
            if is_unpacked or cores.split(left.shape, self.warps).column_groups == 1:
                return Miss("Only a 16-bit left operand stays in registers.", "Cast it to a 16-bit float.")
            return Miss(
                f"The left operand has too few rows for {self.warps} warps, so they share its columns.",
                "Give the tile more rows, or the kernel fewer warps.",
            )
        if not is_unpacked and not cores.in_accumulator_layout(left):
            return Miss(
                "The left operand is not in an accumulator's layout, as it would be if it followed from a "
                "dot's result with no transpose, slice or reshape.",
                "Have the earlier dot give it in this shape: `k @ q.T` in place of `(q @ k.T).T`.",
            )
        return None

    def _masked(self, dot: ir.Op, side: int) -> ir.Value:
        """An operand with zeros past the end of K."""
        operand, extent = self[dot.operands[side]], self[dot.operands[2]]
        load = operand.made_by("load")
        if load and ir.View.of(load.operands[0]).extents[1 - side] == extent:
            return operand
        extents: list[ir.Value | int] = [extent, operand.shape[1]] if side else [operand.shape[0], extent]
        if inner := _untransposed(operand):  # so that it is masked, and stored, as it lies in registers
            return self.b.emit(
                "transpose", [self._with_zeros(inner, extents[::-1])], operand.type, order=(1, 0)
            )
        if (cast := operand.made_by("cast")) and operand.dtype.is_narrow_float and not is_narrowed(operand):
            return self.b.cast(self._with_zeros(cast.operands[0], extents), operand.dtype)
        return self._with_zeros(operand, extents)

    def _with_zeros(self, x: ir.Value, extents: list[ir.Value | int]) -> ir.Value:
        return self.b.emit("mask", [x, ir.constant(0, x.dtype), *extents], x.type)

    def _place(self, dot: ir.Op, side: int) -> ir.View:
        if not side and (miss := self.why_not_in_registers(dot)):
            self.misses.note(dot, "registers", miss)
        b, operand, depth_axis = self.b, self._masked(dot, side), 1 - side
        array = b.shared(
            operand.dtype, padded_shape(dot, side, self.warps, self.cores), "right" if side else "left"
        )
        view = operand_view(array, dot, side)
        if inner := _untransposed(operand):
            b.store(view.box(operand.shape).transposed(), inner)
        else:
            b.store(view.box(operand.shape), operand)
        if extra := view.shape[depth_axis] - operand.shape[depth_axis]:
            shape = tuple(extra if axis == depth_axis else n for axis, n in enumerate(operand.shape))
            starts = [n if axis == depth_axis else 0 for axis, n in enumerate(operand.shape)]
            b.store(view.box(shape, starts), b.broadcast(ir.constant(0, operand.dtype), shape))
        return view

    def _multiply_add(self, dot: ir.Op) -> None:
        """One outer product for each step of K."""
        b, type = self.b, dot.result.type
        left, right, extent, *acc = self.all(dot.operands)
        views = [
            ir.View.whole(b.shared(x.dtype, x.shape, name)) for x, name in ((left, "left"), (right, "right"))
        ]
        for view, operand in zip(views, (left, right), strict=True):
            b.store(view, operand)
        start = acc[0] if acc else b.broadcast(ir.constant(0, type.dtype), type.shape)
        k, total = b.loop_variable(0, extent, 1, "k"), ir.Value(type, name="acc")
        with b.block(k, total) as body:
            column, row = views[0].box((type.shape[0], 1), (0, k)), views[1].box((1, type.shape[1]), (k, 0))
            lines = [b.cast(b.load(line), type.dtype) for line in (column, row)]
            is_float = type.dtype.is_float
            body.yields = [
                b.apply("fma", *lines, total) if is_float else b.apply("add", total, b.apply("mul", *lines))
            ]
        self.bind(dot.results, b.add("for", [0, extent, 1, start], [type], [body]).results)
