"""Brings tiles of indices to the forms that wide and asynchronous copies take: slices, and gathered rows.

a[(i + tw.arange(64))[:, None], tw.arange(32)]    ->    a[i : i + 64, :32]
cache[pages, :, :].reshape(64, D)                 ->    cache[pages[r // 16], r % 16, :]
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright import ir
from tilewright.ir.ops import ELEMENTWISE
from tilewright.passes.analysis.aliasing import groups_touched
from tilewright.passes.plain.simplify import simplify

_MAX_DEPTH = 12  # of an expression for indices


def simplify_gathers(kernel: ir.Kernel) -> ir.Kernel:
    views = (ir.View.of(op.result) for op in kernel.body.walk() if op.name == "view")
    if not any(map(_is_plain_gather, views)):
        return kernel
    result = (rewriter := _Simplifier(ir.users_of(kernel.body))).run(kernel)
    return simplify(result) if rewriter.has_changed else kernel


def _is_plain_gather(view: ir.View) -> bool:
    return view.is_gather and not view.is_shared and not view.remap


class _Simplifier(ir.Rewriter):
    def __init__(self, users: dict[ir.Value, list[ir.Op]]) -> None:
        super().__init__()
        self._users, self.has_changed = users, False
        self._grid: ir.Op | None = None  # the `parallel` loop around here, if it has a dot

    def visit(self, op: ir.Op) -> None:
        if op.name in ("parallel", "launch"):
            self._grid = op if any(x.name == "dot" for x in op.walk()) and op.name == "parallel" else None
        self.copy(op)
        if op.name == "view" and _is_plain_gather(view := ir.View.of(self[op.result])):
            if (sliced := _with_slices(self.b, view)) != view:
                self.mapping[op.result], self.has_changed = self.b.view(sliced), True
        elif op.name == "reshape" and self._grid and (load := op.operands[0].made_by("load")):
            view = ir.View.of(self[load.operands[0]])
            if self._users[load.result] == [op] and (rows := _as_rows(self.b, view, op, self._grid)):
                self.mapping[op.result], self.has_changed = self.b.load(rows), True
        elif op is self._grid:
            self._grid = None


class _Affine(NamedTuple):
    first: ir.Value
    steps: dict[int, int]  # along each axis


def _with_slices(b: ir.Builder, view: ir.View) -> ir.View:
    """Evenly spaced indices become a slice, if no other index moves along their axes."""
    starts, axes = list(view.starts), list(view.axes)
    for base, start in enumerate(view.starts):
        own = _moving(start)
        others = [axis for i, x in enumerate(view.starts) if i != base for axis in _moving(x)]
        if not own or any(axis in others or axes[axis].base is not None for axis in own):
            continue
        if (found := _affine(b, start)) and all(found.steps.get(axis) for axis in own):
            starts[base] = found.first
            for axis in own:
                axes[axis] = ir.Axis(base, found.steps[axis])
    return replace(view, starts=tuple(starts), axes=tuple(axes))


def _moving(x: ir.Value) -> list[int]:
    return [axis for axis, size in enumerate(x.shape) if size > 1]


def _moved_axes(op: ir.Op) -> dict[int, int] | None:
    """Where each axis goes in a broadcast, or in a reshape that only adds or drops axes of length 1."""
    before, after = op.operands[0], op.result
    if op.name == "broadcast":
        return {axis: axis for axis in _moving(before)}
    if op.name != "reshape" or [n for n in before.shape if n > 1] != [n for n in after.shape if n > 1]:
        return None
    return dict(zip(_moving(before), _moving(after), strict=True))


def _affine(b: ir.Builder, x: ir.Value, depth: int = _MAX_DEPTH) -> _Affine | None:
    if x.dtype is not ir.dtypes.int64:
        return None
    if x.is_scalar:
        return _Affine(x, {})
    if not depth or (op := x.op) is None or op.blocks:
        return None
    if op.name == "iota":
        return _Affine(ir.Const(0), {op.attrs["axis"]: 1} if _moving(x) else {})
    if op.name == "select" and (test := op.operands[0].facts).low == test.high:
        return _affine(b, op.operands[1 if test.low else 2], depth - 1)
    if op.name in ("reshape", "broadcast"):
        moved, inner = _moved_axes(op), _affine(b, op.operands[0], depth - 1)
        if moved is None or inner is None:
            return None
        return _Affine(inner.first, {moved[axis]: step for axis, step in inner.steps.items()})
    if op.name not in ("add", "sub", "mul"):
        return None
    if not (
        (left := _affine(b, op.operands[0], depth - 1)) and (right := _affine(b, op.operands[1], depth - 1))
    ):
        return None
    first, axes = b.apply(op.name, left.first, right.first), left.steps.keys() | right.steps.keys()
    if op.name != "mul":
        sign = 1 if op.name == "add" else -1
        return _Affine(first, {i: left.steps.get(i, 0) + sign * right.steps.get(i, 0) for i in axes})
    varying, factor = (right, left) if right.steps else (left, right)
    if axes and (factor.steps or not isinstance(factor.first, ir.Const)):
        return None
    return _Affine(first, {i: varying.steps[i] * factor.first.facts.low for i in axes})


class _Place(NamedTuple):
    """Along one axis of a tile: the index that each of the merged rows has, and the axis's extent."""

    indices: ir.Value
    extent: ir.Value


