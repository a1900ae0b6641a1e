"""Cuts a dot along K, so that the operands of each piece fit in threadgroup memory."""

from __future__ import annotations

from dataclasses import replace

from tilewright import ir
from tilewright.ir.integers import ceil_div
from tilewright.ir.ops import ELEMENTWISE
from tilewright.passes.analysis.aliasing import groups_touched
from tilewright.passes.analysis.resources import choose_warps
from tilewright.passes.expand.lower_dot import padded_shape
from tilewright.passes.target import Chip


def split_dots(kernel: ir.Kernel, chip: Chip) -> ir.Kernel:
    return _Splitter(kernel, chip).run(kernel)


class _Splitter(ir.Rewriter):
    def __init__(self, kernel: ir.Kernel, chip: Chip) -> None:
        super().__init__()
        self._room, self._cores = chip.shared_bytes, chip.tensor_cores.for_kernel(kernel)
        self._written = groups_touched(kernel.body.ops, written=True)
        self._options, self._warps = kernel.options, 1
        self._pieces: dict[tuple[ir.Value, int], ir.Value] = {}

    def visit(self, op: ir.Op) -> None:
        if op.name == "parallel":
            self._warps = self._options.warps or choose_warps(op, self._cores)
        if op.name == "dot" and (depth := self._depth(op)) < op.operands[0].shape[1]:
            self._cut(op, depth)
        else:
            self.copy(op)

    def _depth(self, dot: ir.Op) -> int:
        """How much of K each of the fewest, most even pieces takes."""
        (rows, columns), left = dot.result.shape, dot.operands[0]
        if self._cores.supports(dot):
            rows, columns = (padded_shape(dot, side, self._warps, self._cores)[side] for side in (0, 1))
        step = self._cores.step(left.dtype)
        steps = ceil_div(left.shape[1], step)
        most = max(self._room // ((rows + columns) * step * left.dtype.itemsize), 1)
        count = ceil_div(steps, most)
        return step * ceil_div(steps, count)

    def _cut(self, dot: ir.Op, depth: int) -> None:
        left, right, extent, *acc = self.all(dot.operands)
        for start in range(0, left.shape[1], depth):
            size = min(depth, left.shape[1] - start)
            self._pieces.clear()
            pieces = self._piece(left, 1, start, size), self._piece(right, 0, start, size)
            operands = [*pieces, self.b.extent(start, extent, size), *acc]
            acc = [self.b.emit("dot", operands, dot.result.type, **dot.attrs)]
        self.bind(dot.results, acc)

    def _piece(self, x: ir.Value, axis: int, start: int, size: int) -> ir.Value:
        """Part of a tile. If possible it is loaded and computed by itself, so the whole never exists."""
        if x.is_scalar or x.shape[axis] == 1:
            return x
        if (x, axis) not in self._pieces:
            self._pieces[x, axis] = self._make_piece(x, axis, start, size)
        return self._pieces[x, axis]

    def _make_piece(self, x: ir.Value, axis: int, start: int, size: int) -> ir.Value:
        b, shape = self.b, tuple(size if i == axis else n for i, n in enumerate(x.shape))
        type = ir.tile_type(x.dtype, shape)
        if op := x.made_by(*ELEMENTWISE):
            return b.emit(op.name, [self._piece(y, axis, start, size) for y in op.operands], type, **op.attrs)
        if op := x.made_by("transpose"):
            source = self._piece(op.operands[0], op.attrs["order"][axis], start, size)
            return b.emit("transpose", [source], type, **op.attrs)
        view = ir.View.of(op.operands[0]) if (op := x.made_by("load")) else None
        if view is None or view.base.definition.attrs["group"] in self._written:
            return b.emit("slice", [x], type, starts=tuple(start * (i == axis) for i in range(len(shape))))
        starts, extents = [self._piece(y, axis, start, size) for y in view.starts], list(view.extents)
        base, step = view.axes[axis]
        if base is not None:
            starts[base] = b.apply("add", starts[base], start * step)
        extents[axis] = b.extent(start, extents[axis], size)
        return b.load(replace(view, starts=tuple(starts), shape=shape, extents=tuple(extents)))
