"""Writes a lowered kernel as a module: one function for each launch, and the host program."""

from __future__ import annotations

import math
import re

from tilewright import ir
from tilewright.backends import host
from tilewright.backends.cuda import (
    bits,
    cluster_tiles,
    copies,
    debugging,
    events,
    fma,
    instrument,
    lane_arrivals,
    memory,
    mma_sync,
    named_barriers,
    pdl,
    remat,
    signals,
    thread_copies,
    votes,
    wgmma,
)
from tilewright.backends.cuda.arguments import Arguments, Unit
from tilewright.backends.cuda.module import Function, Module
from tilewright.backends.cuda.role import Role, Rule
from tilewright.backends.expressions import bare, times
from tilewright.backends.simt import control, tiles
from tilewright.backends.writer import Writer, function_name
from tilewright.passes.analysis import resources
from tilewright.passes.layout.cluster_tiles import all_warps, spread_in
from tilewright.passes.layout.smem_alloc import EVENT_BYTES
from tilewright.passes.layout.tma_boxes import needs_threads
from tilewright.passes.pipeline import LaunchPlan, Lowered
from tilewright.passes.target import WARP

_MOST_ARRIVALS = (1 << 20) - 1


def _block_index(role: Role, op: ir.Op) -> None:
    spread = spread_in(role.launch)
    tiles.define_scalar(role, op.result, f"blockIdx.x / {spread}" if spread > 1 else "blockIdx.x")


RULES: dict[str, Rule] = {
    **tiles.RULES, **control.RULES, **memory.RULES, **events.RULES, **copies.RULES, **bits.RULES,
    **debugging.RULES, **instrument.RULES, **signals.RULES, **votes.RULES, "block_index": _block_index,
}  # fmt: skip


def emit(lowered: Lowered) -> Module:
    kernel = lowered.kernel
    pointers = host.pointer_places(kernel, spare=1)  # the report buffer comes last
    unit, stem = Unit(pointers, lowered.debug, lowered.chip), function_name(kernel)
    writers = {
        launch: _FunctionWriter(f"{stem}{f'_{i}' * (i > 0)}", launch, plan, unit, kernel.early)
        for i, (launch, plan) in enumerate(lowered.plans.items())
    }
    texts, is_early = [], False
    for writer in writers.values():
        texts.append(writer.write(is_early))
        is_early = writer.function().starts_early
    code = "\n".join(texts)

    def describe(launch: ir.Op, values: host.HostWriter) -> str:
        arguments = writers[launch].arguments.for_host(values)
        blocks = times(values[launch.operands[0]], spread_in(launch))
        return f"{list(writers).index(launch)}, {blocks}, {arguments}"

    source = "\n\n".join([*unit.helpers.needed_by(code), code])
    functions = [writer.function() for writer in writers.values()]
    program = host.HostWriter(describe).write(kernel)
    return Module(lowered.chip.name, source, functions, program, unit.sites, kernel.location)


