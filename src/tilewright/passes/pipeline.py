"""Runs the passes in order."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright import ir
from tilewright.passes.analysis import resources
from tilewright.passes.expand.bits import expand_bits
from tilewright.passes.expand.lower_scan_sort import expand_networks
from tilewright.passes.layout import shared_layouts, smem_alloc, tma_boxes
from tilewright.passes.layout.assignment import Placement
from tilewright.passes.layout.barriers import Barriers
from tilewright.passes.layout.convert import insert_conversions
from tilewright.passes.layout.fma import ScalarCores
from tilewright.passes.layout.infer import infer_layouts
from tilewright.passes.layout.proxy_fences import insert_proxy_fences
from tilewright.passes.layout.wgmma_waits import retire_register_operands
from tilewright.passes.plain.exponentials import shorten_exponentials
from tilewright.passes.plain.licm import hoist
from tilewright.passes.plain.loop_collapse import flatten_nests
from tilewright.passes.plain.mask_elision import skip_idle_masks
from tilewright.passes.plain.outline import outline
from tilewright.passes.plain.simplify import simplify, skip_zeroing
from tilewright.passes.plain.swap_operands import swap_sides
from tilewright.passes.schedule.scheduler import schedule
from tilewright.passes.target import Architecture


@dataclass(frozen=True)
class LaunchPlan:
    """Where everything of one launch is kept."""

    architecture: Architecture
    placement: Placement
    shared: dict[ir.Value, shared_layouts.SharedLayout]
    memory: smem_alloc.SharedPlan
    barriers: set[ir.Op]
    tma_copies: dict[ir.Op, tma_boxes.Boxes]


@dataclass(frozen=True)
class Lowered:
    """`scheduled` is the explicit program; `kernel` is the same with layout conversions, ready to emit."""

    architecture: Architecture
    debug: bool
    scheduled: ir.Kernel
    kernel: ir.Kernel
    plans: dict[ir.Op, LaunchPlan]


def lower(kernel: ir.Kernel, architecture: Architecture, debug: bool = False) -> Lowered:
    resources.check_tiles(kernel, architecture)
    plain = expand_bits(
        outline(flatten_nests(simplify(kernel))), has_binary_mma=architecture.name.startswith("sm_")
    )
    cores = architecture.tensor_cores
    if architecture.most_stages:
        plain = swap_sides(plain, cores)
    if not cores.is_exact:
        cores = ScalarCores.of(plain) or cores
    plain = skip_idle_masks(hoist(shorten_exponentials(plain)), cores)
    architecture = replace(architecture, tensor_cores=cores.for_kernel(plain))
    # Conversions need shared memory too, and how much is known only once the loop is scheduled.
    for most_stages in range(architecture.most_stages, -1, -1):
        scheduled = schedule(plain, architecture, most_stages)
        if architecture.tensor_cores.is_asynchronous:
            skip_zeroing(scheduled)
        ir.verify(scheduled)
        final = expand_networks(scheduled if debug else _WithoutChecks().run(scheduled))
        try:
            plans = {op: _plan(op, architecture) for op in list(final.body.walk()) if op.name == "launch"}
        except smem_alloc.SharedMemoryFull:
            if most_stages == 0 or kernel.options.stages:
                raise
            continue
        ir.verify(final)
        break
    return Lowered(architecture, debug, scheduled, final, plans)


class _WithoutChecks(ir.Rewriter):
    def visit(self, op: ir.Op) -> None:
        if op.name not in ("check", "breakpoint"):
            self.copy(op)


def _plan(launch: ir.Op, architecture: Architecture) -> LaunchPlan:
    resources.check_roles(launch, architecture)
    placement, roles = Placement(), resources.roles_of(launch)
    for role in roles:
        if architecture.tensor_cores.is_asynchronous:
            retire_register_operands(role)
        infer_layouts(role, placement, architecture.tensor_cores)
        insert_conversions(role, placement)
    resources.check_registers(launch, placement)
    shared = shared_layouts.choose(launch, architecture.tensor_cores)
    memory = smem_alloc.plan(launch, shared, placement.scratch, architecture)
    ranges = {
        array: (memory.offsets[array], memory.offsets[array] + shared[array].nbytes) for array in shared
    }
    tma_copies = tma_boxes.tma_copies(launch, shared) if architecture.is_hopper else {}
    if architecture.is_hopper:
        insert_proxy_fences(launch, tma_copies, architecture.tensor_cores.is_asynchronous)
    barriers = {op for role in roles for op in Barriers(role, ranges, placement.scratch).before}
    return LaunchPlan(architecture, placement, shared, memory, barriers, tma_copies)
