"""What the passes decide about a launch that is not in its IR: where each tile and array is kept."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tilewright import ir
from tilewright.passes.layout.register_layouts import WARPGROUP, Layout
from tilewright.passes.target import Chip

if TYPE_CHECKING:
    from tilewright.passes.layout.routes import Route
    from tilewright.passes.layout.shared_layouts import SharedLayout
    from tilewright.passes.layout.tma_boxes import Boxes


def roles_of(launch: ir.Op) -> list[ir.Op]:
    """The roles in the order of their warps. Whole warpgroups come first, which aligns them."""
    roles = (op for op in launch.body.ops if op.name == "role")
    return sorted(roles, key=lambda op: op.attrs["warps"] % WARPGROUP > 0)


@dataclass(frozen=True)
class Window:
    """The aligned vectors from which loads take each run of `width` elements, `step` apart along `axis`."""

    axis: int
    step: int
    width: int
    # How far each load starts from one aligned element; None if only its address will tell.
    offsets: dict[ir.Op, int | None]


@dataclass
class LaunchPlan:
    """Its tables are keyed by the launch's values and operations, so later passes change the IR in place."""

    launch: ir.Op
    chip: Chip
    debug: bool
    early: ir.EarlyStart | None  # the kernel's `tw.start_early`, where it is honoured

    # Of each tile that is kept in registers, each memory access, and each MMA's left operand in registers.
    layouts: dict[ir.Value | ir.Op, Layout] = field(default_factory=dict)
    positions: dict[ir.Op, Layout] = field(default_factory=dict)  # as each sparse MMA takes them
    rematerialized: set[ir.Value] = field(default_factory=set)  # cheap functions of the index, with no layout
    packed: set[ir.Value] = field(default_factory=set)  # 16-bit tiles that are held two to a register
    half2: set[ir.Value] = field(default_factory=set)  # and those that are computed two at a time if possible
    routes: dict[ir.Op, Route] = field(default_factory=dict)  # of each gather from a tile that has a layout

    scratch: dict[ir.Op, ir.Value] = field(default_factory=dict)  # for what warps tell each other
    transfers: dict[ir.Value, ir.Op] = field(default_factory=dict)  # arrays that convert, and for what
    shared: dict[ir.Value, SharedLayout] = field(default_factory=dict)
    # Of each shared array and array of events; and for a cluster's reduction, of its event.
    offsets: dict[ir.Value, int] = field(default_factory=dict)
    shared_bytes: int = 0

    tma_copies: dict[ir.Op, Boxes] = field(default_factory=dict)
    cp_async: dict[ir.Op, int] = field(default_factory=dict)  # the elements that each instruction takes
    windows: dict[ir.Op, Window] = field(default_factory=dict)  # of shifted and strided loads

    @property
    def roles(self) -> list[ir.Op]:
        return roles_of(self.launch)

    def notes(self, op: ir.Op) -> list[str]:
        """What the tables hold of an operation, for a dump."""
        found = [str(layout)] if (layout := self.layouts.get(op.results[0] if op.results else op)) else []
        for x in op.results:
            found += [name for name in ("rematerialized", "packed", "half2") if x in getattr(self, name)]
            if shared := self.shared.get(x):
                found.append(
                    f"{shared.nbytes} bytes, contiguous axis {shared.inner}, swizzle {shared.swizzle}"
                )
            if x in self.offsets:
                found.append(f"at byte {self.offsets[x]}")
        if boxes := self.tma_copies.get(op):
            found.append(f"TMA, {ir.format_shape(boxes.counts)} boxes of {ir.format_shape(boxes.sizes)}")
        if op in self.cp_async:
            found.append(f"cp.async, {self.cp_async[op]} elements at a time")
        return found
