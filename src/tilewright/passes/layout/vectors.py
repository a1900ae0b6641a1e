"""How many elements of a view a thread can load, store or copy with one instruction."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tilewright import ir
from tilewright.passes.analysis import tma
from tilewright.passes.layout.register_layouts import Layout, Mode, blocked
from tilewright.passes.layout.shared_layouts import SharedLayout
from tilewright.passes.layout.tma_boxes import sides
from tilewright.passes.remarks import Miss

VECTOR_BYTES = 16
MIN_CP_ASYNC_BYTES = 4
_LINE_BYTES = 128
SharedLayouts = Mapping[ir.Value, SharedLayout]


def widest(view: ir.View, axis: int, shared: SharedLayouts) -> tuple[int, Miss | None]:
    """How many neighbours along an axis are contiguous and aligned; and why no more, if under 16 bytes."""
    itemsize, (base, step) = view.base.dtype.itemsize, view.axes[axis]
    if any(start.shape and start.shape[axis] > 1 for start in view.starts[: view.mask_axis]):
        return 1, Miss(
            "Each element has an index of its own.", "Index the contiguous axis with a span or a slice."
        )
    if view.is_shared:
        layout = shared[view.base]
        is_contiguous = base == layout.inner
        address, rows = VECTOR_BYTES, [] if layout.outer is None else [layout.row_bytes // itemsize]
    else:
        is_contiguous, address = view.is_contiguous(base), view.base.definition.attrs["alignment"]
        rows = [stride.facts.multiple for d, stride in enumerate(ir.strides_of(view.base)) if d != base]
    if base is None or not is_contiguous or step != 1:
        return 1, tma.NOT_CONTIGUOUS
    steps = [a.step for i, a in enumerate(view.axes) if a.base == base and i != axis and view.shape[i] > 1]
    steps += [digit.step for merge in view.remap.merges for digit in merge.digits if digit.axis == base]
    steps += [end.facts.multiple for _, *ends in view.remap.fences_on(base) for end in ends]
    extent, most = view.extents[axis], VECTOR_BYTES // itemsize
    limits = [
        (math.gcd(most, address // itemsize), tma.UNALIGNED_TENSOR),
        (math.gcd(most, *rows), tma.UNALIGNED_ROWS),
        (math.gcd(most, view.starts[base].facts.multiple, *steps), tma.UNALIGNED_START),
        (math.gcd(most, extent.value if isinstance(extent, ir.Const) else 0), tma.UNALIGNED_WIDTH),
    ]
    width, miss = min(limits, key=lambda limit: limit[0])  # all are powers of two
    return width, miss if width < most else None


def vector(view: ir.View, layout: Layout, shared: SharedLayouts, *, checks_bounds: bool) -> tuple[int, int]:
    """The axis along which a thread's neighbouring elements are contiguous and aligned, and how many."""
    axis = layout.registers[0].axis if layout.registers else None
    if axis is None or checks_bounds:
        return 0, 1
    return axis, math.gcd(layout.run(axis), widest(view, axis, shared)[0])


def axes_inward_first(view: ir.View) -> list[int]:
    return sorted(range(len(view.shape)), key=lambda axis: (axis != tma.unit_axis(view), -axis))


def copy_layout(tensor: ir.View, warps: int) -> Layout:
    """The layout in which a role's threads share a copy from a tensor."""
    order, itemsize = axes_inward_first(tensor), tensor.base.dtype.itemsize
    inner, vector, line = order[0], VECTOR_BYTES // itemsize, _LINE_BYTES // itemsize
    if tensor.is_gather and tensor.shape[inner] % line == 0:
        # A thread works out an address for each of its rows, so only a cache line's lanes share a row.
        shape = tuple(line if axis == inner else size for axis, size in enumerate(tensor.shape))
        first = blocked(shape, order, vector, warps)
        if (first.run(inner), first.covered(inner)) == (vector, line):
            return Layout(first.threads, (*first.registers, Mode(tensor.shape[inner] // line, inner, line)))
    return blocked(tensor.shape, order, vector, warps, max(MIN_CP_ASYNC_BYTES // itemsize, 1))


def cp_async(
    copy: ir.Op, warps: int, shared: SharedLayouts, *, checks_bounds: bool
) -> tuple[Layout, int] | None:
    """The layout in which cp.async can make a `copy_in`, and the elements that each instruction takes."""
    tensor, _ = views = sides(copy)
    if tensor.is_gather and checks_bounds:
        return None
    itemsize, layout = tensor.base.dtype.itemsize, copy_layout(tensor, warps)
    width = min(vector(view, layout, shared, checks_bounds=checks_bounds)[1] for view in views)
    if len(tensor.shape) == 1:
        # memcheck counts all of a partly read piece, and no padding follows a vector as it does a row.
        width = math.gcd(width, tensor.extents[0].facts.multiple)
    return (layout, width) if width * itemsize >= MIN_CP_ASYNC_BYTES else None
