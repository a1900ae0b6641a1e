"""Where two layouts meet that keep an element in different threads, the tile goes through a scratch array."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from tilewright import ir
from tilewright.ir.ops import MOVES
from tilewright.passes.analysis import tma
from tilewright.passes.expand import bits
from tilewright.passes.layout.cluster_tiles import all_warps, blocks_of
from tilewright.passes.layout.plan import LaunchPlan
from tilewright.passes.layout.queries import (
    exchange_partner,
    index_tiles,
    natural_layout,
    preferred_layout,
    warps_along,
)
from tilewright.passes.layout.register_layouts import Layout
from tilewright.passes.layout.scan_levels import partial_offsets

_WORTH_TRANSPOSING = 16  # elements along each of the two axes
_WORTH_KEEPING = 4  # registers, for a converted tile that may be needed again


def insert_conversions(plan: LaunchPlan) -> None:
    """Afterwards each operation finds its operands in layouts that it can use."""
    for role in plan.roles:
        _Conversions(role, plan).block(role.body)


class _Conversions:
    def __init__(self, role: ir.Op, plan: LaunchPlan) -> None:
        self._warps, self._plan = all_warps(role), plan
        self._layouts, self._users = plan.layouts, ir.users_of(role.body)
        self._b, self._is_one_block = ir.Builder(), blocks_of(role) == 1
        self._visiting = role
        self._converted: dict[tuple[ir.Value, Layout], ir.Value] = {}  # small tiles, in the current block

    def block(self, block: ir.Block, owner: ir.Op | None = None) -> None:
        ops, outer, self._converted = list[ir.Op](), self._converted, {}
        for op in block.ops:
            ops += self._collect(op.location, partial(self._visit, op))
        if owner and owner.results:
            self._visiting = owner
            location = next((x.op.location for x in block.yields if x.op), None)
            ops += self._collect(location, partial(self._match, block.yields, owner.results))
        block.ops, self._converted = ops, outer

    def _collect(self, location: ir.Location | None, action: Callable[[], None]) -> Iterator[ir.Op]:
        outer, self._b = self._b, ir.Builder()
        self._b.location = location
        action()
        made, self._b = self._b.root.ops, outer
        return iter(made)

    def _match(self, values: list[ir.Value], wanted: list[ir.Value]) -> None:
        for i, target in enumerate(wanted, len(values) - len(wanted)):
            values[i] = self._in(values[i], self._layouts[target]) if target.is_tile else values[i]

    def _transfer(self, dtype: ir.DType, shape: ir.Shape) -> ir.Value:
        array = self._b.scratch(dtype, shape, "transfer")
        self._plan.transfers[array] = self._visiting
        return array

    def _stash(self, x: ir.Value, layout: Layout) -> ir.View:
        view = ir.View.whole(self._transfer(x.dtype, x.shape))
        self._b.store(view, x)
        self._layouts[self._b.root.ops[-1]] = layout
        return view

    def _fetch(self, view: ir.View, result: ir.Value) -> None:
        """Makes `result`, which keeps its layout and its users, the result of a load."""
        result.op = ir.Op("load", [self._b.view(view)], [result], location=self._b.location)
        result.facts = ir.Facts.of_type(result.dtype)  # so that its registers are as wide as the memory
        self._layouts[result.op] = self._layouts.get(result) or preferred_layout(view, self._warps)
        self._b.root.ops.append(result.op)

    def _in(self, x: ir.Value, layout: Layout) -> ir.Value:
        """`x`, in a form from which each thread can take the elements that `layout` gives it."""
        if (
            not x.is_tile
            or x in self._plan.rematerialized
            or layout.source_registers(self._layouts[x], x.shape)
        ):
            return x
        layout = layout.project(x.shape)
        if (x, layout) in self._converted:
            return self._converted[x, layout]
        converted = ir.Value(x.type, name=x.name)
        self._layouts[converted] = layout
        self._fetch(self._stash(x, self._layouts[x]), converted)
        if layout.count <= _WORTH_KEEPING:
            self._converted[x, layout] = converted
        return converted

    def _computed_in(self, op: ir.Op, layout: Layout) -> None:
        """Adds `op` with its result in `layout`, and converts that to the layout that it was given."""
        self._b.root.ops.append(op)
        self._convert_result(op, 0, layout)

    def _convert_result(self, op: ir.Op, i: int, layout: Layout) -> None:
        result, computed = op.results[i], ir.Value(op.results[i].type, op.results[i].facts)
        op.results[i], computed.op, self._layouts[computed] = computed, op, layout
        self._fetch(self._stash(computed, layout), result)

    def _use(self, op: ir.Op, layout: Layout) -> None:
        for i, x in enumerate(op.operands):
            if x.type.kind == "view" and (view := ir.View.of(x)).is_gather:
                starts = tuple(self._in(start, layout) for start in view.starts)
                op.operands[i] = x if starts == view.starts else self._b.view(replace(view, starts=starts))
            else:
                op.operands[i] = self._in(x, layout)

    def _visit(self, op: ir.Op) -> None:
        result, self._visiting = op.results[0] if op.results else None, op
        if op.blocks:
            self._match(op.operands, op.results if op.name != "if" else [])
            for block in op.blocks:
                self.block(block, op)
        elif op.name in ("load", "store", "atomic"):
            return self._access(op)
        elif op.name == "mma":
            op.operands[0] = (
                self._in(op.operands[0], self._layouts[op]) if op in self._layouts else op.operands[0]
            )
            op.operands[2] = self._in(op.operands[2], self._layouts[op.result])
            op.operands[4:] = [self._in(x, self._plan.positions[op]) for x in op.operands[4:]]
        elif op.name in bits.BIT_OPS:
            return self._bits(op)
        elif op.name == "copy_in" and index_tiles(op):
            self._use(op, self._layouts[op])
        elif op.name == "print":
            self._plan.scratch[op] = self._b.shared(ir.dtypes.int64, (1,), "printing")
        elif result is None or result not in self._layouts:
            pass
        elif op.name in (*MOVES, "reduce") and op.operands[0] not in self._plan.rematerialized:
            return self._move(op)
        elif op.name in ("scan", "fold"):
            return self._scan(op)
        elif op.name == "exchange":
            return self._exchange(op)
        elif op.name not in MOVES:
            self._use(op, self._layouts[result])
        self._b.root.ops.append(op)

    def _bits(self, op: ir.Op) -> None:
        *layouts, result = bits.layouts_of(op, self._warps)
        op.operands[:] = map(self._in, op.operands, layouts)
        if self._layouts[op.result] == result:
            self._b.root.ops.append(op)
        else:
            self._computed_in(op, result)

    def _access(self, op: ir.Op) -> None:
        view = ir.View.of(op.operands[0])
        data = op.results[0] if op.results else op.operands[1]
        given = self._layouts.get(data)
        layout = given
        if not layout or self._crosses_rows(layout, view):
            layout = preferred_layout(view, self._warps, is_stored=op.name == "store")
        self._use(op, layout)
        self._layouts[op] = layout
        # Of the threads that hold an element only one does the atomic, so it must tell the others.
        is_told = op.name == "atomic" and layout.is_replicated and self._users[op.result]
        if op.results and (is_told or (given and layout != given)):
            self._computed_in(op, layout)
        else:
            self._b.root.ops.append(op)

    def _crosses_rows(self, layout: Layout, view: ir.View) -> bool:
        """Whether neighbouring lanes would be a row apart in memory, in a tile worth transposing."""
        inner, lanes = None if view.is_shared else tma.unit_axis(view), layout.threads[0]
        if inner is None or view.is_gather or lanes.axis in (None, inner):
            return False
        # An accumulator has pairs in four lanes, and the next lanes are neighbours in memory.
        across = lanes.size * max(layout.run(axis) for axis in range(len(view.shape)) if axis != inner)
        is_apart = lanes.size >= 8 or (across > 8 and layout.run(inner) == 1)
        fits = math.prod(view.shape) * view.base.dtype.itemsize <= self._plan.chip.buffer_bytes
        return is_apart and view.shape[inner] >= _WORTH_TRANSPOSING and fits

    def _move(self, op: ir.Op) -> None:
        source, wanted = self._layouts[op.operands[0]], self._layouts[op.result]
        natural = natural_layout(op, source)
        if op.name == "reduce" and natural and (warps := warps_along(source, op.attrs["axis"])) > 1:
            # Blocks can send each other nothing narrower than a word.
            dtype = op.result.dtype if op.result.dtype.itemsize >= 4 else ir.dtypes.int32
            self._plan.scratch[op] = self._b.shared(dtype, (op.result.type.size * warps,), "partial")
        # Partial results that pass through a block's shared memory can be folded in any layout.
        if natural == wanted or (op in self._plan.scratch and self._is_one_block):
            self._b.root.ops.append(op)
        elif natural:
            self._computed_in(op, natural)
        elif op.name == "slice":
            view = self._stash(op.operands[0], source)
            self._fetch(view.box(op.result.shape, op.attrs["starts"]), op.result)
        else:
            array = self._transfer(op.result.dtype, (op.result.type.size,))
            self._b.store(_row_major(array, op.operands[0].shape), op.operands[0])
            self._layouts[self._b.root.ops[-1]] = source
            self._fetch(_row_major(array, op.result.shape), op.result)

    def _scan(self, op: ir.Op) -> None:
        layout = self._layouts[op] = self._layouts[op.results[0] if op.name == "scan" else op.operands[1]]
        self._use(op, layout)
        if nbytes := partial_offsets(op, layout)[1]:
            self._plan.scratch[op] = self._b.shared(ir.dtypes.uint8, (nbytes,), "partial")
        self._b.root.ops.append(op)
        for i, result in enumerate(op.results):
            if self._layouts[result] != layout.project(result.shape):
                self._convert_result(op, i, layout.project(result.shape))

    def _exchange(self, op: ir.Op) -> None:
        b, layout, axis = self._b, self._layouts[op.result], op.attrs["axis"]
        if exchange_partner(layout, axis, op.attrs["bit"]) and self._layouts[op.operands[0]] == layout:
            b.root.ops.append(op)
            return
        view = self._stash(op.operands[0], self._layouts[op.operands[0]])
        partners = b.apply("xor", own := b.iota(view.shape, axis), op.attrs["bit"])
        self._plan.rematerialized.update((own, partners))
        starts = tuple(partners if i == axis else start for i, start in enumerate(view.starts))
        axes = tuple(ir.Axis(None) if i == axis else a for i, a in enumerate(view.axes))
        self._fetch(replace(view, starts=starts, axes=axes), op.result)


def _row_major(array: ir.Value, shape: ir.Shape) -> ir.View:
    steps = list(itertools.accumulate(shape[:0:-1], lambda a, b: a * b, initial=1))[::-1]
    return replace(ir.View.whole(array), axes=tuple(ir.Axis(0, step) for step in steps)).box(shape)
