"""Rewrites the plain level into the explicit one: each `parallel` loop becomes a launch with roles."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tilewright import ir
from tilewright.ir.ordering import has_spin_loop
from tilewright.ir.signals import has_signals
from tilewright.ir.tiling import TileOrder
from tilewright.passes.analysis.aliasing import groups_touched
from tilewright.passes.analysis.resources import Usage
from tilewright.passes.expand.lower_dot import DotLowering
from tilewright.passes.layout.cluster_tiles import spread_of
from tilewright.passes.plain.licm import hoist_invariants
from tilewright.passes.remarks import Miss, Misses
from tilewright.passes.schedule.buffers import Buffer, BufferGroup
from tilewright.passes.schedule.chosen_operands import sink_into_branches
from tilewright.passes.schedule.consumer import Consumer
from tilewright.passes.schedule.epilogue import Epilogue, Staging
from tilewright.passes.schedule.epilogue_overlap import EpilogueOverlap, OverlappingConsumer, start_mmas_first
from tilewright.passes.schedule.load_plan import LoadPlan
from tilewright.passes.schedule.loop_schedule import Schedule
from tilewright.passes.schedule.multistage import MultistagePipeline
from tilewright.passes.schedule.producer import Producer
from tilewright.passes.schedule.reuse import InterchangedOrder, order_for_reuse
from tilewright.passes.schedule.ring import Ring
from tilewright.passes.schedule.speculation import speculate_loads
from tilewright.passes.schedule.stages import Estimate, choose_schedule, epilogues_of
from tilewright.passes.schedule.streaming import needs_rings, with_rings
from tilewright.passes.schedule.taken_steps import visit_only_taken_steps
from tilewright.passes.schedule.tile_scheduler import MAX_TILES, CausalOrder, causal_axis, snake_order
from tilewright.passes.target import WARPGROUP, Chip

_CausalAxes = dict[ir.Op, tuple[int, bool] | None]
_SHARED = Miss(
    "The loop shares its launch with another, and only a launch of one loop overlaps its epilogue."
)


def schedule(
    kernel: ir.Kernel,
    chip: Chip,
    misses: Misses,
    usage_of: Callable[[ir.Kernel, Sequence[Schedule]], Usage],
    debug: bool,
) -> tuple[ir.Kernel, list[Schedule]]:
    """`usage_of` lays out an explicit kernel. Each fast path that is refused is noted in `misses`."""
    found = [causal_axis(grid) for grid in _grids(kernel)]  # while each loop still has its range
    if chip.max_stages:
        written, kernel = kernel, visit_only_taken_steps(kernel, chip.tensor_cores)
        kernel = sink_into_branches(kernel, chip.tensor_cores)
        kernel = kernel if debug else speculate_loads(kernel, chip.tensor_cores)
        if kernel is not written:  # what a branch held is now done at each step
            kernel = hoist_invariants(kernel)
    causal_axes = dict(zip(_grids(kernel), found, strict=True))

    def estimate(loops: Sequence[Schedule]) -> Usage:
        return usage_of(_OneLaunch(loops, kernel, chip, causal_axes).run(kernel), loops)

    scheduler = _Scheduler(kernel, chip, causal_axes, misses, estimate)
    return scheduler.run(kernel), scheduler.schedules


def _grids(kernel: ir.Kernel) -> list[ir.Op]:
    return [op for op in kernel.body.walk() if op.name == "parallel"]


class _Scheduler(ir.Rewriter):
    def __init__(
        self, kernel: ir.Kernel, chip: Chip, causal_axes: _CausalAxes, misses: Misses, estimate: Estimate
    ) -> None:
        super().__init__()
        self._options, self._chip, self._estimate = kernel.options, chip, estimate
        self._cores, self._misses, self.causal_axes = chip.tensor_cores, misses, causal_axes
        self._kernel = kernel
        self.schedules: list[Schedule] = []
        self.overlapping: list[ir.Block] = []
        self._sm_count = self.b.add("param", [], [ir.INDEX], slot=0).result
        self._sm_count.name, self._sm_count.facts, self._sm_count.host = "sm_count", ir.Facts(1, 1024), True

    def run(self, kernel: ir.Kernel) -> ir.Kernel:
        scheduled = super().run(kernel)
        for body in self.overlapping:  # only now is its dead code gone
            start_mmas_first(body)
        return scheduled

    def copy_block(self, owner: ir.Op, block: ir.Block) -> ir.Block:
        if owner.name == "role":
            return DotLowering(self, block, owner.attrs["warps"], self._cores, self._misses).copy_block(
                owner, block
            )
        return super().copy_block(owner, block)

    def visit_all(self, ops: Iterable[ir.Op]) -> None:
        """Neighbouring loops share a launch, if they are independent and need the same from it."""
        together: list[Schedule] = []
        for op in ops:
            if op.name == "parallel":
                schedule = choose_schedule(op, self._kernel, self._chip, self._estimate)
                if together and not self._can_join(together, schedule):
                    self._launch(together)
                together.append(schedule)
                continue
            if op.blocks:
                self._launch(together)
            super().visit_all([op])
        self._launch(together)

    def _can_join(self, earlier: Sequence[Schedule], schedule: Schedule) -> bool:
        plan, lead = schedule.plan, earlier[0]
        before, now = [other.plan.loop for other in earlier], [plan.loop]
        if has_signals([*before, *now]):  # a flag speaks for whole loops, and a wait must not hold a block
            return False
        for writer, other in ((before, now), (now, before)):
            if groups_touched(writer, written=True) & groups_touched(other):
                return False
        is_quiet = not any(op.name in ("print", "breakpoint") for op in plan.loop.walk())
        needs = [
            (*self._needs(x.plan), x.blocks_per_sm, x.budgets, *x.depths.values()) for x in (lead, schedule)
        ]
        if not is_quiet or needs[0] != needs[1]:
            return False
        most = self._chip.shared_between(lead.blocks_per_sm).shared_bytes
        return not plan.groups or self._estimate([*earlier, schedule]).shared_bytes <= most

    def _needs(self, plan: LoadPlan) -> tuple[Any, ...]:
        """What loops must agree on to share their roles, rings and staging."""
        cluster, _, multicast = self._cluster(plan)
        stages = [
            (
                group.is_innermost,
                group.host and plan.groups.index(group.host),
                [(x.type, _contiguous(x.view), x in multicast, x.overshot_axes()) for x in group.buffers],
            )
            for group in plan.groups
        ]
        subtiles = [(e.subtile, _contiguous(ir.View.of(e.store.operands[0]))) for e in self._epilogues(plan)]
        return plan.warps, plan.gathers, cluster, self._spread(plan.loop), stages, subtiles

    def _spread(self, loop: ir.Op) -> int:
        return spread_of(loop, self._options, self._chip)

    def _epilogues(self, plan: LoadPlan) -> list[Epilogue]:
        return epilogues_of(plan)

    def _cluster(self, plan: LoadPlan) -> tuple[int, int, list[Buffer]]:
        """The cluster's size, the axis along which it lies, and the buffers that are multicast."""
        # Only on request: on an H100, multicast made no GEMM that was tried faster.
        size = self._options.cluster or 1
        if size == 1 or not plan.groups or not plan.graph.has_producer or has_spin_loop(plan.loop):
            return 1, 0, []
        choices = [(axis, plan.shared_along(axis)) for axis in range(len(plan.loop.operands))]
        axis, shared = max(choices, key=lambda choice: sum(x.type.nbytes for x in choice[1]))
        if not shared:
            reason = (
                f"`cluster={size}` has nothing to share: along each axis of this loop, neighbouring tiles "
                "have no operand in common, or may take different paths, print or assert."
            )
            plan.misses.note(plan.loop, "stages", Miss(reason, "Leave out `cluster=`."))
            return 1, 0, []
        return size, axis, shared

    def _order(self, plan: LoadPlan) -> TileOrder:
        cluster, axis, _ = self._cluster(plan)
        sizes, steps = self.all(plan.loop.operands), plan.loop.attrs["steps"]
        if has_spin_loop(plan.loop):  # an iteration may wait for any that comes before it
            return TileOrder(sizes, steps, band=1)
        if cluster == 1 and (causal := self.causal_axes[plan.loop]):
            is_persistent = bool(plan.groups) and plan.graph.has_producer
            return CausalOrder(sizes, steps, axis=causal[0], grows=causal[1], is_persistent=is_persistent)
        return order_for_reuse(plan, TileOrder(sizes, steps, cluster, axis))

    def _launch(self, schedules: list[Schedule]) -> None:
        """The loops of a launch share its rings."""
        if schedules:
            self.b.location = schedules[0].plan.loop.location
            if schedules[0].has_producer:
                self._warp_specialized(schedules)
            elif rings := self._with_rings(schedules):
                self._streaming(rings, schedules[0])
                schedules[0] = rings
            else:
                self._one_tile_each(schedules)
            self.schedules += schedules
            for schedule in schedules:
                self._misses.update(schedule.plan.misses)
            schedules.clear()

    def _with_rings(self, schedules: Sequence[Schedule]) -> Schedule | None:
        is_alone = len(schedules) == 1 and not schedules[0].depths
        return with_rings(schedules[0], self._kernel, self._chip, self._estimate) if is_alone else None

    def _streaming(self, rings: Schedule, plain: Schedule) -> None:
        b, tiles = self.b, self._order(plain.plan).count(self.b)
        is_few = needs_rings(self, rings, tiles, self._sm_count, self._chip)
        if self._options.stages or isinstance(is_few, ir.Const):
            self._one_tile_each([plain if ir.is_const(is_few, False) and not self._options.stages else rings])
            return
        versions = []
        for schedule, grid in ((rings, "few"), (plain, "many")):
            with b.block() as version:
                self._one_tile_each([schedule])
            version.ops[-1].attrs["for_tiles"] = grid
            versions.append(version)
        b.add("if", [is_few], [], versions)

    @contextmanager
    def _region(self, name: str, /, *operands: ir.Value, **attrs: Any) -> Iterator[None]:
        location = self.b.location
        with self.b.block() as body:
            yield
        self.b.location = location
        self.b.add(name, operands, [], [body], **attrs)

    def _block_index(self, blocks: ir.Value) -> ir.Value:
        index = self.b.add("block_index", [], [ir.INDEX]).result
        index.name, index.facts = "block", ir.Facts(0, max(min(blocks.facts.high, (1 << 31) - 1) - 1, 0))
        return index

    def _first_ids(self, orders: Sequence[TileOrder]) -> list[ir.Value]:
        """The id of each loop's first tile among the tiles of all the loops, and last their total."""
        first_ids: list[ir.Value] = [ir.Const(0)]
        for order in orders:
            first_ids.append(self.b.apply("add", first_ids[-1], order.count(self.b)))
        return first_ids

    def _iteration(
        self, body: ir.Rewriter, loop: ir.Op, order: TileOrder, tile_id: ir.Value, block: ir.Value
    ) -> None:
        self.b.location = loop.location
        body.bind(loop.body.args, order.starts(self.b, tile_id, block))
        body.visit_all(loop.body.ops)

    def _rings(self, schedule: Schedule) -> list[Ring]:
        """The ring of each group."""
        groups, hosted, (cluster, _, multicast) = schedule.plan.groups, {}, self._cluster(schedule.plan)
        for host in (group for group in groups if not group.host):
            users = [host, *(group for group in groups if group.host is host)]
            partners = cluster if any(x in multicast for group in users for x in group.buffers) else 1
            hosted[host] = Ring(self.b, users, schedule.depths[host], partners, by_tma=schedule.has_producer)
        return [hosted[group.host or group] for group in groups]

    def _one_tile_each(self, schedules: Sequence[Schedule]) -> None:
        loops = [schedule.plan for schedule in schedules]
        b, orders, warps = self.b, [self._order(plan) for plan in loops], loops[0].warps
        first_ids = self._first_ids(orders)
        with self._region(
            "launch", first_ids[-1], cluster=1, exit_sync=True, **_attributes(schedules[0], orders[0])
        ):
            block = self._block_index(first_ids[-1])

            stages = self._rings(schedules[0])

            def run(i: int) -> None:
                tile_id, loop = b.apply("max", b.apply("sub", block, first_ids[i]), 0), loops[i].loop
                body = MultistagePipeline(self, loops[i], dict(zip(loops[i].groups, stages, strict=True)))
                self._iteration(body, loop, orders[i], tile_id, block)

            spread = {"spread": size} if (size := self._spread(loops[0].loop)) > 1 else {}
            with self._region("role", name="main", warps=warps, registers=None, **spread):
                if len(loops) == 1:
                    run(0)
                for i in range(len(loops) if len(loops) > 1 else 0):
                    with b.when(
                        b.apply(
                            "and", b.apply("ge", block, first_ids[i]), b.apply("lt", block, first_ids[i + 1])
                        )
                    ):
                        run(i)

    def _warp_specialized(self, schedules: Sequence[Schedule]) -> None:
        loops = [schedule.plan for schedule in schedules]
        b, orders, lead = self.b, [self._order(plan) for plan in loops], loops[0]
        first_ids, cluster = self._first_ids(orders), self._cluster(lead)[0]
        places = b.apply("mul", self._sm_count, schedules[0].blocks_per_sm)
        available = b.apply("max", b.apply("floordiv", places, cluster), 1)
        # The fewest clusters that need no more waves: the rest would only compete for power and cache.
        clusters = b.ceil_div(first_ids[-1], b.apply("max", b.ceil_div(first_ids[-1], available), 1))
        is_causal = len(loops) == 1 and isinstance(orders[0], CausalOrder)
        clusters = b.apply("min", first_ids[-1] if is_causal else clusters, available)
        producer_budget, consumer_budget = schedules[0].budgets or (None, None)
        blocks, stride = b.apply("mul", clusters, cluster), b.apply("max", clusters, 1)
        # Tiles that the order cannot count are refused at launch, as that many blocks would be.
        grid = b.apply("select", b.apply("gt", first_ids[-1], MAX_TILES), first_ids[-1], blocks)
        with self._region(
            "launch", grid, cluster=cluster, exit_sync=True, **_attributes(schedules[0], orders[0])
        ):
            block = self._block_index(blocks)
            rings = self._rings(schedules[0])
            stagings = {form: Staging(b, form[0]) for form in dict.fromkeys(self._needs(lead)[-1])}

            def staging(epilogue: Epilogue) -> Staging:
                return stagings[epilogue.subtile, _contiguous(ir.View.of(epilogue.store.operands[0]))]

            def rings_of(schedule: Schedule) -> dict[BufferGroup, Ring]:
                return dict(zip(schedule.depths, rings, strict=True))

            def producer(schedule: Schedule) -> ir.Rewriter:
                return Producer(
                    self, schedule.plan.graph, rings_of(schedule), self._cluster(schedule.plan)[2]
                )

            def consumer(schedule: Schedule) -> ir.Rewriter:
                staged = {epilogue: staging(epilogue) for epilogue in self._epilogues(schedule.plan)}
                return Consumer(self, schedule, rings_of(schedule), staged)

            def tile_range(order: TileOrder, first: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
                # Each loop starts with the cluster after the one that took the last loop's last tile.
                tile_id = b.apply("floordiv", block, cluster)
                if not ir.is_const(first, 0):
                    tile_id = b.apply("mod", b.apply("sub", tile_id, first), stride)
                return tile_id, b.apply("min", order.count(b), MAX_TILES), stride

            def role(
                name: str, warps: int, registers: int | None, body: Callable[[Schedule], ir.Rewriter]
            ) -> None:
                with self._region("role", name=name, warps=warps, registers=registers):
                    for schedule, order, first in zip(schedules, orders, first_ids, strict=False):
                        bounds = tile_range(order, first)
                        with snake_order(b, *bounds) if is_causal else b.loop(*bounds, "tile_id") as tile_id:
                            self._iteration(body(schedule), schedule.plan.loop, order, tile_id, block)

            role("producer", WARPGROUP if producer_budget or lead.gathers else 1, producer_budget, producer)
            overlap = self._epilogue_overlap(schedules)
            if overlap is None or is_causal:
                role("consumer", lead.warps, consumer_budget, consumer)
                return
            (only,) = schedules
            staged = {epilogue: staging(epilogue) for epilogue in overlap.strips.epilogues}
            overlapping = OverlappingConsumer(self, only, rings_of(only), staged, overlap)
            with self._region("role", name="consumer", warps=lead.warps, registers=consumer_budget):
                self.overlapping.append(
                    overlapping.tile_loop(orders[0], block, tile_range(orders[0], first_ids[0]))
                )

    def _epilogue_overlap(self, schedules: Sequence[Schedule]) -> EpilogueOverlap | None:
        for schedule in schedules:
            plan, epilogues = schedule.plan, self._epilogues(schedule.plan)
            found = EpilogueOverlap.of(schedule, epilogues)
            if isinstance(found, EpilogueOverlap) and len(schedules) == 1:
                return found
            for epilogue in epilogues if found else ():
                plan.misses.note(epilogue.store, "overlap", found if isinstance(found, Miss) else _SHARED)
        return None


class _OneLaunch(_Scheduler):
    """Makes only the launch that runs `loops`, for an estimate of its resources."""

    def __init__(self, loops: Sequence[Schedule], kernel: ir.Kernel, chip: Chip, causal: _CausalAxes) -> None:
        super().__init__(kernel, chip, causal, Misses(), lambda _: Usage())
        self._loops = loops

    def visit_all(self, ops: Iterable[ir.Op]) -> None:
        for op in ops:
            if op is self._loops[-1].plan.loop:
                self._launch(list(self._loops))
            elif op.name not in ("parallel", "launch"):
                super().visit_all([op])


def _attributes(schedule: Schedule, order: TileOrder) -> dict[str, Any]:
    attrs: dict[str, Any] = {"min_blocks": schedule.blocks_per_sm} if schedule.blocks_per_sm > 1 else {}
    if isinstance(order, InterchangedOrder):
        attrs["nesting"] = ", ".join(schedule.plan.loop.body.args[axis].name for axis in order.nesting)
    return attrs


def _contiguous(view: ir.View) -> tuple[bool, ...]:
    return tuple(view.is_contiguous(base) for base, _ in view.axes)
