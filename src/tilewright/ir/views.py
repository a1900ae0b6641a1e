"""Named access to the operands of `tensor` and `view` operations."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tilewright.ir.nodes import Const, Shape, Value, is_const
from tilewright.ir.remaps import Fence, Merge, Remap


class Axis(NamedTuple):
    """One axis of a view moves along axis `base` of its array, `step` elements at a time."""

    base: int | None  # None if moving along it changes nothing but which gather index applies
    step: int = 1


@dataclass(frozen=True, slots=True)
class View:
    """A window on a tensor or shared array.

    Element `i` of the view lies, along base axis `d`, at `starts[d]` plus `i[j] * axes[j].step` for
    each view axis `j` on `d`. A start is a scalar or, in a gather, an int64 tile that broadcasts to the
    view's shape. Only elements within `extents` are touched, and those must lie inside the base.
    A `remap` adds axes to those of the base, and padding around them.
    """

    base: Value
    starts: tuple[Value, ...]
    axes: tuple[Axis, ...]
    shape: Shape
    extents: tuple[Value, ...]
    remap: Remap = field(default_factory=Remap)

    @staticmethod
    def of(value: Value) -> View:
        op = value.definition
        base, *rest = op.operands
        split = len(sizes_of(base)) + len(op.attrs.get("merges", ()))
        end = split + len(value.shape)
        remap = Remap.of(rest[end:], op.attrs)
        return View(base, tuple(rest[:split]), op.attrs["axes"], value.shape, tuple(rest[split:end]), remap)

    @staticmethod
    def whole(array: Value, *leading: Value) -> View:
        """All of a shared array, or the part of it at the given leading indices."""
        shape = array.shape[len(leading) :]
        axes = tuple(Axis(len(leading) + i) for i in range(len(shape)))
        return View(array, (*leading, *[Const(0)] * len(shape)), axes, shape, tuple(map(Const, shape)))

    def box(self, shape: Shape, starts: Sequence[Value | int] | None = None) -> View:
        """A view along the same axes that has all of `shape`. It begins at `starts`, or else here."""
        first = tuple(x if isinstance(x, Value) else Const(x) for x in starts or self.starts)
        return replace(self, starts=first, shape=shape, extents=tuple(map(Const, shape)))

    def transposed(self) -> View:
        """With its axes in reverse order. It must not be a gather."""
        return replace(self, axes=self.axes[::-1], shape=self.shape[::-1], extents=self.extents[::-1])

    def masked(self, skipped: Value) -> View:
        """Without the elements at which the int64 tile `skipped` is 1 and not 0."""
        merges, fence = self.remap.merges, Fence(len(self.starts), Const(0), Const(1))
        remap = Remap((*merges, Merge(Const(1), ())), (*self.remap.fences, fence))
        return replace(self, starts=(*self.starts, skipped), remap=remap)

    @property
    def mask_axis(self) -> int | None:
        """The number of the start that `masked` added."""
        return len(self.starts) - 1 if self.remap.merges and not self.remap.merges[-1].digits else None

    @property
    def is_shared(self) -> bool:
        return self.base.type.kind == "shared"

    @property
    def is_gather(self) -> bool:
        return any(start.shape for start in self.starts)

    @property
    def sizes(self) -> list[Value]:
        """The size of the axis that each start lies on."""
        return sizes_of(self.base) + [merge.size for merge in self.remap.merges]

    def is_contiguous(self, axis: int | None) -> bool:
        """Whether neighbours along this axis of the view's tensor are neighbours in memory."""
        strides = strides_of(self.base)
        return axis is not None and axis < len(strides) and is_const(strides[axis], 1)

    def is_full(self, axis: int) -> bool:
        return is_const(self.extents[axis], self.shape[axis])


def sizes_of(array: Value) -> list[Value]:
    """The size of each axis of a tensor or shared array."""
    if array.type.kind == "shared":
        return [Const(size) for size in array.shape]
    operands = array.definition.operands
    return operands[: len(operands) // 2]


def strides_of(tensor: Value) -> list[Value]:
    operands = tensor.definition.operands
    rank = len(operands) // 2
    return operands[rank : 2 * rank]


def arguments_behind(tensors: Iterable[Value]) -> set[int]:
    """The numbers, among a call's tensors, of those that these tensors may be."""
    indices = [tensor.definition.attrs["index"] for tensor in tensors]
    return {i for index in indices for i in (index if isinstance(index, tuple) else [index]) if i is not None}
