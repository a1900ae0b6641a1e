"""Buffers: a tile that is fetched early lies once in shared memory, and each use takes a view of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from tilewright import ir
from tilewright.passes.analysis import tma
from tilewright.passes.expand.lower_dot import Operand
from tilewright.passes.layout import mma, vectors
from tilewright.passes.remarks import Miss

T = TypeVar("T")
Axes = tuple[int | None, ...]  # for each axis of a tile, the buffer's; None for an added axis of length 1
Cuts = Mapping[int, int]  # for each axis of a buffer of which a tile has only a part, where that starts

_PART_BYTES = 128  # a part starts and ends on this, and so on a panel of any swizzle


@dataclass(frozen=True, eq=False)
class Use:
    """An MMA reads the buffer in place, or else the consumer reads `value` from it into registers."""

    value: ir.Value
    axes: Axes
    at: ir.Op  # the dot, or the operation before which it is read
    shape: ir.Shape  # the value's, with an MMA's padding
    operand: Operand | None = None
    k: ir.Value | None = None  # how much of K the dot takes, if that may be less than the tile has
    prologue: tuple[ir.Op, ...] = ()  # the steps that make an operand of `value`, which wait until `at`
    cuts: Cuts = field(default_factory=dict)

    @property
    def k_axis(self) -> int | None:
        return self.operand and self.axes[1 - self.operand[1]]

    def view(self, array: ir.Value, stage: ir.Value) -> ir.View:
        """An MMA sees all of the padded K, but only the rows or columns that its result has."""
        whole, shape = ir.View.whole(array, stage), list(self.value.shape)
        if self.operand:
            shape[1 - self.operand[1]] = self.shape[1 - self.operand[1]]
        axes = tuple(ir.Axis(None) if axis is None else whole.axes[axis] for axis in self.axes)
        starts = [stage, *(ir.Const(self.cuts.get(axis, 0)) for axis in range(len(array.shape) - 1))]
        return replace(whole, axes=axes).box(tuple(shape), starts)


@dataclass(frozen=True, eq=False)
class Buffer:
    """One asynchronous copy, which stands for a load and for those in its scope with the same elements."""

    load: ir.Op  # whose view is copied
    kept: tuple[int, ...]  # the axes of that view which the buffer has
    uses: tuple[Use, ...] = ()
    replaced: tuple[ir.Op, ...] = ()  # the loads, and the transposes of them

    def _of_kept_axes(self, view: ir.View) -> ir.View:
        axes, shape, extents = zip(
            *((view.axes[i], view.shape[i], view.extents[i]) for i in self.kept), strict=True
        )
        return replace(view, axes=axes, shape=shape, extents=extents)

    @property
    def view(self) -> ir.View:
        return self._of_kept_axes(ir.View.of(self.load.operands[0]))

    def view_in(self, rewriter: ir.Rewriter) -> ir.View:
        """The view in a copy of the loop. The first use may come before the load that has it."""
        rewriter.copy(self.load.operands[0].definition)
        return self._of_kept_axes(ir.View.of(rewriter[self.load.operands[0]]))

    @cached_property
    def is_by_threads(self) -> bool:
        """Whether cp.async makes the copy even on Hopper, because TMA cannot."""
        return self.view.is_gather or bool(len(self.kept) == 2 and self.why_no_tma())

    @property
    def axes(self) -> range:
        return range(len(self.kept))

    @property
    def type(self) -> ir.Type:
        """Of one stage."""
        shape = [max(use.shape[use.axes.index(axis)] for use in self.uses) for axis in self.axes]
        return ir.Type("shared", self.load.result.dtype, tuple(shape))

    @property
    def operands(self) -> list[Operand]:
        return [use.operand for use in self.uses if use.operand]

    def place_of(self, view: ir.View) -> tuple[Axes, Cuts] | None:
        """How a view lies in the buffer, if it has the same elements or a fixed part of them."""
        own, cuts, unit = self.view, {}, _PART_BYTES // view.base.dtype.itemsize
        for axis, (base, step) in enumerate(own.axes if view.base is own.base and not own.remap else ()):
            if base is None or step != 1 or own.axes[axis] not in view.axes or not own.is_full(axis):
                continue
            i, ends = view.axes.index(own.axes[axis]), (view.starts[base], own.starts[base])
            if not (view.is_full(i) and all(isinstance(x, ir.Const) for x in ends)):
                continue
            first, spare = ends[0].facts.low - ends[1].facts.low, own.shape[axis] - view.shape[i]
            if spare and 0 <= first <= spare and not (first % unit or view.shape[i] % unit):
                cuts[axis] = first
                view = replace(
                    view,
                    starts=_with(view.starts, base, own.starts[base]),
                    shape=_with(view.shape, i, own.shape[axis]),
                    extents=_with(view.extents, i, own.extents[axis]),
                )
        return (axes, cuts) if (axes := self._axes_of(view)) else None

    def _axes_of(self, view: ir.View) -> Axes | None:
        own = self.view
        if (view.base, view.starts, view.remap) != (own.base, own.starts, own.remap):
            return None
        if own.is_gather:  # the index tiles belong to the axes in this order
            return (0, 1) if view == own else None
        free = dict(enumerate(zip(own.axes, own.shape, own.extents, strict=True)))
        axes = []
        for i, wanted in enumerate(zip(view.axes, view.shape, view.extents, strict=True)):
            axes.append(axis := next((j for j, found in free.items() if found == wanted), None))
            if axis is not None:
                del free[axis]
            elif view.shape[i] > 1 or not view.is_full(i):
                return None
        return None if free else tuple(axes)

    def needs_zeros(self, axis: int) -> bool:
        """Whether the stage must hold zeros past the end of an axis.

        Rows or columns past their end only reach parts of a dot that are past theirs. What lies past the end
        of K would reach all of it, and a load promises zeros.
        """
        return any(use.k_axis in (axis, None) for use in self.uses)

    @property
    def loose_axis(self) -> int | None:
        return next((axis for axis in self.axes if not self.needs_zeros(axis)), None)

    def ends(self, axis: int) -> set[ir.Value]:
        """Where the uses take an axis to end."""
        extent = self.view.extents[axis]
        return {use.k if use.k and use.k_axis == axis else extent for use in self.uses}

    def overshot_axes(self, by_tma: bool = True) -> list[int]:
        """Those along which the copy may go past the end, so that whoever takes the stage must clear it."""
        view, by_tma = self.view, by_tma and not self.is_by_threads
        return [
            axis
            for axis in filter(self.needs_zeros, self.axes)
            if self.ends(axis) != {view.extents[axis]} or (by_tma and not self._tma_clips(view, axis))
        ]

    def _tma_clips(self, view: ir.View, axis: int) -> bool:
        """TMA can stop only where the host knows."""
        padded = replace(view, shape=self.type.shape)
        return view.axes[axis].base is None or tma.edge(padded, axis) is not None

    def source(self, view: ir.View, b: ir.Builder, by_tma: bool = True) -> ir.View:
        """What to copy for `view`. Where TMA cannot clip, it reads as far as the tensor goes."""
        shape = self.type.shape
        if view.is_gather and len(shape) == 1:
            return view
        if view.is_gather:  # cp.async stops at any extent, and has no indices for the rows of the padding
            rows = 1 - (tma.unit_axis(view) or 0)
            return replace(view, shape=tuple(view.shape[i] if i == rows else shape[i] for i in (0, 1)))
        return replace(view, shape=shape) if self.is_by_threads else self._box(view, b, by_tma)

    def _box(self, view: ir.View, b: ir.Builder, by_tma: bool) -> ir.View:
        extents, shape, loose = list(view.extents), self.type.shape, self.loose_axis
        widened = [] if loose is None or self._tma_clips(view, loose) else [loose]
        if by_tma:
            widened += [axis for axis in self.axes if axis != loose and not self._tma_clips(self.view, axis)]
        for axis in widened:
            base = view.axes[axis].base or 0
            if view.remap.fences_on(base):  # it is padded, so it has zeros as far as a copy could reach
                extents[axis] = ir.Const(shape[axis])
            else:
                extents[axis] = b.extent(view.starts[base], view.sizes[base], shape[axis])
        return replace(view, shape=shape, extents=tuple(extents))

    def refusal(self, cores: mma.TensorCores) -> Miss | None:
        """Why one copy cannot serve all the uses."""
        if any(len(self.ends(axis)) > 1 for axis in self.axes):
            return Miss(
                "Its uses may take different lengths of it.",
                "Index both operands of each dot with the same span along K.",
            )
        if miss := self._why_no_cp_async() if self.is_by_threads else self.why_no_tma():
            return miss
        dtype, inner = self.load.result.dtype, tma.unit_axis(replace(self.view, shape=self.type.shape))
        if not cores.can_transpose(dtype) and any(x.k_axis not in (inner, None) for x in self.uses):
            return Miss(
                f"The tensor cores read {dtype} only with K as the contiguous axis.",
                "Pass the tensor with K contiguous.",
            )
        return None

    def _why_no_cp_async(self) -> Miss | None:
        view = self.view
        if len(view.shape) == 1:
            return None  # such as each key's scale, element by element
        if (inner := tma.unit_axis(view)) is None and not view.is_gather:
            return tma.NOT_CONTIGUOUS
        if inner is None or (view.is_gather and view.remap):
            return Miss(
                "Only contiguous rows of a tensor that is not padded or merged are gathered ahead.",
                "Index the contiguous axis with a span or a slice.",
            )
        if view.shape[inner] * view.base.dtype.itemsize < vectors.VECTOR_BYTES and not self.operands:
            return tma.UNALIGNED_WIDTH  # such as a few scales for each row, which later steps find in L1
        is_padded = self.type.shape[1 - inner] > view.shape[1 - inner]
        if view.is_gather and is_padded and self.needs_zeros(1 - inner):
            return Miss("The gathered rows would need padding.", "Gather a multiple of 16 rows.")
        width, miss = vectors.widest(view, inner, {})
        return miss if width * view.base.dtype.itemsize < vectors.MIN_CP_ASYNC_BYTES else None

    def why_no_tma(self) -> Miss | None:
        spec = tma.tensor_map_spec(self._box(self.view, ir.Builder(), by_tma=True))
        return spec if isinstance(spec, Miss) else None


def _with(items: tuple[T, ...], i: int, item: T) -> tuple[T, ...]:
    return *items[:i], item, *items[i + 1 :]


@dataclass(eq=False)
class BufferGroup:
    """Buffers that share one ring and its events. A stage is needed from `first` to `last`."""

    block: ir.Block
    first: ir.Op
    last: ir.Op
    buffers: list[Buffer] = field(default_factory=list)
    is_innermost: bool = True
    host: BufferGroup | None = None  # whose ring it uses, in place of one of its own

    @property
    def nbytes(self) -> int:
        """That each stage takes for it."""
        return 0 if self.host else sum(buffer.type.nbytes for buffer in self.buffers)

    def fits_in(self, other: BufferGroup) -> bool:
        """Whether each of its buffers could lie where that group's buffer of the same number does."""
        mine, theirs = ([(x.type, tma.unit_axis(x.view)) for x in group.buffers] for group in (self, other))
        return self.is_innermost == other.is_innermost and mine == theirs[: len(mine)]

    @property
    def uses(self) -> list[Use]:
        return [use for buffer in self.buffers for use in buffer.uses]

    @property
    def operands(self) -> list[Operand]:
        return [operand for buffer in self.buffers for operand in buffer.operands]

    @property
    def bounds(self) -> list[ir.Value]:
        """What must be known when a stage is taken."""
        places = [x for buffer in self.buffers for x in buffer.load.operands[0].definition.operands]
        return [*places, *(use.k for use in self.uses if use.k)]

    @property
    def deferred(self) -> set[ir.Op]:
        """What is left out where it stands, since the uses of a stage do it."""
        steps = {op for use in self.uses for op in use.prologue}
        return steps.union(*(buffer.replaced for buffer in self.buffers))
