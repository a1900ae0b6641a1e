"""Which copies the bulk copy engine (TMA) can do, as far as the tensor's side decides."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tilewright import ir
from tilewright.ir.builder import collect_terms
from tilewright.ir.facts import SMALL

ALIGNMENT = 16
LARGEST_BOX = 256
_LARGEST_STEP = 8
_CORNER_BITS = {3: 16, 4: 8, 5: 5}  # of each corner and offset of an im2col copy, by the tensor's rank
Sum = dict[ir.Value, int]  # host values, each with a factor


def unit_axis(view: ir.View) -> int | None:
    """The axis of the view along which its tensor is contiguous."""
    for axis, (base, step) in enumerate(view.axes):
        if step == 1 and view.shape[axis] > 1 and view.is_contiguous(base):
            return axis
    return None


def edge(view: ir.View, axis: int) -> Sum | None:
    """Where the view is clipped along an axis, if that is the same for the whole launch.

    The engine clips only at the size in a tensor map, so the map is made to end there.
    """
    base = view.axes[axis].base
    assert base is not None
    if view.is_full(axis):
        return {view.sizes[base]: 1}
    clipped = view.extents[axis].made_by("extent")
    if isinstance(view.extents[axis], ir.Const):
        first, limit = ir.settle(0), view.extents[axis]
    elif clipped is None or clipped.attrs["capacity"] != view.shape[axis]:
        return None
    else:
        first, limit = clipped.operands
    terms: Sum = {}
    for value, factor in ((view.starts[base], 1), (first, -1), (limit, 1)):
        collect_terms(value, factor, terms)
    terms = {term: factor for term, factor in terms.items() if factor}
    if base >= len(ir.sizes_of(view.base)) and terms != _sum(view.sizes[base]):
        return None  # a merged axis has no size of its own in the map
    return terms if all(term.host for term in terms) else None


def _sum(*values: ir.Value) -> Sum:
    terms: Sum = {}
    for value in values:
        collect_terms(value, 1, terms)
    return {term: factor for term, factor in terms.items() if factor}


class Sweep(NamedTuple):
    """How an im2col copy moves along an axis: from `lower` to `upper` past the last index, then again."""

    lower: int
    upper: int
    step: int


@dataclass(frozen=True)
class Window:
    """A view that a tensor map can describe."""

    inner: int  # the view's contiguous axis
    order: list[int]  # the tensor's axes as the map lists them: inner, the view's other axis, the rest
    ends: list[Sum]  # the map's sizes, in that order
    only_whole_rows: bool = False  # the kernel decides where the rows end, so the map cannot clip them
    sweeps: tuple[Sweep, ...] = ()  # if the rows are merged axes: for all in `order` but the first and last


def window(view: ir.View, *, is_written: bool = False) -> Window | None:
    if view.is_shared or view.is_gather or not 1 <= len(view.shape) <= 2:
        return None
    inner, itemsize = unit_axis(view), view.base.dtype.itemsize
    sizes, strides = ir.sizes_of(view.base), ir.strides_of(view.base)
    if inner is None or len(sizes) > 5 or view.base.definition.attrs["alignment"] % ALIGNMENT:
        return None
    if (is_written and view.remap) or not all(_is_at_edges(fence, view) for fence in view.remap.fences):
        return None
    found = _merged_rows(view, inner) if view.remap.merges else _box(view, inner, is_written)
    if found is None:
        return None
    order, ends = found.order, found.ends
    aligned = [view.starts[order[0]], ir.Const(view.shape[inner]), *(strides[base] for base in order[1:])]
    if any(x.facts.multiple * itemsize % ALIGNMENT for x in aligned):
        return None
    # A stride of 0, as a broadcast axis has, is as good as any to the engine.
    if any(x.facts.low < 0 for x in strides) or not all(
        1 <= x.facts.low <= x.facts.high <= SMALL for x in sizes
    ):
        return None
    # Loads stop at the very element, but a store overruns a row that does not end on 16 bytes.
    if is_written and any(
        term.facts.multiple * factor * itemsize % ALIGNMENT for term, factor in ends[0].items()
    ):
        return None
    return found


def _is_at_edges(fence: ir.Fence, view: ir.View) -> bool:
    """Whether the padding begins where the tensor ends, which is where the engine makes zeros."""
    sizes = ir.sizes_of(view.base)
    is_whole = fence.axis < len(sizes) and ir.is_const(fence.low, 0) and fence.high == sizes[fence.axis]
    return is_whole and view.starts[fence.axis].facts.fits(ir.dtypes.int32)


def _box(view: ir.View, inner: int, is_written: bool) -> Window | None:
    sizes = ir.sizes_of(view.base)
    axes = [inner, *(axis for axis in range(len(view.shape)) if axis != inner)]
    order = [base for base, step in (view.axes[axis] for axis in axes) if base is not None and step == 1]
    if len(set(order)) < len(axes):
        return None
    ends = [end for axis in axes if (end := edge(view, axis)) is not None]
    only_whole_rows = is_written and len(axes) == 2 and len(ends) == 1 and edge(view, inner) is not None
    if only_whole_rows:
        ends.append({sizes[order[1]]: 1})
    if len(ends) < len(axes):
        return None
    order += [base for base in reversed(range(len(sizes))) if base not in order]
    return Window(inner, order, ends + [{sizes[base]: 1} for base in order[len(axes) :]], only_whole_rows)


def _merged_rows(view: ir.View, inner: int) -> Window | None:
    """A matrix whose rows are all of its tensor's other axes, merged: the engine's im2col mode."""
    sizes, (size, digits), *others = ir.sizes_of(view.base), *view.remap.merges
    rank, columns = len(sizes), view.axes[inner].base or 0
    order, highest = [columns, *(digit.axis for digit in reversed(digits))], digits[0]
    if others or len(view.shape) != 2 or view.axes[1 - inner] != ir.Axis(rank):
        return None
    if sorted(order) != list(range(rank)) or not 1 <= size.facts.low <= size.facts.high <= SMALL:
        return None
    first, last = edge(view, inner), _sum(view.starts[highest.axis], highest.places)
    if first is None or edge(view, 1 - inner) is None or not all(term.host for term in last):
        return None
    sweeps = [sweep for digit in digits[:0:-1] if (sweep := _sweep(view, digit, _CORNER_BITS[rank]))]
    if len(sweeps) < rank - 2 or highest.step != 1 or view.remap.fences_on(highest.axis):
        return None
    return Window(inner, order, [first, *({sizes[axis]: 1} for axis in order[1:-1]), last], False, (*sweeps,))


def _sweep(view: ir.View, digit: ir.Digit, bits: int) -> Sweep | None:
    """The map sweeps from the least start that the view can have, and each copy adds an offset to that."""
    low, high, _ = view.starts[digit.axis].facts
    if digit.spare is None or not 0 < digit.step <= _LARGEST_STEP or high - low >= 1 << bits:
        return None
    corners = low, low - digit.spare
    return Sweep(*corners, digit.step) if all(-(1 << bits) <= 2 * n < 1 << bits for n in corners) else None
