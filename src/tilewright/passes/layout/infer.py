"""Gives each tile of a role a register layout.

MMAs and memory accesses anchor layouts, which spread to the tiles that they meet. Cheap functions of the
index, such as `iota`, have no layout: they are computed in whichever one their user has.
"""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from tilewright import ir
from tilewright.ir.ops import ELEMENTWISE, FLOAT_UNARY, MOVES
from tilewright.ir.sparsity import positions_of
from tilewright.passes.analysis import atomics, tma
from tilewright.passes.expand import bits
from tilewright.passes.layout import mma
from tilewright.passes.layout.cluster_tiles import all_warps
from tilewright.passes.layout.plan import LaunchPlan
from tilewright.passes.layout.queries import (
    index_tiles,
    layout_for,
    natural_layout,
    warps_along,
)
from tilewright.passes.layout.register_layouts import Layout, by_thread
from tilewright.passes.layout.sparsity import positions_layout
from tilewright.passes.layout.vectors import VECTOR_BYTES, copy_layout
from tilewright.passes.target import WARP

_MAX_REMAT_OPS = 40
_WORTH_SHARING_OUT = 16  # partial results that one thread would fold


def infer_layouts(plan: LaunchPlan) -> None:
    for role in plan.roles:
        _Inference(role, plan).run(plan.chip.tensor_cores)


