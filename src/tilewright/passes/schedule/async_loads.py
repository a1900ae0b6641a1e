"""Finds the loads of a `parallel` loop that can become asynchronous copies, which start iterations early.

Such a load feeds only MMAs, directly or through an operand prologue. It reads a tensor that the loop never
writes, and has an address that follows from scalars which a producer can compute for itself.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from tilewright import ir
from tilewright.ir.ops import ELEMENTWISE, is_pure
from tilewright.passes.analysis import tma
from tilewright.passes.analysis.aliasing import groups_touched
from tilewright.passes.analysis.operand_prologue import unpacking
from tilewright.passes.expand.lower_dot import Operand, padded_shape
from tilewright.passes.layout import mma


@dataclass(frozen=True, eq=False)
class AsyncLoad:
    """A load that is copied into a stage of shared memory, where its MMAs read it."""

    load: ir.Op
    uses: list[Operand]
    type: ir.Type  # of one stage

    @property
    def view(self) -> ir.View:
        return ir.View.of(self.load.operands[0])

    @property
    def dots(self) -> list[ir.Op]:
        return [dot for dot, _ in self.uses]

    @property
    def loose_axis(self) -> int | None:
        """The axis past whose extent the stage may hold anything."""
        return 1 - self.k_axis

    @property
    def k_axis(self) -> int:
        return 1 - self.uses[0][1]

    @property
    def k(self) -> ir.Value:
        """How much of K the dots take."""
        return self.uses[0][0].operands[2]

    def repeats(self, other: AsyncLoad) -> bool:
        """Whether the other's stage holds just what this one's would."""
        if not (self.uses and other.uses) or self.load.operands != other.load.operands:
            return False
        return (self.type, self.k_axis, self.k) == (other.type, other.k_axis, other.k)

    def overshoots(self, by_tma: bool = True) -> bool:
        """Whether the copy may go past the end of K. TMA can stop only where the host knows."""
        view, axis = self.view, self.k_axis
        return self.k != view.extents[axis] or (by_tma and not self._tma_clips(view, axis))

    def _tma_clips(self, view: ir.View, axis: int) -> bool:
        padded = replace(view, shape=self.type.shape)
        return view.axes[axis].base is None or tma.edge(padded, axis) is not None

    def source(self, view: ir.View, b: ir.Builder, by_tma: bool = True) -> ir.View:
        """What to copy for `view`. Where TMA cannot clip, it reads as far as the tensor goes.

        Rows or columns past their extent only reach parts of the dot that are past theirs. What lies
        past the end of K would reach all of it, so whoever takes the stage must clear that.
        """
        extents, side = list(view.extents), 1 - self.k_axis
        if view.axes[side].base is None:
            return view
        widened = [side] * (not self._tma_clips(view, side))
        widened += [1 - side] * (by_tma and not self._tma_clips(self.view, 1 - side))
        for axis in widened:
            base = view.axes[axis].base or 0
            capacity = self.type.shape[axis]
            is_padded = view.remap.fences_on(base)  # so it has zeros as far as a copy could reach
            extents[axis] = (
                ir.Const(capacity) if is_padded else b.extent(view.starts[base], view.sizes[base], capacity)
            )
        return replace(view, shape=self.type.shape, extents=tuple(extents))


@dataclass(frozen=True, eq=False)
class PrologueLoad(AsyncLoad):
    """A load whose stage the consumer reads into registers, to compute an operand or to add a bias."""

    dot: ir.Op  # for a bias, which is added to a dot or masks one, the load itself
    steps: list[ir.Op]  # that depend on it, from its loads to the operand

    @property
    def dots(self) -> list[ir.Op]:
        return [self.dot]

    @property
    def loose_axis(self) -> None:
        return None

    def overshoots(self, by_tma: bool = True) -> bool:
        return False

    def source(self, view: ir.View, b: ir.Builder, by_tma: bool = True) -> ir.View:
        return _squeezed(view)

    def within(self, stage: ir.View) -> ir.View:
        """The stage in the shape of the load."""
        axes, shape = iter(stage.axes), self.view.shape
        spread = tuple(next(axes) if size > 1 else ir.Axis(None) for size in shape)
        return replace(stage, axes=spread, shape=shape, extents=tuple(map(ir.Const, shape)))


def _squeezed(view: ir.View) -> ir.View:
    kept = [axis for axis, size in enumerate(view.shape) if size > 1 or not view.is_full(axis)]
    return replace(
        view,
        axes=tuple(view.axes[axis] for axis in kept),
        shape=tuple(view.shape[axis] for axis in kept),
        extents=tuple(view.extents[axis] for axis in kept),
    )


def _reads(op: ir.Op, others: list[ir.Op]) -> bool:
    return any(x.op in others for x in op.operands)


@dataclass(eq=False)
class BufferGroup:
    """Copies that share one ring and its events. A stage is needed from `first` to `last`."""

    block: ir.Block
    first: ir.Op
    last: ir.Op
    copies: list[AsyncLoad] = field(default_factory=list)
    is_innermost: bool = True

    @property
    def nbytes(self) -> int:
        return sum(copy.type.nbytes for copy in self.copies)

    @property
    def deferred(self) -> set[ir.Op]:
        """What is left out where it stands, since taking a stage does it."""
        steps = [op for copy in self.copies if isinstance(copy, PrologueLoad) for op in copy.steps]
        return {*steps, *(copy.load for copy in self.copies)}


class LoadPlan:
    """The asynchronous loads of a `parallel` loop, and the scalar work that a producer needs for them."""

    def __init__(self, loop: ir.Op, warps: int, cores: mma.TensorCores, *, with_biases: bool = False) -> None:
        self.loop, self._with_biases = loop, with_biases
        self.warps, self.cores = warps, cores
        self.users = ir.users_of(loop.body)
        self.parents = {
            op: (owner, block) for owner in loop.walk() for block in owner.blocks for op in block.ops
        }
        self.written = groups_touched([loop], written=True)
        self.computable: set[ir.Op] = set()
        self._inside = set(loop.defined())
        self._known = set(loop.body.args)
        self.groups: list[BufferGroup] = []
        self._scan(loop.body)
        # Only the rings of the deepest loops are worth more than one stage.
        deepest = max((len(self.ancestors(group.first)) for group in self.groups), default=0)
        for group in self.groups:
            group.is_innermost = len(self.ancestors(group.first)) == deepest

    def ancestors(self, op: ir.Op) -> list[ir.Op]:
        """The operations around `op`, innermost first, inside the loop."""
        owner = self.parents[op][0]
        return [] if owner is self.loop else [owner, *self.ancestors(owner)]

    def _knows(self, values: Iterable[ir.Value]) -> bool:
        return all(x in self._known or x not in self._inside for x in values)

    def _scan(self, block: ir.Block) -> None:
        for op in block.ops:
            if op.name in ("for", "if"):
                if self._knows(op.operands[: 3 if op.name == "for" else 1]):
                    self._known.update(op.blocks[0].args[:1])
                    for inner in op.blocks:
                        self._scan(inner)
            elif self._knows(op.operands) and (is_pure(op.name) or self._reads_constant_data(op)):
                if not any(x.is_tile for x in op.results):
                    self.computable.add(op)
                    self._known.update(op.results)
                elif op.name == "load" and (copy := self._operand_load(op) or self._prologue_load(op, block)):
                    self._join_group(copy, block)

    def _reads_constant_data(self, op: ir.Op) -> bool:
        return op.name == "load" and not groups_touched([op]) & self.written

    def _operand_load(self, load: ir.Op) -> AsyncLoad | None:
        value, view = load.result, ir.View.of(load.operands[0])
        dots = self.users[value]
        if not all(
            op.name == "dot" and self.cores.suit(op, self.warps) and op.operands.count(value) == 1
            for op in dots
        ):
            return None
        uses = [(dot, dot.operands.index(value)) for dot in dots]
        side, k = uses[0][1], dots[0].operands[2]
        if side > 1 or any(s != side or dot.operands[2] != k for dot, s in uses):
            return None
        # A K that is not the view's own must be known by the time that the stage is taken.
        if k != view.extents[1 - side] and any(dot.result.block is not value.block for dot in dots):
            return None
        shapes = {padded_shape(dot, side, self.warps, self.cores) for dot in dots}
        copy = AsyncLoad(load, uses, ir.Type("shared", value.dtype, min(shapes)))
        if len(shapes) > 1 or view.is_gather:
            return None
        window = tma.window(copy.source(view, ir.Builder()))
        return (
            copy if window and (window.inner == 1 - side or self.cores.can_transpose(value.dtype)) else None
        )

    def _prologue_load(self, load: ir.Op, block: ir.Block) -> PrologueLoad | None:
        view = ir.View.of(load.operands[0])
        if block is self.loop.body or view.is_gather or any(load in c.deferred for c in self.groups):
            return None
        source = _squeezed(view)
        if len(source.shape) != 2 or 1 in source.shape or not tma.window(source):
            return None
        dots = [op for op in block.ops if op.name == "dot" and self.cores.suit(op, self.warps)]
        for dot, side in itertools.product(dots * (not self.cores.is_exact), (0, 1)):
            if load in (steps := unpacking(dot, side, self.users)):
                reached: list[ir.Op] = []
                for op in steps:
                    if op.operands == load.operands if op.name == "load" else _reads(op, reached):
                        reached.append(op)
                return PrologueLoad(load, [], ir.Type("shared", view.base.dtype, source.shape), dot, reached)
        if self._with_biases and not self.cores.is_exact and any(self._meets(load, dot) for dot in dots):
            return PrologueLoad(load, [], ir.Type("shared", view.base.dtype, source.shape), load, [load])
        return None

    def _meets(self, load: ir.Op, dot: ir.Op) -> bool:
        """Whether a tile is combined, element by element, with a dot of its shape that was just made."""

        def reach(start: ir.Op) -> set[ir.Op]:
            found = {start}
            for op in self.parents[load][1].ops:
                if op.name in ELEMENTWISE and any(x.op in found for x in op.operands):
                    found.add(op)
            return found

        return load.result.shape == dot.result.shape and bool(reach(load) & reach(dot))

    def _join_group(self, copy: AsyncLoad, block: ir.Block) -> None:
        holders = {op for dot in copy.dots for op in (dot, *self.ancestors(dot))}
        first, *_, last = [op for op in block.ops if op in holders] * 2
        so_far = block.ops[: block.ops.index(first) + 1]
        twins = [(c, x) for c in self.groups if c.first in so_far for x in c.copies if copy.repeats(x)]
        if twins:
            group, twin = twins[0]
            twin.uses.extend(copy.uses)
        else:
            if not any(c.first is first for c in self.groups):
                self.groups.append(BufferGroup(block, first, last))
            group = next(c for c in self.groups if c.first is first)
            group.copies.append(copy)
        group.last = max(group.last, last, key=block.ops.index)

    def overlapped_dots(self, loop: ir.Op) -> list[ir.Op]:
        """The loop's dots, if each can still be running when its next iteration starts."""
        dots = [op for op in loop.walk() if op.name == "dot"]
        in_rings = {use for group in self.groups for copy in group.copies for use in copy.uses}
        if loop.name != "for" or not all(
            dot in loop.body.ops and {(dot, 0), (dot, 1)} <= in_rings for dot in dots
        ):
            return []
        accumulating = []
        for arg, following in zip(loop.body.args[1:], loop.body.yields, strict=True):
            chain, value = [], arg
            while (
                len(users := self.users[value]) == 1 and users[0] in dots and users[0].operands[3:] == [value]
            ):
                chain.append(users[0])
                value = users[0].result
            accumulating += chain if value is following and self.users[value] == [loop] else []
        return dots if len(accumulating) == len(dots) else []

    def dependents(self, axis: int) -> set[ir.Value]:
        """The values that may differ between tiles along an axis of the loop."""
        tainted = {self.loop.body.args[axis]}
        for _ in range(2):  # the second round follows values around loops
            for op in self.loop.body.walk():
                if any(x in tainted for inner in op.walk() for x in inner.inputs()):
                    tainted.update(op.results)
                    tainted.update(op.blocks[0].args[op.name == "for" :] if op.blocks else ())
        return tainted

    def shared_along(self, axis: int) -> list[AsyncLoad]:
        """The copies that neighbouring tiles along an axis can share by multicast.

        None unless those neighbours take the same path, and a tile past the grid's edge does nothing.
        """
        start, size, tainted = self.loop.body.args[axis], self.loop.operands[axis], self.dependents(axis)

        def is_empty_past_edge(view: ir.Value) -> bool:
            clips = [extent.made_by("extent") for extent in ir.View.of(view).extents]
            return any(clip and clip.operands == [start, size] for clip in clips)

        for op in self.loop.body.walk():
            steering = op.operands[: 3 if op.name == "for" else 1] if op.blocks else []
            if op.name in ("while", "check", "print", "breakpoint") or tainted.intersection(steering):
                return []
            for view, writes in ir.accesses(op):
                if (writes or view in tainted) and not is_empty_past_edge(view):
                    return []
        return [copy for group in self.groups for copy in group.copies if copy.load.result not in tainted]
