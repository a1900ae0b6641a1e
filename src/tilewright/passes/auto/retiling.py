"""Finds the axes along which the second launch of a split can have other tiles than the first.

That launch must treat each element by itself, and must not be able to tell where in a tile an element lies.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.ir.builder import collect_terms
from tilewright.ir.ops import ELEMENTWISE
from tilewright.passes.auto.workload import Dim, Workload


def pointwise_sizes(work: Workload) -> list[int]:
    """Those of the grid's open sizes, in the accumulators' order. Each accumulator has one axis of each."""
    assert work.accumulation
    ops, found = _second_launch(work.op, work.accumulation.loop), list[int]()
    shapes, steps = [work.shape(x) for x in work.accumulation.loop.results], [x.step for x in work.grid]
    for dim in shapes[0]:
        is_own = dim.factor == len(dim.sizes) == steps.count(dim) == 1 and dim.sizes[0] in work.sizes
        if is_own and all(shape.count(dim) == 1 for shape in shapes):
            origin = _Origin(work, dim, work.op.body.args[steps.index(dim)])
            found += dim.sizes if all(_is_pointwise(op, dim, work) and origin.hides(op) for op in ops) else ()
    return found


def _second_launch(grid: ir.Op, loop: ir.Op) -> list[ir.Op]:
    """What follows the loop, after what that and the accumulators' first values need from before it."""
    at = grid.body.ops.index(loop)
    ops = [x for op in grid.body.ops[at + 1 :] for x in op.walk()]
    needed = {*loop.operands[3:], *(x for op in ops for x in op.inputs())}
    for op in reversed(grid.body.ops[:at]):
        if needed.intersection(op.results):
            ops[:0] = op.walk()
            needed.update(x for inner in op.walk() for x in inner.inputs())
    return ops


def _is_pointwise(op: ir.Op, dim: Dim, work: Workload) -> bool:
    def along(value: ir.Value) -> list[Dim]:
        return [x for x in work.shape(value) if dim.sizes[0] in x.sizes]

    def lengths(value: ir.Value) -> list[int]:
        return [n for n in value.shape if n > 1]

    values = [x for x in (*op.operands, *op.results) if x.type.kind in ("tile", "view", "shared")]
    if any(along(x) not in ([], [dim]) for x in values):
        return False
    if not any(map(along, values)) or op.blocks:
        return True
    if op.name == "reshape":
        return lengths(op.operands[0]) == lengths(op.result)
    if op.name in ("reduce", "dot"):
        return bool(along(op.result))
    moves = {"mask", "transpose", "iota", "view", "load", "store", "atomic", "undefined"}
    return op.name in ELEMENTWISE | moves


class _Origin:
    """Follows what depends on where a tile starts, through operations that come in the program's order."""

    def __init__(self, work: Workload, dim: Dim, start: ir.Value) -> None:
        self._work, self._dim, self._start = work, dim, start
        self._scalars = {start}
        self._extents: set[ir.Value] = set()  # those of the scalars that only cut the tile at a fixed place
        self._places: set[ir.Value] = set()  # tiles that count from the tile's start

    def hides(self, op: ir.Op) -> bool:
        """Whether the operation uses the start only to find the elements of the span."""
        scalars = [x for x in op.inputs() if x in self._scalars]
        if op.name == "view":
            return self._follows_span(ir.View.of(op.result), scalars)
        if op.name == "iota" and self._work.shape(op.result)[op.attrs["axis"]] == self._dim:
            self._places.add(op.result)
        if self._places.intersection(op.inputs()):
            return op.name == "add" and any(self._moves_by(x, 1) for x in scalars)
        if scalars and op.name in ELEMENTWISE | {"extent"} and op.result.is_scalar:
            self._scalars.add(op.result)
            is_cut = op.name == "extent" and scalars == op.operands[:1] and self._moves_by(scalars[0], 1)
            if is_cut or (op.name == "min" and self._extents.issuperset(scalars)):
                self._extents.add(op.result)
            return True
        return not scalars or op.name == "check" or (op.name == "mask" and self._extents.issuperset(scalars))

    def _moves_by(self, x: ir.Value, step: int) -> bool:
        collect_terms(x, 1, terms := dict[ir.Value, int]())
        return {term: n for term, n in terms.items() if n and term in self._scalars} == {self._start: step}

    def _follows_span(self, view: ir.View, scalars: list[ir.Value]) -> bool:
        if not self._places.isdisjoint(view.starts):
            return False
        shape = [self._work.dims[n] for n in view.shape]
        if self._dim not in shape:
            return not scalars
        (base, step), extent = view.axes[shape.index(self._dim)], view.extents[shape.index(self._dim)]
        starts = [] if base is None else [view.starts[base]]  # a gather's indices are a tile like any other
        extents = [extent] if extent in self._extents else []
        return scalars == starts + extents and all(self._moves_by(x, step) for x in starts)
