"""Where the elements of a view are."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ir
from tilewright.backends import remaps
from tilewright.backends.expressions import bare, times, total
from tilewright.backends.simt.role import Role
from tilewright.passes.layout.shared_layouts import SharedLayout
from tilewright.passes.layout.vectors import VECTOR_BYTES


def base_indices(view: ir.View, starts: Sequence[str], indices: Sequence[str]) -> list[str]:
    """An element's index along each axis of the view's array."""
    moves = list(zip(view.axes, indices, strict=True))
    return [
        total([start, *(times(i, axis.step) for axis, i in moves if axis.base == d)])
        for d, start in enumerate(starts)
    ]


def locate(
    role: Role, view: ir.View, starts: Sequence[str], indices: Sequence[str]
) -> tuple[list[str], list[str]]:
    """As `base_indices`, for a view that may have a remap; and the conditions for it not to be padding."""
    found = remaps.resolve(view, base_indices(view, starts, indices), role.scalar)
    return found[: len(found) - len(view.remap.merges)], remaps.within(view.remap.fences, found, role.scalar)


def shared_offset(
    layout: SharedLayout, indices: Sequence[str], *, swizzled: bool = True, by_chunks: bool = False
) -> str:
    """Bytes from the start of a shared array. The hardware's own accesses swizzle for themselves.

    With `by_chunks`, the elements of a 16-byte chunk share all of their address but a constant.
    """
    inside: list[str] = []
    outside: list[str] = []
    for axis, index in enumerate(indices):
        if axis == layout.inner and layout.panel_width < layout.shape[axis] and index != "0":
            panel, index = (
                map(str, divmod(int(index), layout.panel_width))
                if index.isdigit()
                else (f"((u32){index} {symbol} {layout.panel_width})" for symbol in "/%")
            )
            outside.append(times(panel, layout.panel_bytes))
        elif axis == layout.outer and layout.swizzle and swizzled and not index.isdigit():
            # The pattern repeats every 8 rows, so rows that far apart share all but a constant.
            outside.append(times(f"({index} & ~7)", layout.row_bytes))
            index = f"({index} & 7)"
        if axis == layout.inner and layout.swizzle and by_chunks:
            within = VECTOR_BYTES // layout.itemsize - 1
            outside.append(times(f"({index} & {within})", layout.itemsize))
            index = f"({index} & ~{within})"
        (inside if axis in (layout.inner, layout.outer) else outside).append(
            times(index, layout.stride(axis))
        )
    if layout.swizzle and swizzled and total(inside) != "0":
        inside = [f"swizzle<{layout.swizzle}>({bare(total(inside))})"]
    return total([*outside, *inside])


def periodic_offset(role: Role, view: ir.View, own: Sequence[str], steps: Sequence[str]) -> str:
    """Bytes into a shared array, for indices that add a thread's `own` to `steps` that unrolling makes known.

    Whole periods of the swizzle are kept apart from the rest, so that they end up in the instruction.
    """
    layout, near, far = role.plan.shared[view.base], [], []
    for axis, first, step in zip(view.axes, own, steps, strict=True):
        period, nbytes = (
            (layout.panel_width, layout.panel_bytes)
            if axis.base == layout.inner
            else (8, 8 * layout.row_bytes)
        )
        near.append(total([first, f"((u32)({step}) % {period})"]))
        far.append(f"(u32)({step}) / {period} * {nbytes}")
    at = base_indices(view, [role.scalar(x) for x in view.starts], near)
    return total([shared_offset(layout, at), *far])


def global_offset(role: Role, tensor: ir.Value, indices: Sequence[str]) -> str:
    """Elements from the start of a tensor."""
    terms = []
    for index, stride in zip(indices, ir.strides_of(tensor), strict=True):
        terms.append(
            index if ir.is_const(stride, 1) or index == "0" else f"(i64){index} * {role.scalar(stride)}"
        )
    return total(terms)


def pointer(role: Role, array: ir.Value, indices: Sequence[str], *, is_vector: bool = False) -> str:
    if array.type.kind == "shared":
        # Packed operands are read an element at a time. For vectors, splitting the address only adds work.
        is_packed = array.dtype.is_integer and not is_vector
        return role.shared_pointer(
            array, shared_offset(role.plan.shared[array], indices, by_chunks=is_packed)
        )
    return total([role.arguments.tensor(array), global_offset(role, array, indices)])
