"""Loads that become asynchronous copies into shared memory, and the groups of them that share a ring."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from tilewright import ir
from tilewright.passes.analysis import tma
from tilewright.passes.expand.lower_dot import Operand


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

    def covers(self, other: AsyncLoad) -> bool:
        """Whether both read the same elements, in any order."""
        mine, theirs = (
            (x.base, x.starts, {*zip(x.axes, x.shape, strict=True)}) for x in (self.view, other.view)
        )
        return mine == theirs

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
        widened = [] if self._tma_clips(view, side) else [side]
        if by_tma and not self._tma_clips(self.view, self.k_axis):
            widened.append(self.k_axis)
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
        return squeezed(view)

    def within(self, stage: ir.View) -> ir.View:
        """The stage in the shape of the load."""
        axes, shape = iter(stage.axes), self.view.shape
        spread = tuple(next(axes) if size > 1 else ir.Axis(None) for size in shape)
        return replace(stage, axes=spread, shape=shape, extents=tuple(map(ir.Const, shape)))


def squeezed(view: ir.View) -> ir.View:
    kept = [axis for axis, size in enumerate(view.shape) if size > 1 or not view.is_full(axis)]
    return replace(
        view,
        axes=tuple(view.axes[axis] for axis in kept),
        shape=tuple(view.shape[axis] for axis in kept),
        extents=tuple(view.extents[axis] for axis in kept),
    )


@dataclass(eq=False)
class BufferGroup:
    """Copies that share one ring and its events. A stage is needed from `first` to `last`."""

    block: ir.Block
    first: ir.Op
    last: ir.Op
    copies: list[AsyncLoad] = field(default_factory=list)
    repeats: list[ir.Op] = field(default_factory=list)  # loads that the stage of an earlier copy serves
    is_innermost: bool = True

    @property
    def nbytes(self) -> int:
        return sum(copy.type.nbytes for copy in self.copies)

    @property
    def deferred(self) -> set[ir.Op]:
        """What is left out where it stands, since taking a stage does it."""
        steps = [op for copy in self.copies if isinstance(copy, PrologueLoad) for op in copy.steps]
        return {*steps, *self.repeats, *(copy.load for copy in self.copies)}