class _FunctionWriter:
    def __init__(
        self, name: str, launch: ir.Op, plan: LaunchPlan, unit: Unit, start: ir.EarlyStart | None
    ) -> None:
        self._name, self._launch, self._plan = name, launch, plan
        self._early = start if plan.chip.is_hopper and not unit.debug else None
        self._reserved_registers = self._early.registers if self._early else None
        if self._early:
            pdl.check_reserves(self._early, launch, plan.chip)
        self.arguments = Arguments(launch, unit)
        self._is_hopper = plan.chip.is_hopper
        cores = plan.chip.tensor_cores
        rules = RULES | (fma if cores.is_exact else wgmma if cores.is_asynchronous else mma_sync).RULES
        rules |= debugging.guards(RULES) if unit.debug else {}
        self._common = Role(launch, launch, plan, self.arguments, unit, rules)
        self._roles = [
            Role(launch, op, plan, self.arguments, unit, rules) for op in resources.roles_of(launch)
        ]
        self._threads = WARP * sum(role.op.attrs["warps"] for role in self._roles)
        self._spread = spread_in(launch)
        self._cluster: int = launch.attrs["cluster"]
        self._events = [op.result for op in launch.body.ops if op.name == "events"]
        self._registers = resources.registers_at_launch(launch)
        self._trades_registers = any(
            (role.op.attrs["registers"] or 0) > self._registers + 1 for role in self._roles
        )
        self._weights = dict.fromkeys(self._events, 1)
        for i, role in enumerate(self._roles):
            self._prepare(role, i)
        named = {} if unit.debug else named_barriers.find(self._roles)  # a named barrier cannot time out
        self._late_waiters = self._find_late_waiters()
        for role in self._roles:
            role.handoffs, role.votes = named, votes.find(role)

    def _prepare(self, role: Role, number: int) -> None:
        ops = list(role.op.body.walk())
        by_threads = [
            op
            for op in ops
            if op.name[:5] == "copy_" and op.operands and needs_threads(self._plan.tma_copies.get(op))
        ]
        is_wide = by_threads or any(op.name == "mma_wait" or any(x.is_tile for x in op.results) for op in ops)
        role.is_solo, role.warps = not is_wide, role.warps if is_wide else 1
        role.barrier_id, role.event_weights = number + 1 if self._roles[1:] else 0, self._weights
        role.lane_arrivals = lane_arrivals.find(role, self._roles)
        for op in ops:
            if op.name == "arrive" or (op.name == "copy_in" and op in by_threads):
                is_by_lanes = thread_copies.vectors(role, op) or op.operands[-2] in role.lane_arrivals
                arrivers = role.warps * (WARP if is_by_lanes else 1)
                self._weights[op.operands[-2]] = math.lcm(self._weights[op.operands[-2]], arrivers)

    def _find_late_waiters(self) -> dict[Role, ir.Op]:
        """The producers that wait for the previous kernel only at their first copy. Another role must not."""
        common = [op for op in self._launch.body.ops if op.name != "role"]
        if not self._is_hopper or self._early or self._common.unit.debug or pdl.first_dependent(common, ()):
            return {}
        found = {x: op for x in self._roles if x.is_solo and (op := pdl.first_in_producer(x.op))}
        return found if len(found) < len(self._roles) else {}

    @property
    def _starts_early(self) -> bool:
        """It pays for a kernel with events and tensor maps to set up, and for a second pass after one."""
        has_setup = bool(self._events and self.arguments.maps)
        return has_setup or self._follows_early_starter or self._early is not None

    def function(self) -> Function:
        asked = sum(WARP * role.op.attrs["warps"] * (role.op.attrs["registers"] or 0) for role in self._roles)
        least = -(-asked // self._threads) if self._trades_registers else 0
        given = self.arguments
        reserved_bytes = self._early.shared_bytes if self._early else None
        nbytes = max(self._plan.memory.nbytes, reserved_bytes or 0)
        return Function(
            self._name,
            self._threads,
            self._cluster * self._spread,
            nbytes,
            given.maps,
            given.pointers,
            given.scalar_codes,
            self._reserved_registers or least,
            self._starts_early,
            self._reserved_registers is not None or reserved_bytes is not None,
        )

    def write(self, follows_early_starter: bool) -> str:
        self._follows_early_starter = follows_early_starter
        control.write_ops(self._common, [op for op in self._launch.body.ops if op.name != "role"])
        for role in self._roles:
            self._write_role(role)
        out = Writer()
        with out.braces(f"struct {self._name}_arguments"):
            for field in self.arguments.fields():
                out.line(field)
        out.lines[-1] += ";"
        together = self._cluster * self._spread
        cluster = f"__cluster_dims__({together}, 1, 1) " * (together > 1)
        out.line("")
        # With one block to a multiprocessor, the assembler may use all the registers that there are.
        is_alone = len(self._roles) > 1 or 2 * self._plan.memory.nbytes > self._plan.chip.shared_bytes
        resident = ", 1" if is_alone else ", 2" * any(map(cluster_tiles.must_leave_room, self._roles))
        bounds = f"__launch_bounds__({self._threads}{resident})"
        if self._reserved_registers:
            bounds = f"__maxnreg__({self._reserved_registers})"
        out.line(f'extern "C" __global__ {cluster}{bounds}')
        with out.braces(f"void {self._name}(const __grid_constant__ {self._name}_arguments arguments)"):
            self._write_start(out)
            self._write_dispatch(out)
            if self._cluster > 1 and self._launch.attrs["exit_sync"]:
                out.line("sync_warp();")
                out.line("sync_cluster();  // a block must outlive its partners' last signals to it")
        return out.text()

    def _write_role(self, role: Role) -> None:
        events.declare_state(role)
        if self._early:
            role.first_dependent = pdl.first_dependent(role.op.body.ops, self._early.settled)
        elif role in self._late_waiters:
            role.first_dependent = self._late_waiters[role]
        else:  # what a role reads early must not be put off
            if self._late_waiters:
                role.line("wait_for_previous_kernel();")
                role.line("let_next_kernel_start();")
            role.exceptions = remat.rules(role)
        (cluster_tiles.write_ops if role.blocks > 1 else control.write_ops)(role, role.op.body.ops)
        names = {op.name for op in role.op.walk()}
        if "mma" in names and self._plan.chip.tensor_cores.is_asynchronous:
            role.line("mma_wait<0>();")
        if "copy_out" in names and self._is_hopper:
            with role.only_if(*role.elected):
                role.line("bulk_wait_read<0>();")
        if self._early and role.first_dependent is None:
            role.line("wait_for_previous_kernel();  // the next kernel waits only for this one")
        if role.unit.debug and self._events:
            role.line(f"if (gave_up) let_copies_land({self.arguments.report()});")

    def _write_start(self, out: Writer) -> None:
        for line in self.arguments.unpacking():
            out.line(line)
        out.line("const int lane = threadIdx.x % 32, block_warp = warp_index();")
        if count := self._reserved_registers:
            out.line(
                f"grow_registers<{count}>();  // it changes nothing, but the assembler then takes them all"
            )
        if self._common.unit.debug:
            out.line("bool gave_up = false;")
        if self._plan.memory.nbytes:
            out.line("const u32 shared = shared_address(shared_memory);")
        if self._cluster > 1:
            out.line(f"const int rank = blockIdx.x % {self._cluster};")
        if self._events:
            with out.braces("if (threadIdx.x == 0)"):
                for address in self.arguments.map_addresses:
                    out.line(f"prefetch_map({address});")
                for array in self._events:
                    count = array.definition.attrs["arrivals"] * self._weights[array]
                    if count > _MOST_ARRIVALS:
                        raise ir.CompileError(
                            "these events have too many arrivals", array.definition.location
                        )
                    event = self._common.shared_address(array, f"{EVENT_BYTES} * i")
                    out.line(f"for (int i = 0; i < {array.type.size}; i++) event_init({event}, {count});")
                if self._is_hopper:
                    out.line("fence_event_init();")
            out.line("sync_cluster();" if self._cluster > 1 else "sync_block();")
        if self._starts_early and not self._late_waiters:
            common = [op for op in self._launch.body.ops if op.name != "role"]
            if self._early is None or pdl.first_dependent(common, self._early.settled):
                out.line("wait_for_previous_kernel();")
            out.line("let_next_kernel_start();")
        for line in self._common.out.lines:
            out.line(line)

    def _write_dispatch(self, out: Writer) -> None:
        """One if/else over the roles: the assembler honours register budgets only in that form."""
        first = 0
        for role in self._roles:
            last, budget = first + role.op.attrs["warps"], role.op.attrs["registers"]
            is_last = role is self._roles[-1]
            with out.braces(("else " * (first > 0) + f"if (block_warp < {last})" * (not is_last)).strip()):
                out.line(f"// Role {re.sub(r'[^ -Z_a-z]|[?]', '', role.op.attrs['name'])}")
                if self._trades_registers and budget != self._registers:
                    out.line(f"{'grow' if budget > self._registers else 'shrink'}_registers<{budget}>();")
                thread, warp = (f" - {n * first}" * (first > 0) for n in (WARP, 1))
                if role.blocks > 1:
                    thread, warp = (f" + blockIdx.x % {role.blocks} * {n * last}" for n in (WARP, 1))
                out.line(f"const int thread = threadIdx.x{thread}, warp = block_warp{warp};")
                out.line(f"assume(0 <= warp && warp < {all_warps(role.op)});")
                for definition, name in role.prologue.items():
                    out.line(f"const int {name} = {bare(definition)};")
                with out.braces("if (thread == 0)" * role.is_solo):
                    for line in role.out.lines:
                        out.line(line)
            first = last