class _Inference:
    def __init__(self, role: ir.Op, plan: LaunchPlan) -> None:
        self._ops, self._warps = list(role.body.walk()), all_warps(role)
        self._layouts, self._rematerialized = plan.layouts, plan.rematerialized
        self._positions, self._chip, self._users = plan.positions, plan.chip, ir.users_of(role.body)
        # For each tile, what its layout implies of others: the lower the rank, the sooner.
        self._implies: dict[ir.Value, list[tuple[int, ir.Value, Callable[[Layout], Layout | None]]]] = (
            defaultdict(list)
        )
        self._order = itertools.count()

    def run(self, cores: mma.TensorCores) -> None:
        self._find_rematerialized()
        for op in self._ops:
            self._relate(op)
        pinned = [op for op in self._ops if "thread_axis" in op.attrs]
        self._spread([(op.result, by_thread(op.result.shape, op.attrs["thread_axis"])) for op in pinned])
        self._anchor_bits()
        mmas = [op for op in self._ops if op.name == "mma"]
        self._spread([(op.result, cores.split(op.result.shape, self._warps).accumulator()) for op in mmas])
        for op in mmas:
            if (left := op.operands[0]).is_tile:
                split = cores.split(op.result.shape, self._warps)
                self._layouts[op] = split.left_operand(left.shape[1], left.dtype)
                self._spread([(left, self._layouts[op])] if left not in self._rematerialized else [])
            if (words := positions_of(op)) is not None:
                self._positions[op] = positions_layout(cores.split(op.result.shape, self._warps), words.shape)
                self._spread([(words, self._positions[op])] if words not in self._rematerialized else [])
        for op in (op for op in self._ops if op.name == "copy_in" and index_tiles(op)):
            self._layouts[op] = layout = copy_layout(ir.View.of(op.operands[0]), self._warps)
            self._spread([(x, layout) for x in index_tiles(op) if x not in self._rematerialized])
        tiles = [
            x for op in self._ops for x in (*(a for b in op.blocks for a in b.args), *op.results) if x.is_tile
        ]
        # A stack is made of selects. If it is then reshaped, it should take the layout of what it becomes.
        for tile in sorted(tiles, key=lambda x: (-x.type.size, bool(x.made_by("select")))):
            if tile not in self._layouts and tile not in self._rematerialized:
                self._spread([(tile, self._seed(tile))])

    def _anchor_bits(self) -> None:
        ops = [op for op in self._ops if op.name in bits.BIT_OPS]
        wanted = [
            pair
            for op in ops
            for pair in zip([*op.operands, op.result], bits.layouts_of(op, self._warps), strict=True)
        ]
        self._spread([(x, layout) for x, layout in wanted if x not in self._rematerialized])

    def _find_rematerialized(self) -> None:
        kept = {
            x
            for op in self._ops
            if op.name in ("reduce", "exchange", "print")
            or any(result.is_scalar for result in op.results[:1] if not op.blocks)
            for x in op.operands
        }
        cost: dict[ir.Value, int] = {}
        costly, in_later_loops = set[ir.Value](), self._read_in_later_loops()
        for op in self._ops:
            if (op.name in ELEMENTWISE or op.name in (*MOVES, "iota", "undefined")) and op.result.is_tile:
                total = 1 + sum(cost.get(x, _MAX_REMAT_OPS) for x in op.operands if x.is_tile)
                if op.name in FLOAT_UNARY or costly.intersection(op.operands):
                    costly.add(op.result)
                # A maths function that stands before a loop must not be computed again at each step.
                is_kept = op.result in kept or (op.result in costly and op.result in in_later_loops)
                if total <= _MAX_REMAT_OPS and not is_kept:
                    cost[op.result] = total
        self._rematerialized.update(cost)

    def _read_in_later_loops(self) -> set[ir.Value]:
        found = set()
        for loop in (op for op in self._ops if op.name in ("for", "while")):
            inside = set(loop.body.walk())
            found |= {x for op in inside for x in op.operands if x.op not in inside}
        return found

    def _link(self, a: ir.Value, b: ir.Value, rule: Callable[[Layout], Layout | None], rank: int = 0) -> None:
        if all(x.is_tile and x not in self._rematerialized for x in (a, b)):
            self._implies[a].append((rank, b, rule))

    def _follows(self, operand: ir.Value, whole: ir.Value, rank: int = 0) -> None:
        """The operand is used element by element with `whole`, perhaps broadcast."""
        if operand.shape == whole.shape:
            self._link(operand, whole, lambda layout: layout, rank)
            self._link(whole, operand, lambda layout: layout, rank)
        elif not operand.made_by("reduce", "slice"):
            self._link(whole, operand, partial(Layout.project, shape=operand.shape), 1)

    def _relate(self, op: ir.Op) -> None:
        xs = op.operands
        if op.blocks:
            for result, flows, arg in ir.carried(op):
                for value in flows:
                    self._follows(value, result)
                if arg is not None:
                    self._follows(arg, result, rank=-2)  # they are one variable
        elif op.name in ELEMENTWISE or op.name in ("mask", "exchange", "load", "atomic"):
            for x in [*xs, *index_tiles(op)]:
                self._follows(x, op.result)
        elif op.name == "store":
            for x in index_tiles(op):
                self._follows(x, xs[1])
        elif op.name == "mma":
            self._follows(xs[2], op.result)
        elif op.name in (*MOVES, "reduce"):
            self._link(xs[0], op.result, partial(_implied_layout, op))
            if op.name == "reshape":
                self._link(op.result, xs[0], partial(Layout.reshape, old=op.result.shape, new=xs[0].shape))
            elif op.name == "transpose":
                self._link(
                    op.result, xs[0], partial(Layout.renumber, axes=dict(enumerate(op.attrs["order"])))
                )

    def _spread(self, anchors: list[tuple[ir.Value, Layout]]) -> None:
        queue = [(-1, next(self._order), tile, layout) for tile, layout in anchors]
        while queue:
            _, _, tile, layout = heapq.heappop(queue)
            if tile not in self._layouts:
                self._layouts[tile] = layout.project(tile.shape)
                for rank, other, rule in self._implies[tile]:
                    if other not in self._layouts and (implied := rule(self._layouts[tile])):
                        heapq.heappush(queue, (rank, next(self._order), other, implied))

    def _seed(self, tile: ir.Value) -> Layout:
        """A layout that suits the memory accesses of the tiles that will share it."""
        family, unseen = {tile}, [tile]
        while unseen:
            for _, other, rule in self._implies[unseen.pop()]:
                if other not in family and other.shape == tile.shape and not isinstance(rule, partial):
                    family.add(other)
                    unseen.append(other)
        accesses = [op for op in self._ops if op.name in ("load", "store", "atomic")]
        accesses = [op for op in accesses if family.intersection([*op.results, *op.operands])]
        # An atomic costs by the sectors that a warp's instruction touches, so lanes must not skip elements.
        widths = [
            atomics.max_width(op, self._users, self._chip)
            for op in accesses
            if op.name == "atomic" and tma.unit_axis(ir.View.of(op.operands[0])) is not None
        ]
        return layout_for(accesses, tile.shape, self._warps, min(widths, default=VECTOR_BYTES))


def _implied_layout(op: ir.Op, source: Layout) -> Layout | None:
    """The natural layout, unless it would have lanes that hold the same sums each add up a long list."""
    natural = natural_layout(op, source)
    if op.name == "reduce" and natural and (warps := warps_along(source, op.attrs["axis"])) > 1:
        is_in_lanes = source.threads[0].axis == op.attrs["axis"] and source.threads[0].size < WARP
        if is_in_lanes and natural.count > 1 and natural.count * warps >= _WORTH_SHARING_OUT:
            return None
    return natural
