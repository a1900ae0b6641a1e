"""Copies that a role's own threads make: with cp.async where they can, and else element by element."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright import ir
from tilewright.backends.cuda import atomics, events
from tilewright.backends.cuda.role import Role
from tilewright.backends.expressions import C_TYPES, bare, digit, guarded
from tilewright.backends.simt import addresses
from tilewright.backends.simt.memory import Access
from tilewright.backends.simt.role import along
from tilewright.passes.analysis import tma
from tilewright.passes.layout.register_layouts import WARP, Layout
from tilewright.passes.layout.tma_boxes import sides
from tilewright.passes.layout.vectors import axes_inward_first


def _locate(role: Role, view: ir.View, indices: Sequence[str]) -> tuple[list[str], list[str]]:
    return addresses.locate(role, view, [role.scalar(x) for x in view.starts], indices)


def _pointer(role: Role, view: ir.View, indices: Sequence[str]) -> str:
    return addresses.pointer(role, view.base, _locate(role, view, indices)[0])


def by_elements(role: Role, op: ir.Op) -> None:
    tensor, shared = sides(op)
    if tensor.is_gather:
        _gather_elements(role, op)
        return
    order, size = axes_inward_first(tensor), math.prod(tensor.shape)
    weights = {axis: math.prod(tensor.shape[inner] for inner in order[:i]) for i, axis in enumerate(order)}
    indices = [digit("i", weights[axis], length, size) for axis, length in enumerate(tensor.shape)]
    limits = [f"{i} < {role.scalar(extent)}" for i, extent in zip(indices, tensor.extents, strict=True)]
    limits += _locate(role, tensor, indices)[1]
    far, near, inside = (
        _pointer(role, tensor, indices),
        _pointer(role, shared, indices),
        " && ".join(limits) or "true",
    )
    role.line("#pragma unroll 4")
    with role.out.braces(f"for (int i = thread; i < {size}; i += {WARP * role.warps})"):
        if op.name == "copy_in":
            role.line(f"*{near} = {inside} ? *{far} : {C_TYPES[tensor.base.dtype]}();")
        elif "add" in op.attrs:
            role.line(f"if ({inside}) {atomics.add(role, tensor.base.dtype, bare(far), f'*{near}')}")
        else:
            role.line(f"if ({inside}) *{far} = *{near};")


def _gather_elements(role: Role, op: ir.Op) -> None:
    """Each thread copies the elements whose indices it holds."""
    source, layout, shared = Access(role, op), role.layouts[op], sides(op)[1]
    capacities = [ir.Const(size) for size in shared.shape]

    def copy(i: str) -> str:
        near = _pointer(role, shared, role.indices(layout, len(shared.shape), i))
        read = source.guarded(i, f"element = *{source.pointer(i)};")
        write = guarded(role.within(layout, capacities, i), f"*{near} = element;")
        return f"{{ {source.type} element = {{}}; {read} {write} }}"

    with role.only_if(*role.is_first_holder(layout)):
        role.for_each(layout.count, copy)


def aligned_rows_out(role: Role, op: ir.Op, inner: int) -> None:
    """A copy out, 16 bytes at a time, of a matrix whose rows start and end on such boundaries."""
    tensor, shared = sides(op)
    width = tma.ALIGNMENT // tensor.base.dtype.itemsize
    pieces = tensor.shape[inner] // width
    indices = [f"(i / {pieces})", f"(i % {pieces} * {width})"][:: 1 if inner else -1]
    count = f"{role.scalar(tensor.extents[1 - inner])} * {pieces}"
    role.line("#pragma unroll 1")
    with (
        role.out.braces(f"for (int i = thread; i < {count}; i += {WARP * role.warps})"),
        role.only_if(f"{indices[inner]} < {role.scalar(tensor.extents[inner])}"),
    ):
        role.line("u32 words[4];")
        role.line(f"load_vector<4>(words, {bare(_pointer(role, shared, indices))});")
        role.line(role.store_vector(4, "u32", bare(_pointer(role, tensor, indices)), "words[j]"))


def _shared_offset(role: Role, view: ir.View, layout: Layout, i: str) -> str:
    """In a swizzled matrix, one address and constants serve all of a thread's copies."""
    shared, axes = role.plan.shared[view.base], range(len(view.shape))
    if shared.swizzle and len(axes) == 2 and set(view.axes) == {ir.Axis(shared.inner), ir.Axis(shared.outer)}:
        origins, steps = (
            [role.origin(layout, axis) for axis in axes],
            [along(i, layout.registers, axis) for axis in axes],
        )
        return addresses.periodic_offset(role, view, origins, steps)
    starts = [role.scalar(x) for x in view.starts]
    return addresses.shared_offset(
        shared, addresses.base_indices(view, starts, role.indices(layout, len(axes), i))
    )


def by_cp_async(role: Role, op: ir.Op) -> None:
    layout, width = role.layouts[op], role.plan.cp_async[op]
    source, (tensor, shared) = Access(role, op), sides(op)
    nbytes, capacities = width * source.itemsize, [ir.Const(size) for size in shared.shape]

    def copy(i: str, helper: str, present: str) -> str:
        address = role.shared_address(shared.base, _shared_offset(role, shared, layout, i))
        statement = f"{helper}<{nbytes}>({address}, {bare(source.pointer(i))}, {present});"
        return guarded(role.within(layout, capacities, i), statement)

    def whole(i: str) -> str:
        if tensor.remap.fences:
            return copy(i, "cp_async_or_zeros", " && ".join(source.unpadded(i)) or "true")
        return copy(i, "cp_async", str(nbytes))

    def clipped(i: str) -> str:
        inside = " && ".join(role.within(layout, tensor.extents, i) + source.unpadded(i))
        if (extent := tensor.extents[source.axis]).facts.multiple % width == 0:
            return copy(i, "cp_async_or_zeros", inside)
        left = f"{role.scalar(extent)} - {role.index(layout, source.axis, i)}"
        return copy(i, "cp_async", f"{inside} ? extent({left}, {width}) * {source.itemsize} : 0")

    pairs = zip(tensor.extents, tensor.shape, strict=True)
    is_whole = " && ".join(
        f"{role.scalar(extent)} == {size}" for extent, size in pairs if not ir.is_const(extent, size)
    )
    with role.only_if(*role.is_first_holder(layout)):
        with role.only_if(*[is_whole] * bool(is_whole)):
            role.for_each(layout.count, whole, width)
        if is_whole:
            with role.out.braces("else"):
                role.for_each(layout.count, clipped, width)

    event = events.address(role, *op.operands[2:])
    own = 0 if "arrives_with_next" in op.attrs else WARP * role.warps
    if rest := events.weight(op.operands[2]) - own:
        role.line(f"if (thread == 0) mbarrier_arrive_early({event}, {rest});")
    if own:
        role.line(f"mbarrier_arrive_after_copies({event});")
