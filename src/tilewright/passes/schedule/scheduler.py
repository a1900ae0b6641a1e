"""Rewrites the plain level into the explicit one: each `parallel` loop becomes a launch with roles."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tilewright import ir
from tilewright.ir.signals import has_signals
from tilewright.ir.tiling import BAND, TileOrder
from tilewright.passes.analysis.aliasing import groups_touched
from tilewright.passes.analysis.resources import MMA_OVERHEAD, choose_warps
from tilewright.passes.expand.lower_dot import DotLowering
from tilewright.passes.layout.cluster_tiles import spread_of
from tilewright.passes.remarks import Miss, Misses
from tilewright.passes.schedule.buffers import Buffer, BufferGroup
from tilewright.passes.schedule.consumer import Consumer
from tilewright.passes.schedule.dependences import DependenceGraph
from tilewright.passes.schedule.epilogue import Epilogue, Staging, slots_for
from tilewright.passes.schedule.epilogue_overlap import EpilogueOverlap, OverlappingConsumer, start_mmas_first
from tilewright.passes.schedule.load_plan import LoadPlan
from tilewright.passes.schedule.loop_schedule import Schedule
from tilewright.passes.schedule.multistage import MultistagePipeline
from tilewright.passes.schedule.producer import Producer
from tilewright.passes.schedule.ring import Ring
from tilewright.passes.schedule.taken_steps import visit_only_taken_steps
from tilewright.passes.schedule.tile_scheduler import MAX_TILES, CausalOrder, causal_axis, snake_order
from tilewright.passes.target import MAX_REGISTERS, WARPGROUP, Chip

# Registers for the producer and the consumers, where an even share would leave the consumers short.
_REGISTER_BUDGETS = {2 * WARPGROUP: (40, 232), 3 * WARPGROUP: (32, 160), 4 * WARPGROUP: (24, 112)}
# A producer that gathers needs registers for indices and addresses.
_GATHER_BUDGETS = {2 * WARPGROUP: (56, 224), 3 * WARPGROUP: (56, 152), 4 * WARPGROUP: (56, 104)}
_SPARE_REGISTERS = 32  # beside an accumulator; with fewer, `ptxas` may spill and serialise the MMAs
_SHARED = Miss(
    "The loop shares its launch with another, and only a launch of one loop overlaps its epilogue."
)


def schedule(
    kernel: ir.Kernel, chip: Chip, max_stages: int, misses: Misses
) -> tuple[ir.Kernel, list[Schedule]]:
    """With `max_stages` 0, nothing is pipelined. Each fast path that is refused is noted in `misses`."""
    causal_axes = [causal_axis(grid) for grid in _grids(kernel)]  # while each loop still has its range
    kernel = visit_only_taken_steps(kernel, chip.tensor_cores) if max_stages else kernel
    scheduler = _Scheduler(kernel, chip, max_stages, misses)
    scheduler.causal_axes = dict(zip(_grids(kernel), causal_axes, strict=True))
    scheduled = scheduler.run(kernel)
    for body in scheduler.overlapping:  # only now is its dead code gone
        start_mmas_first(body)
    return scheduled, scheduler.schedules


def _grids(kernel: ir.Kernel) -> list[ir.Op]:
    return [op for op in kernel.body.walk() if op.name == "parallel"]


class _Scheduler(ir.Rewriter):
    def __init__(self, kernel: ir.Kernel, chip: Chip, max_stages: int, misses: Misses) -> None:
        super().__init__()
        self._options, self._chip, self._max_stages = kernel.options, chip, max_stages
        self._cores, self._misses = chip.tensor_cores, misses
        self.causal_axes: dict[ir.Op, tuple[int, bool] | None] = {}
        self.schedules: list[Schedule] = []
        self.overlapping: list[ir.Block] = []
        self._sm_count = self.b.add("param", [], [ir.INDEX], slot=0).result
        self._sm_count.name, self._sm_count.facts, self._sm_count.host = "sm_count", ir.Facts(1, 1024), True

    def copy_block(self, owner: ir.Op, block: ir.Block) -> ir.Block:
        if owner.name == "role":
            return DotLowering(self, block, owner.attrs["warps"], self._cores, self._misses).copy_block(
                owner, block
            )
        return super().copy_block(owner, block)

    def visit_all(self, ops: Iterable[ir.Op]) -> None:
        """Neighbouring loops share a launch, if they are independent and need the same from it."""
        together: list[LoadPlan] = []
        for op in ops:
            if op.name == "parallel":
                plan = self._plan(op)
                if together and not self._can_join(together, plan):
                    self._launch(together)
                together.append(plan)
                continue
            if op.blocks:
                self._launch(together)
            super().visit_all([op])
        self._launch(together)

    def _plan(self, loop: ir.Op) -> LoadPlan:
        warps = self._options.warps or choose_warps(loop, self._cores, self._spread(loop))
        plan = LoadPlan(DependenceGraph(loop), warps, self._cores)
        no_gathers = self._why_no_gathers(plan) if plan.gathers else None
        if no_gathers:
            plan = LoadPlan(plan.graph, warps, self._cores, no_gathers)
        if no_biases := self._why_no_biases(plan):
            plan = LoadPlan(plan.graph, warps, self._cores, no_gathers, no_biases)
        if not plan.groups:
            return plan
        stages, limit = self._stage_limit(plan)
        if not stages:
            for load in (op for buffer in plan.buffers for op in buffer.replaced if op.name == "load"):
                plan.misses.note(load, "async", limit)
            plan.groups.clear()
        for group in plan.groups:
            around = plan.graph.loop_around(group.first)
            if group.is_innermost and stages == 1:
                plan.misses.note(around, "stages", limit)
            elif not group.is_innermost and around is not loop and self._depth(plan, group) == 1:
                plan.misses.note(around, "stages", Miss("Only the most deeply nested loops get more stages."))
        return plan

    def _can_join(self, earlier: Sequence[LoadPlan], plan: LoadPlan) -> bool:
        before, now = [other.loop for other in earlier], [plan.loop]
        if has_signals([*before, *now]):  # a flag speaks for whole loops, and a wait must not hold a block
            return False
        for writer, other in ((before, now), (now, before)):
            if groups_touched(writer, written=True) & groups_touched(other):
                return False
        is_quiet = not any(op.name in ("print", "breakpoint") for op in plan.loop.walk())
        return is_quiet and self._needs(earlier[0]) == self._needs(plan)

    def _needs(self, plan: LoadPlan) -> tuple[Any, ...]:
        """What loops must agree on to share their roles, rings and staging."""
        cluster, _, multicast = self._cluster(plan)
        stages = [
            (
                group.is_innermost,
                [(x.type, _contiguous(x.view), x in multicast, x.overshot_axes()) for x in group.buffers],
            )
            for group in plan.groups
        ]
        subtiles = [(e.subtile, _contiguous(ir.View.of(e.store.operands[0]))) for e in self._epilogues(plan)]
        return plan.warps, plan.gathers, cluster, self._spread(plan.loop), stages, subtiles

    def _spread(self, loop: ir.Op) -> int:
        return spread_of(loop, self._options, self._chip)

    def _epilogues(self, plan: LoadPlan) -> list[Epilogue]:
        if not (plan.groups and self._chip.is_hopper):
            return []
        epilogues = []
        for op in (op for op in plan.loop.walk() if op.name in ("store", "atomic")):
            if isinstance(epilogue := Epilogue.of(op, plan), Miss):
                plan.misses.note(op, "async", epilogue)
            elif epilogue:
                epilogues.append(epilogue)
        return epilogues

    def _stages(self, plan: LoadPlan) -> int:
        """How deep the innermost rings are; 0 if the loop is not to be pipelined."""
        return self._stage_limit(plan)[0] if plan.groups else 0

    def _stage_limit(self, plan: LoadPlan) -> tuple[int, Miss]:
        """How many stages the innermost rings can have, and why no more."""
        if plan.warps > 4 * WARPGROUP:
            return 0, Miss(f"A loop of {plan.warps} warps is not pipelined.", "Ask for 16 warps or fewer.")
        if miss := self._why_no_producer(plan, MMA_OVERHEAD):
            return 0, miss
        if self._options.stages and self._max_stages:
            return self._options.stages, Miss("The kernel asks for this many stages.", "Leave out `stages=`.")
        each, free = _stage_bytes(plan), max(self._free_smem(plan), 0)
        advice = "Use smaller tiles, above all a smaller step for the inner loop."
        if free // each > self._max_stages:
            reason = f"A stage takes {each:,} bytes, and tiles that pass through shared memory need the rest."
            return self._max_stages, Miss(reason, advice)
        return free // each, Miss(f"A stage takes {each:,} bytes of shared memory, of {free:,} free.", advice)

    def _why_no_producer(self, plan: LoadPlan, spare: int) -> Miss | None:
        """A producer takes its registers from the consumers, whose accumulators cannot spill."""
        if not self._chip.is_hopper:
            return None
        dots = [op for op in plan.loop.walk() if op.name == "dot" and self._cores.supports(op, plan.warps)]
        words = [self._cores.split(dot.result.shape, plan.warps).accumulator().count for dot in dots]
        needed, budget = max(words, default=0) + spare, _consumer_registers(plan)
        if needed <= budget:
            return None
        reason = f"The dot takes about {needed} registers a thread, and a producer would leave {budget}."
        return Miss(reason, "Use a smaller tile.")

    def _depth(self, plan: LoadPlan, group: BufferGroup) -> int:
        if group.is_innermost:
            return self._stages(plan)
        return self._outer_stages(plan) if self._chip.is_hopper else 1

    def _why_no_gathers(self, plan: LoadPlan) -> Miss | None:
        stages = self._options.stages
        if stages and stages * _stage_bytes(plan) > self._free_smem(plan):
            return Miss(f"Shared memory has no room for {stages} stages of it.", "Leave out `stages=`.")
        return self._why_no_producer(plan, _SPARE_REGISTERS)

    def _why_no_biases(self, plan: LoadPlan) -> Miss | None:
        """A tile that is added to a dot is worth a ring only if all rings still get two stages."""
        if not self._chip.is_hopper:
            return Miss("On this chip, only the operands of dots are copied ahead.")
        if self._options.stages:
            return Miss("With `stages=`, only the operands of dots are copied ahead.", "Leave out `stages=`.")
        if self._max_stages < self._chip.max_stages or 2 * _stage_bytes(plan) > self._free_smem(plan):
            return Miss("Shared memory has no room for two stages with this tile.", "Use smaller tiles.")
        return None

    def _free_smem(self, plan: LoadPlan) -> int:
        """The shared bytes that staging and one stage of each outer ring leave."""
        staging = sum(
            slots_for(x) * x.nbytes for x in {epilogue.subtile for epilogue in self._epilogues(plan)}
        )
        outer = sum(group.nbytes for group in plan.groups if not group.is_innermost)
        return self._chip.buffer_bytes - staging - outer

    def _outer_stages(self, plan: LoadPlan) -> int:
        """With a second stage, the next tile's operands arrive before this tile is done."""
        stages = self._stages(plan)
        needed = sum(group.nbytes * (stages if group.is_innermost else 1) for group in plan.groups)
        is_first_try = self._max_stages == self._chip.max_stages and not self._options.stages
        return 2 if is_first_try and needed <= self._free_smem(plan) else 1

    def _cluster(self, plan: LoadPlan) -> tuple[int, int, list[Buffer]]:
        """The cluster's size, the axis along which it lies, and the buffers that are multicast."""
        # Only on request: on an H100, multicast made no GEMM that was tried faster.
        size = self._options.cluster or 1
        if size == 1 or not plan.groups or not self._chip.is_hopper:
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
        if cluster == 1 and (causal := self.causal_axes[plan.loop]):
            is_persistent = bool(plan.groups) and self._chip.is_hopper
            return CausalOrder(sizes, steps, axis=causal[0], grows=causal[1], is_persistent=is_persistent)
        band = BAND if any(op.name == "dot" for op in plan.loop.walk()) else 1
        # If the last axis does not change what the inner loops stream, its tiles had best run together.
        streamed = {x.load.result for group in plan.groups if group.is_innermost for x in group.buffers}
        if streamed and streamed.isdisjoint(plan.graph.dependents(len(sizes) - 1)):
            band = 1
        return TileOrder(sizes, steps, cluster, axis, band)

    def _launch(self, loops: list[LoadPlan]) -> None:
        if loops:
            self.b.location = loops[0].loop.location
            has_producer = loops[0].groups and self._chip.is_hopper
            schedules = [self._schedule(plan, loops[0]) for plan in loops]
            (self._warp_specialized if has_producer else self._one_tile_each)(schedules)
            self.schedules += schedules
            for plan in loops:
                self._misses.update(plan.misses)
            loops.clear()

    def _schedule(self, plan: LoadPlan, lead: LoadPlan) -> Schedule:
        """The loops of a launch use the rings of the one that leads it."""
        depths = {x: self._depth(lead, y) for x, y in zip(plan.groups, lead.groups, strict=True)}
        if not (plan.groups and self._chip.is_hopper):
            return Schedule(plan, depths)
        return Schedule.warp_specialized(plan, depths, _consumer_registers(plan))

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

    def _one_tile_each(self, schedules: Sequence[Schedule]) -> None:
        loops = [schedule.plan for schedule in schedules]
        b, orders, warps = self.b, [self._order(plan) for plan in loops], loops[0].warps
        first_ids = self._first_ids(orders)
        with self._region("launch", first_ids[-1], cluster=1, exit_sync=True):
            block = self._block_index(first_ids[-1])

            stages = [Ring(b, group, depth, by_tma=False) for group, depth in schedules[0].depths.items()]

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
        first_ids, (cluster, _, multicast) = self._first_ids(orders), self._cluster(lead)
        available = b.apply("max", b.apply("floordiv", self._sm_count, cluster), 1)
        # The fewest clusters that need no more waves: the rest would only compete for power and cache.
        clusters = b.ceil_div(first_ids[-1], b.apply("max", b.ceil_div(first_ids[-1], available), 1))
        is_causal = len(loops) == 1 and isinstance(orders[0], CausalOrder)
        clusters = b.apply("min", first_ids[-1] if is_causal else clusters, available)
        producer_budget, consumer_budget = _budgets(lead)
        blocks, stride = b.apply("mul", clusters, cluster), b.apply("max", clusters, 1)
        # Tiles that the order cannot count are refused at launch, as that many blocks would be.
        grid = b.apply("select", b.apply("gt", first_ids[-1], MAX_TILES), first_ids[-1], blocks)
        with self._region("launch", grid, cluster=cluster, exit_sync=True):
            block = self._block_index(blocks)
            rings = []
            for group, depth in schedules[0].depths.items():
                partners = cluster if set(group.buffers) & set(multicast) else 1
                rings.append(Ring(b, group, depth, partners))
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
            overlapping = OverlappingConsumer(self, only, rings_of(only), staging(overlap.epilogue), overlap)
            with self._region("role", name="consumer", warps=lead.warps, registers=consumer_budget):
                self.overlapping.append(
                    overlapping.tile_loop(orders[0], block, tile_range(orders[0], first_ids[0]))
                )

    def _epilogue_overlap(self, schedules: Sequence[Schedule]) -> EpilogueOverlap | None:
        for schedule in schedules:
            plan, registers = schedule.plan, _consumer_registers(schedule.plan)
            # One stage of each outer ring is not among the free bytes to begin with.
            rings = sum((depth - (not x.is_innermost)) * x.nbytes for x, depth in schedule.depths.items())
            epilogues = self._epilogues(plan)
            found = EpilogueOverlap.of(schedule, epilogues, registers, self._free_smem(plan) - rings)
            if isinstance(found, EpilogueOverlap) and len(schedules) == 1:
                return found
            for epilogue in epilogues if found else ():
                plan.misses.note(epilogue.store, "overlap", found if isinstance(found, Miss) else _SHARED)
        return None


def _budgets(plan: LoadPlan) -> tuple[int | None, int | None]:
    return (_GATHER_BUDGETS if plan.gathers else _REGISTER_BUDGETS).get(plan.warps, (None, None))


def _consumer_registers(plan: LoadPlan) -> int:
    return _budgets(plan)[1] or MAX_REGISTERS


def _stage_bytes(plan: LoadPlan) -> int:
    return sum(group.nbytes for group in plan.groups if group.is_innermost)


def _contiguous(view: ir.View) -> tuple[bool, ...]:
    return tuple(view.is_contiguous(base) for base, _ in view.axes)
