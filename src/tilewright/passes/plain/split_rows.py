"""Cuts a tile that is too large for a block along an axis whose rows are independent.

The rows of one iteration become a further axis of the grid, so the loop's variables keep their values.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright import ir
from tilewright.ir.ops import ELEMENTWISE
from tilewright.passes.analysis.aliasing import groups_touched
from tilewright.passes.analysis.resources import register_bytes
from tilewright.passes.layout.cluster_tiles import spread_of
from tilewright.passes.remarks import Remark, remark
from tilewright.passes.target import Chip

Dim = tuple[ir.Value, int]  # an axis of a tile or a view

_MAX_BYTES = 1 << 17  # half of a block's registers; beside a larger tile, others spill
_COMFORTABLE_BYTES = 1 << 16  # of a tile that leaves room for several blocks on an SM
_NEVER_SPLIT = ("shared", "print", "breakpoint", "notify", "wait_until", "dot")
_ALONG_AN_AXIS = ("reduce", "scan", "fold", "sort")
_ALIGNED = ELEMENTWISE | {"mask", "iota", "undefined", "view", "load", "store", "atomic", *_ALONG_AN_AXIS}


def split_rows(kernel: ir.Kernel, chip: Chip) -> tuple[ir.Kernel, list[Remark]]:
    cuts: dict[ir.Op, tuple[set[Dim], int, int]] = {}
    remarks = []
    for grid in (op for op in kernel.body.walk() if op.name == "parallel"):
        tiles, blocks = [x for x in grid.defined() if x.is_tile], spread_of(grid, kernel.options, chip)
        largest = max(tiles, key=register_bytes, default=None)
        if largest is None or register_bytes(largest) <= blocks * _MAX_BYTES:
            continue
        for axis, size in enumerate(largest.shape):
            if size > 1 and (rows := _independent_rows(grid, (largest, axis))):
                most = blocks * _COMFORTABLE_BYTES * size // register_bytes(largest)
                part = max(n for n in range(1, max(most, 1) + 1) if size % n == 0)
                cuts[grid] = rows, size, part
                text = (
                    f"a {ir.format_shape(largest.shape)} {largest.dtype} tile is too large for a block, "
                    f"so each block takes {part} of its {size} rows along axis {axis}"
                )
                remarks.append(remark(grid.location, "launch", "rows", text))
                break
    return ir.replace_ops(kernel, cuts, lambda outer, grid: _Cutter(outer, *cuts[grid]).grid(grid)), remarks


def _shaped(op: ir.Op) -> list[ir.Value]:
    return [x for x in (*op.operands, *op.results) if x.shape]


def _long_dims(x: ir.Value) -> list[Dim]:
    return [(x, axis) for axis, size in enumerate(x.shape) if size > 1]


def _links(op: ir.Op) -> Iterator[tuple[list[Dim], bool]]:
    """Axes that have one index in an operation, and whether it treats each index by itself."""
    groups = [_shaped(op)]
    if op.name in ("if", "for", "while"):
        groups = [[x, *flows, arg or x] for x, flows, arg in ir.carried(op)]
    elif op.name == "transpose":
        yield from (([(op.result, i), (op.operands[0], j)], True) for i, j in enumerate(op.attrs["order"]))
        return
    elif op.name == "reshape":
        old, new = _long_dims(op.operands[0]), _long_dims(op.result)
        for dims in zip(old, new, strict=False):  # the leading axes that it keeps
            if len({x.shape[axis] for x, axis in dims}) > 1:
                break
            yield list(dims), True
            old, new = old[1:], new[1:]
        yield old + new, False
        return
    elif op.name not in _ALIGNED | {"slice"}:
        yield [dim for x in groups[0] for dim in _long_dims(x)], False
        return
    for values in groups:
        for axis in range(max((len(x.shape) for x in values), default=0)):
            is_mixed = op.name in _ALONG_AN_AXIS and op.attrs["axis"] == axis
            is_mixed |= op.name == "slice" and op.result.shape[axis] != op.operands[0].shape[axis]
            yield [(x, axis) for x in values if (x, axis) in _long_dims(x)], not is_mixed


def _independent_rows(grid: ir.Op, first: Dim) -> set[Dim] | None:
    """All the axes that are one with `first`, if nothing passes from one index along them to another."""
    ops, rows = list(grid.body.walk()), {first}
    if any(op.name in _NEVER_SPLIT or (op.name == "atomic" and "order" in op.attrs) for op in ops):
        return None
    links = [link for op in ops for link in _links(op)]
    while joining := [dims for dims, _ in links if not rows.isdisjoint(dims) and not rows.issuperset(dims)]:
        rows.update(*joining)
    if len({x for x, _ in rows}) < len(rows) or any(rows.intersection(x) for x, apart in links if not apart):
        return None
    return rows if _writes_apart(grid, rows) else None


def _writes_apart(grid: ir.Op, rows: set[Dim]) -> bool:
    """Whether each row writes elements of its own, which no other row reads or writes in a set order."""
    axes, inner = dict(rows), {x for op in grid.body.ops if op.blocks for x in op.walk()}
    changing = {x for op in grid.body.ops if op.blocks for x in op.defined()}
    touched = [(op, x, writes) for op in grid.body.walk() for x, writes in ir.accesses(op)]

    def place(x: ir.Value) -> object:
        """What tells the elements of a row from those of the others, if anything."""
        view = ir.View.of(x)
        base, step = view.axes[axes[x]] if x in axes else (None, 0)
        if base is None or view.is_gather or view.remap or view.starts[base] in changing:
            return None
        is_alone = [axis.base for axis in view.axes].count(base) == 1
        return (view.base, base, step, view.starts[base]) if is_alone else None

    for op, x, _ in (access for access in touched if access[2]):
        same = [y for other, y, _ in touched if groups_touched([other]) & groups_touched([op])]
        is_only_access = len(same) == 1 and op not in inner
        if x not in axes or not (is_only_access or (place(x) and len(set(map(place, same))) == 1)):
            return False
    return True


class _Cutter(ir.Rewriter):
    def __init__(self, outer: ir.Rewriter, rows: set[Dim], size: int, part: int) -> None:
        super().__init__(outer.b, outer.mapping)
        self._axes, self._size, self._part = dict(rows), size, part
        self._first = self.b.loop_variable(0, size, part, "row")

    def grid(self, grid: ir.Op) -> list[ir.Value]:
        with self.b.block(*self.copy_arguments(grid, grid.body), self._first) as body:
            self.visit_all(grid.body.ops)
        self.b.location = grid.location
        attrs = grid.attrs | {"steps": (*grid.attrs["steps"], self._part)}
        self.b.add("parallel", [*self.all(grid.operands), self._size], [], [body], **attrs)
        return []

    def _type(self, x: ir.Value) -> ir.Type:
        shape = [self._part if axis == self._axes.get(x) else size for axis, size in enumerate(x.shape)]
        return replace(x.type, shape=tuple(shape))

    def copy_arguments(self, owner: ir.Op, block: ir.Block) -> list[ir.Value]:
        args = super().copy_arguments(owner, block)
        for old, new in zip(block.args, args, strict=True):
            new.type = self._type(old)
        return args

    def _extent(self, whole: ir.Value) -> ir.Value:
        return self.b.extent(self._first, whole, self._part)

    def visit(self, op: ir.Op) -> None:
        b = self.b
        if self._axes.keys().isdisjoint(op.results):
            self.copy(op)
        elif op.name == "view":
            self.bind(op.results, [self._view(op)])
        elif op.name == "iota" and self._axes[op.result] == op.attrs["axis"]:
            own = b.emit("iota", [], self._type(op.result), **op.attrs)
            self.bind(op.results, [b.apply("add", own, self._first)])
        else:
            operands, blocks = self.all(op.operands), [self.copy_block(op, block) for block in op.blocks]
            if op.name == "mask":
                at = 2 + self._axes[op.result]
                operands[at] = self._extent(operands[at])
            b.location = op.location
            new = b.add(op.name, operands, [self._type(x) for x in op.results], blocks, **op.attrs)
            for before, after in zip(op.results, new.results, strict=True):
                after.facts = before.facts
            self.bind(op.results, new.results)

    def _view(self, op: ir.Op) -> ir.Value:
        b, axis = self.b, self._axes[op.result]
        whole = ir.Op("view", self.all(op.operands), [ir.Value(self._type(op.result))], op.attrs)
        whole.result.op = whole
        view = ir.View.of(whole.result)
        starts, extents, (base, step) = list(view.starts), list(view.extents), view.axes[axis]
        if base is not None:
            starts[base] = b.apply("add", starts[base], b.apply("mul", self._first, step))
        extents[axis] = self._extent(extents[axis])
        return b.view(replace(view, starts=tuple(starts), extents=tuple(extents)))
