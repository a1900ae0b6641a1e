"""What a register layout makes cheap, and which layout an operation would like."""

from __future__ import annotations

from tilewright import ir
from tilewright.passes.analysis import tma
from tilewright.passes.layout.register_layouts import Layout, blocked, weighted
from tilewright.passes.target import WARP


def index_tiles(op: ir.Op) -> list[ir.Value]:
    """The index tiles of the views that an operation reads or writes."""
    return [
        x for view in op.operands if view.type.kind == "view" for x in view.definition.operands if x.is_tile
    ]


def warps_along(layout: Layout, axis: int) -> int:
    """How many warps hold different parts of an axis."""
    count = 1
    for weight, mode in weighted(layout.threads):
        count *= max(mode.size // max(WARP // weight, 1), 1) if mode.axis == axis else 1
    return count


def exchange_partner(layout: Layout, axis: int, bit: int) -> tuple[str, int] | None:
    """Whether the element across `bit` is in another "register" or "lane", and the mask to its number."""
    for kind, modes in (("register", layout.registers), ("lane", layout.threads)):
        for weight, mode in weighted(modes):
            if mode.axis == axis and mode.stride <= bit < mode.stride * mode.size and bit % mode.stride == 0:
                step = bit // mode.stride
                is_binary = (
                    all(n & (n - 1) == 0 for n in (weight, mode.stride)) and mode.size % (2 * step) == 0
                )
                return (
                    (kind, weight * step)
                    if is_binary and (kind == "register" or weight * step < WARP)
                    else None
                )
    return None


def preferred_layout(view: ir.View, warps: int, itemsize: int | None = None) -> Layout:
    """The layout in which a role best reads or writes a view."""
    inner = None if view.is_shared else tma.unit_axis(view)
    order = sorted(range(len(view.shape)), key=lambda axis: (axis != inner, -axis))
    is_dense = view.is_shared or (inner is not None and _is_aligned(view, inner))
    return blocked(view.shape, order, 16 // (itemsize or view.base.dtype.itemsize) if is_dense else 1, warps)


def _is_aligned(view: ir.View, inner: int) -> bool:
    strides = [s for i, s in enumerate(ir.strides_of(view.base)) if i != view.axes[inner].base]
    return view.base.definition.attrs["alignment"] >= 16 and all(s.facts.multiple > 1 for s in strides)


def natural_layout(op: ir.Op, source: Layout) -> Layout | None:
    """The layout in which a reduction or move leaves its result, if it moves nothing between threads."""
    old, new = op.operands[0].shape, op.result.shape
    match op.name:
        case "reduce":
            return source.project(new)
        case "transpose":
            return source.renumber({axis: i for i, axis in enumerate(op.attrs["order"])})
        case "reshape":
            return source.reshape(old, new)
    sliced = source.slice(op.attrs["starts"], old, new)
    return sliced if sliced and sliced.source_registers(source, old, op.attrs["starts"]) else None