def _as_rows(b: ir.Builder, view: ir.View, reshape: ir.Op, grid: ir.Op) -> ir.View | None:
    """The gather of single rows that is a gather of pages, reshaped to a matrix."""
    *leading, width = view.shape
    rows, last = math.prod(leading), len(leading)
    if not _is_plain_gather(view) or last < 2 or reshape.result.shape != (rows, width):
        return None
    if any(last in _moving(x) for x in view.starts) or not all(map(view.is_full, range(1, last))):
        return None
    row, places = b.iota((rows, 1), 0), {}
    for axis, size in enumerate(leading):
        index = b.apply("mod", b.apply("floordiv", row, math.prod(leading[axis + 1 :])), size)
        places[axis] = _Place(index, view.extents[axis])
    extent = b.apply("mul", view.extents[0], rows // leading[0])
    merger = _RowMerger(b, rows, extent, grid)
    if (starts := merger.starts(view, places, _MAX_DEPTH)) is None:
        return None
    axes = ir.Axis(None), view.axes[last]
    return ir.View(view.base, starts, axes, (rows, width), (extent, view.extents[last]))


class _RowMerger:
    """Computes a tile of indices anew, with one element for each merged row, so that none has to move."""

    def __init__(self, b: ir.Builder, rows: int, extent: ir.Value, grid: ir.Op) -> None:
        self._b, self._shape, self._extents = b, (rows, 1), (extent, ir.Const(1))
        self._written = groups_touched([grid], written=True)

    def starts(self, view: ir.View, places: dict[int, _Place], depth: int) -> tuple[ir.Value, ...] | None:
        if view.is_shared or view.remap or view.base.definition.attrs["group"] in self._written:
            return None
        if any(not view.is_full(i) and view.extents[i] != place.extent for i, place in places.items()):
            return None
        if (starts := self._all(view.starts, places, depth)) is None:
            return None
        for axis, place in places.items():
            base, step = view.axes[axis]
            if base is not None:
                starts[base] = self._b.apply("add", starts[base], self._b.apply("mul", place.indices, step))
        return tuple(starts)

    def _all(self, xs: Sequence[ir.Value], places: dict[int, _Place], depth: int) -> list[ir.Value] | None:
        found = [y for x in xs if (y := self._at(x, {i: places[i] for i in _moving(x)}, depth - 1))]
        return found if len(found) == len(xs) else None

    def _at(self, x: ir.Value, places: dict[int, _Place], depth: int) -> ir.Value | None:
        if x.is_scalar:
            return x
        if not depth or not places or (op := x.op) is None or op.blocks:
            return None
        b, type = self._b, ir.tile_type(x.dtype, self._shape)
        if op.name == "iota":
            return places[op.attrs["axis"]].indices
        if op.name in ELEMENTWISE and op.name != "native":
            operands = self._all(op.operands, places, depth)
            return b.emit(op.name, operands, type, **op.attrs) if operands else None
        if op.name == "load":
            view = ir.View.of(op.operands[0])
            if not all(view.is_full(i) for i in range(len(x.shape)) if i not in places):
                return None
            if (starts := self.starts(view, places, depth)) is None:
                return None
            return b.load(ir.View(view.base, starts, (ir.Axis(None),) * 2, self._shape, self._extents))
        if op.name in ("reshape", "broadcast") and (moved := _moved_axes(op)):
            return self._at(op.operands[0], {old: places[new] for old, new in moved.items()}, depth - 1)
        return None
