"""Takes out of shared memory the tiles whose elements move only within a warp.

Each load of a scratch array becomes a `gather` from each tile that was stored there, if all of them can.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence
from dataclasses import replace
from functools import partial, reduce

from tilewright import ir
from tilewright.ir.ops import ELEMENTWISE
from tilewright.passes.layout.plan import LaunchPlan
from tilewright.passes.layout.routes import Route, find_route
from tilewright.passes.layout.scratch import Scratch, digits_along, scratch_arrays


def use_shuffles(plan: LaunchPlan) -> None:
    only_stored = _only_stored(plan.launch)
    for scratch in [scratch for role in plan.roles for scratch in scratch_arrays(role)]:
        # Debug mode checks an author's indices where they meet an array.
        if not plan.debug or scratch.array in plan.transfers:
            _forward(_narrowed(scratch, plan), plan, only_stored)


def _only_stored(launch: ir.Op) -> set[ir.Value]:
    """The tiles that only go, element by element, to tensors. Nothing sees what lies past their edges."""
    users, found = ir.users_of(launch.body), set[ir.Value]()

    def only_stores(op: ir.Op) -> bool:
        if op.name == "store":
            return not ir.View.of(op.operands[0]).is_shared
        return op.name in ELEMENTWISE and op.result in found

    for op in reversed(list(launch.walk())):
        found.update(x for x in op.results if all(map(only_stores, users[x])))
    return found


def _narrowed(scratch: Scratch, plan: LaunchPlan) -> Scratch:
    """Where only one index along an axis is read, each thread stores only the register that may hold it."""
    array, block, (store, *other_stores), (load, *other_loads) = scratch
    x, view = store.operands[1], ir.View.of(load.operands[0])
    if (
        other_stores
        or other_loads
        or x not in plan.layouts
        or ir.View.of(store.operands[0]) != ir.View.whole(array)
    ):
        return scratch
    b, starts = ir.Builder(), list(view.starts)
    b.location = load.location
    for axis, index in enumerate(view.starts):
        layout = plan.layouts[x]
        if index.is_scalar and not digits_along(view, axis) and any(m.axis == axis for m in layout.registers):
            picked = layout.one_register_along(axis)
            shape = (*x.shape[:axis], picked.covered(axis), *x.shape[axis + 1 :])
            x = b.add("pick", [x, index], [ir.tile_type(x.dtype, shape)], axis=axis).result
            x.facts, plan.layouts[x], starts[axis] = store.operands[1].facts, picked, ir.Const(0)
            for mode in reversed([m for m in layout.along(axis) if m in layout.threads]):
                digit = b.apply("mod", b.apply("floordiv", index, mode.stride), mode.size)
                starts[axis] = b.apply("add", b.apply("mul", starts[axis], mode.size), digit)
    if x is store.operands[1]:
        return scratch
    _remove(scratch, keep=[load])
    narrow = b.scratch(x.dtype, x.shape, array.name)
    b.store(ir.View.whole(narrow), x)
    store = b.root.ops[-1]
    plan.layouts[store], load.operands[0] = (
        plan.layouts[x],
        b.view(replace(view, base=narrow, starts=tuple(starts))),
    )
    if array in plan.transfers:
        plan.transfers[narrow] = plan.transfers.pop(array)
    _insert(b.root.ops, block, block.ops.index(load))
    return Scratch(narrow, block, [store], [load])


def _forward(scratch: Scratch, plan: LaunchPlan, only_stored: Container[ir.Value]) -> None:
    gathers = [_Gathers(load, plan) for load in scratch.loads]
    if all(each.build(scratch.stores, only_stored) for each in gathers):
        for each in gathers:
            each.replace_load(scratch.block)
        _remove(scratch)
        plan.transfers.pop(scratch.array, None)


def _remove(scratch: Scratch, keep: Sequence[ir.Op] = ()) -> None:
    gone = {scratch.array.definition, *scratch.stores, *scratch.loads}.difference(keep)
    scratch.block.ops = [
        op for op in scratch.block.ops if op not in gone and scratch.array not in op.operands
    ]


def _insert(ops: Sequence[ir.Op], block: ir.Block, at: int) -> None:
    block.ops[at:at] = ops
    for result in (result for op in ops for result in op.results):
        result.block = block


def _placing(view: ir.View, base: int) -> Hashable:
    """Which indices along an axis of its array a view covers."""
    axes = [i for i, axis in enumerate(view.axes) if axis.base == base]
    return view.starts[base], *((view.axes[i].step, view.extents[i]) for i in axes)


class _Gathers:
    """The operations that give a load's result from the tiles that were stored."""

    def __init__(self, load: ir.Op, plan: LaunchPlan) -> None:
        self._load, self._plan, self._layout = load, plan, plan.layouts[load]
        self._view, self._b = ir.View.of(load.operands[0]), ir.Builder()
        self._b.location = load.location
        self._routes: dict[ir.Op, Route] = {}

    def build(self, stores: Sequence[ir.Op], only_stored: Container[ir.Value]) -> bool:
        b, view, result, plan = self._b, self._view, self._load.result, self._plan
        places, value = list(view.starts), None
        for i, axis in enumerate(view.axes):
            if axis.base is not None and view.shape[i] > 1:
                offset = b.apply("mul", b.iota(view.shape, i), axis.step)
                places[axis.base] = b.apply("add", places[axis.base], offset)
        views = [ir.View.of(store.operands[0]) for store in stores]
        # Only these axes of the array tell in which of the tiles an element lies.
        telling = [base for base in range(len(places)) if len({_placing(x, base) for x in views}) > 1]
        for store, written in zip(stores, views, strict=True):
            x, (indices, is_inside) = store.operands[1], self._locate(places, written, telling)
            part = b.add("gather", [x, *indices], [result.type]).result
            part.facts = x.facts
            if x not in plan.rematerialized:
                if not (route := find_route(part.definition, plan.layouts[x], self._layout)):
                    return False
                self._routes[part.definition] = route
            value = part if value is None else b.add("select", [is_inside, part, value], [result.type]).result
        assert value is not None
        if result not in only_stored and not all(map(view.is_full, range(len(view.shape)))):
            value = b.add("mask", [value, ir.constant(0, result.dtype), *view.extents], [result.type]).result
        self._last = value.definition
        return True

    def _locate(
        self, places: Sequence[ir.Value], store: ir.View, telling: Sequence[int]
    ) -> tuple[list[ir.Value], ir.Value]:
        """The indices of the stored element at each of these places, and whether there is one."""
        b, indices = self._b, list[ir.Value]([ir.Const(0)] * len(store.shape))
        tests: list[ir.Value] = []
        for base, (place, start) in enumerate(zip(places, store.starts, strict=True)):
            rest = b.apply("sub", place, start)
            for i in digits_along(store, base):
                step = store.axes[i].step
                indices[i], rest = (
                    b.apply("floordiv", rest, step),
                    b.apply("mod", rest, step) if step != 1 else ir.Const(0),
                )
            if base in telling:
                tests.append(b.apply("eq", rest, 0))
        for index, axis, extent in zip(indices, store.axes, store.extents, strict=True):
            if axis.base is None or axis.base in telling:
                tests += [b.apply("ge", index, 0), b.apply("lt", index, extent)]
        return indices, reduce(partial(b.apply, "and"), tests, ir.as_value(ir.Const(True, ir.dtypes.bool_)))

    def replace_load(self, block: ir.Block) -> None:
        plan, result = self._plan, self._load.result
        self._last.results, result.op = [result], self._last
        ops, needed = [], {result}
        for op in reversed(self._b.root.ops):
            if op.result in needed:
                ops.append(op)
                needed.update(op.operands)
        ops.reverse()
        for op in (op for op in ops if op.result.is_tile and op.result is not result):
            if op.name == "gather" or any(x in plan.layouts for x in op.operands):
                plan.layouts[op.result] = self._layout.project(op.result.shape)
            else:
                plan.rematerialized.add(op.result)
        if result.is_tile:
            plan.layouts[result] = self._layout
        plan.routes |= self._routes
        _insert(ops, block, block.ops.index(self._load))
