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
from tilewright.passes.remarks import Misses
from tilewright.passes.schedule.scheduler import schedule
from tilewright.passes.target import Chip


@dataclass(frozen=True)
class LaunchPlan:
    """Where everything of one launch is kept."""

    chip: Chip
    placement: Placement
    shared: dict[ir.Value, shared_layouts.SharedLayout]
    memory: smem_alloc.SharedPlan
    barriers: set[ir.Op]
    tma_copies: dict[ir.Op, tma_boxes.Boxes]


@dataclass(frozen=True)
class Lowered:
    """`scheduled` is the explicit program; `kernel` is the same with layout conversions, ready to emit."""

    chip: Chip
    debug: bool
    scheduled: ir.Kernel
    kernel: ir.Kernel
    plans: dict[ir.Op, LaunchPlan]
    plain: ir.Kernel  # as the scheduler got it
    misses: Misses


def lower(kernel: ir.Kernel, chip: Chip, debug: bool = False) -> Lowered:
    resources.check_tiles(kernel, chip)
    plain = expand_bits(outline(flatten_nests(simplify(kernel))), has_binary_mma=chip.name.startswith("sm_"))
    cores = chip.tensor_cores
    if chip.max_stages:
        plain = swap_sides(plain, cores)
    if not cores.is_exact:
        cores = ScalarCores.of(plain) or cores
    plain = skip_idle_masks(hoist(shorten_exponentials(plain)), cores)
    chip = replace(chip, tensor_cores=cores.for_kernel(plain))
    # Conversions need shared memory too, and how much is known only once the loop is scheduled.
    for max_stages in range(chip.max_stages, -1, -1):
        scheduled = schedule(plain, chip, max_stages, misses := Misses())
        if chip.tensor_cores.is_asynchronous:
            skip_zeroing(scheduled)
        ir.verify(scheduled)
        final = expand_networks(scheduled if debug else _WithoutChecks().run(scheduled))
        try:
            plans = {op: _plan(op, chip) for op in list(final.body.walk()) if op.name == "launch"}
        except smem_alloc.SharedMemoryFull:
            if max_stages == 0 or kernel.options.stages:
                raise
            continue
        ir.verify(final)
        break
    return Lowered(chip, debug, scheduled, final, plans, plain, misses)


class _WithoutChecks(ir.Rewriter):
    def visit(self, op: ir.Op) -> None:
        if op.name not in ("check", "breakpoint"):
            self.copy(op)


def _plan(launch: ir.Op, chip: Chip) -> LaunchPlan:
    resources.check_roles(launch, chip)
    placement, roles = Placement(), resources.roles_of(launch)
    for role in roles:
        if chip.tensor_cores.is_asynchronous:
            retire_register_operands(role)
        infer_layouts(role, placement, chip.tensor_cores)
        insert_conversions(role, placement)
    resources.check_registers(launch, placement)
    shared = shared_layouts.choose(launch, chip.tensor_cores)
    memory = smem_alloc.plan(launch, shared, placement.scratch, chip)
    ranges = {
        array: (memory.offsets[array], memory.offsets[array] + shared[array].nbytes) for array in shared
    }
    tma_copies = tma_boxes.tma_copies(launch, shared) if chip.is_hopper else {}
    if chip.is_hopper:
        insert_proxy_fences(launch, tma_copies, chip.tensor_cores.is_asynchronous)
    barriers = {op for role in roles for op in Barriers(role, ranges, placement.scratch).before}
    return LaunchPlan(chip, placement, shared, memory, barriers, tma_copies)
