"""Rewrites the plain level into the explicit one: each `parallel` loop becomes a launch with roles."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tilewright import ir
from tilewright.ir.integers import ceil_div, power_of_two
from tilewright.ir.signals import has_signals
from tilewright.ir.tiling import BAND, TileOrder
from tilewright.passes.expand.lower_dot import Products
from tilewright.passes.layout import mma
from tilewright.passes.layout.cluster_tiles import spread_of
from tilewright.passes.plain.outline import groups_touched
from tilewright.passes.schedule.async_loads import Feed, Feeds
from tilewright.passes.schedule.epilogue import SLOTS, Epilogue, Staging
from tilewright.passes.schedule.epilogue_overlap import Deferral, DeferringConsumer, start_mmas_first
from tilewright.passes.schedule.multistage import Prefetcher
from tilewright.passes.schedule.tile_scheduler import MOST_TURNS, SlopedOrder, slope, snake
from tilewright.passes.schedule.warp_specialize import Consumer, Producer, Ring
from tilewright.passes.target import MOST_REGISTERS, WARP, WARPGROUP, Architecture

_ELEMENTS_PER_THREAD = 32
_MOST_PER_THREAD = 128
_EVENT_BYTES = 1024  # with what alignment wastes
# Registers for the producer and the consumers, where an even share would leave the consumers short.
_BUDGETS = {2 * WARPGROUP: (40, 232), 3 * WARPGROUP: (32, 160), 4 * WARPGROUP: (24, 112)}


def schedule(kernel: ir.Kernel, architecture: Architecture, most_stages: int) -> ir.Kernel:
    """With `most_stages` 0, nothing is pipelined."""
    scheduler = _Scheduler(kernel, architecture, most_stages)
    scheduled = scheduler.run(kernel)
    for body in scheduler.deferring:  # only now is its dead code gone
        start_mmas_first(body)
    return scheduled


def choose_warps(loop: ir.Op, cores: mma.TensorCores, spread: int = 1) -> int:
    dots = [op for op in loop.walk() if op.name == "dot"]
    tiles = [x for op in loop.walk() for x in op.results if x.is_tile]
    largest = max((x.type.size for x in tiles), default=1) // spread
    if products := [dot.result for dot in dots if cores.suit(dot)]:
        warps = cores.warps_for(max(products, key=lambda value: value.type.size).shape)
        # A small product may stand beside larger tiles, which must fit too.
        while warps < 8 and largest > _MOST_PER_THREAD * WARP * warps:
            warps *= 2
        return warps
    for op in (op for op in loop.walk() if op.name == "sort"):
        # A network is unrolled, and its length grows with the keys that a thread holds: four are plenty.
        keys = min(op.operands[0].type.size, 4 * op.results[0].type.size) // spread
        largest = max(largest, keys * _ELEMENTS_PER_THREAD // 4)
    wanted = max(ceil_div(largest, WARP * _ELEMENTS_PER_THREAD), min(largest // (4 * WARP), 4), 1)
    return min(power_of_two(wanted), 8 if dots and largest <= 1 << 15 else 32)


class _Scheduler(ir.Rewriter):
    def __init__(self, kernel: ir.Kernel, architecture: Architecture, most_stages: int) -> None:
        super().__init__()
        self._options, self._architecture, self._most_stages = kernel.options, architecture, most_stages
        self._cores = architecture.tensor_cores
        self.deferring: list[ir.Block] = []
        self._sm_count = self.b.add("param", [], [ir.INDEX], slot=0).result
        self._sm_count.name, self._sm_count.facts, self._sm_count.host = "sm_count", ir.Facts(1, 1024), True

    def copy_block(self, owner: ir.Op, block: ir.Block) -> ir.Block:
        if owner.name == "role":
            return Products(self, block, owner.attrs["warps"], self._cores).copy_block(owner, block)
        return super().copy_block(owner, block)

    def visit_all(self, ops: Iterable[ir.Op]) -> None:
        """Neighbouring loops share a launch, if they are independent and need the same from it."""
        together: list[Feeds] = []
        for op in ops:
            if op.name == "parallel":
                warps = self._options.warps or choose_warps(op, self._cores, self._spread(op))
                feeds = Feeds(op, warps, self._cores, with_biases=True)
                if not self._has_room_to_spare(feeds):
                    feeds = Feeds(op, warps, self._cores)
                if not self._stages(feeds):
                    feeds.channels.clear()
                if together and not self._can_join(together, feeds):
                    self._launch(together)
                together.append(feeds)
                continue
            if op.blocks:
                self._launch(together)
            super().visit_all([op])
        self._launch(together)

    def _can_join(self, earlier: Sequence[Feeds], feeds: Feeds) -> bool:
        before, now = [other.loop for other in earlier], [feeds.loop]
        if has_signals([*before, *now]):  # a flag speaks for whole loops, and a wait must not hold a block
            return False
        for writer, other in ((before, now), (now, before)):
            if groups_touched(writer, written=True) & groups_touched(other):
                return False
        is_quiet = not any(op.name in ("print", "breakpoint") for op in feeds.loop.walk())
        return is_quiet and self._needs(earlier[0]) == self._needs(feeds)

    def _needs(self, feeds: Feeds) -> tuple[Any, ...]:
        """What loops must agree on to share their roles, rings and staging."""
        cluster, _, multicast = self._cluster(feeds)
        stages = [
            (
                channel.is_innermost,
                [(f.type, _contiguous(f.view), f in multicast, f.overshoots()) for f in channel.feeds],
            )
            for channel in feeds.channels
        ]
        slabs = [(e.slab, _contiguous(ir.View.of(e.store.operands[0]))) for e in self._epilogues(feeds)]
        return feeds.warps, cluster, self._spread(feeds.loop), stages, slabs

    def _spread(self, loop: ir.Op) -> int:
        return spread_of(loop, self._options, self._architecture)

    def _epilogues(self, feeds: Feeds) -> list[Epilogue]:
        stores = [op for op in feeds.loop.walk() if op.name == "store" and feeds.channels]
        stores = stores if self._architecture.is_hopper else []
        return [epilogue for store in stores if (epilogue := Epilogue.of(store, feeds))]

    def _stages(self, feeds: Feeds) -> int:
        """How deep the innermost rings are; 0 if the loop is not to be pipelined."""
        if not feeds.channels or not self._most_stages or feeds.warps > 4 * WARPGROUP:
            return 0
        if self._options.stages:
            return self._options.stages
        each = sum(channel.nbytes for channel in feeds.channels if channel.is_innermost)
        return max(min(self._room(feeds) // each, self._most_stages), 0)

    def _has_room_to_spare(self, feeds: Feeds) -> bool:
        """Whether the rings fit with two stages or more. Biases are worth a ring only then."""
        each = sum(channel.nbytes for channel in feeds.channels if channel.is_innermost)
        is_first_try = self._most_stages == self._architecture.most_stages and not self._options.stages
        return is_first_try and self._architecture.is_hopper and 2 * each <= self._room(feeds)

    def _room(self, feeds: Feeds) -> int:
        """The shared bytes that staging and one stage of each outer ring leave."""
        staging = sum(SLOTS * slab.nbytes for slab in {epilogue.slab for epilogue in self._epilogues(feeds)})
        outer = sum(channel.nbytes for channel in feeds.channels if not channel.is_innermost)
        return self._architecture.shared_bytes - _EVENT_BYTES - staging - outer

    def _outer_stages(self, feeds: Feeds) -> int:
        """With a second stage, the next tile's operands arrive before this tile is done."""
        stages = self._stages(feeds)
        needed = sum(channel.nbytes * (stages if channel.is_innermost else 1) for channel in feeds.channels)
        is_first_try = self._most_stages == self._architecture.most_stages and not self._options.stages
        return 2 if is_first_try and needed <= self._room(feeds) else 1

    def _cluster(self, feeds: Feeds) -> tuple[int, int, list[Feed]]:
        """The cluster's size, the axis along which it lies, and the feeds that its blocks share."""
        # Only on request: on an H100, multicast made no product that was tried faster.
        size = self._options.cluster or 1
        if size == 1 or not feeds.channels or not self._architecture.is_hopper:
            return 1, 0, []
        choices = [(axis, feeds.shared_along(axis)) for axis in range(len(feeds.loop.operands))]
        axis, shared = max(choices, key=lambda choice: sum(feed.type.nbytes for feed in choice[1]))
        if not shared:
            raise ir.CompileError(
                f"cluster={size} has nothing to share: along each axis of this loop, neighbouring tiles "
                "have no operand in common, or may take different paths, print or assert",
                feeds.loop.location,
                hint="Leave out cluster.",
            )
        return size, axis, shared

    def _order(self, feeds: Feeds) -> TileOrder:
        cluster, axis, _ = self._cluster(feeds)
        sizes, steps = self.all(feeds.loop.operands), feeds.loop.attrs["steps"]
        if cluster == 1 and (sloped := slope(feeds)):
            is_persistent = bool(feeds.channels) and self._architecture.is_hopper
            return SlopedOrder(sizes, steps, axis=sloped[0], grows=sloped[1], is_persistent=is_persistent)
        band = BAND if any(op.name == "dot" for op in feeds.loop.walk()) else 1
        # If the last axis does not change what the inner loops stream, its tiles had best run together.
        streamed = {feed.load.result for c in feeds.channels if c.is_innermost for feed in c.feeds}
        if streamed and not streamed & feeds.dependents(len(sizes) - 1):
            band = 1
        return TileOrder(sizes, steps, cluster, axis, band)

    def _launch(self, loops: list[Feeds]) -> None:
        if loops:
            self.b.location = loops[0].loop.location
            has_producer = loops[0].channels and self._architecture.is_hopper
            (self._pipelined if has_producer else self._one_tile_each)(loops)
            loops.clear()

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

    def _firsts(self, orders: Sequence[TileOrder]) -> list[ir.Value]:
        """The number of each loop's first turn among all their turns, and last their total."""
        firsts: list[ir.Value] = [ir.Const(0)]
        for order in orders:
            firsts.append(self.b.apply("add", firsts[-1], order.turns(self.b)))
        return firsts

    def _iteration(
        self, body: ir.Rewriter, loop: ir.Op, order: TileOrder, turn: ir.Value, block: ir.Value
    ) -> None:
        self.b.location = loop.location
        body.bind(loop.body.args, order.starts(self.b, turn, block))
        body.visit_all(loop.body.ops)

    def _one_tile_each(self, loops: Sequence[Feeds]) -> None:
        b, orders, warps = self.b, [self._order(feeds) for feeds in loops], loops[0].warps
        firsts = self._firsts(orders)
        with self._region("launch", firsts[-1], cluster=1, exit_sync=True):
            block = self._block_index(firsts[-1])

            depth = self._stages(loops[0])
            stages = [Ring(b, c, depth if c.is_innermost else 1, by_engine=False) for c in loops[0].channels]

            def run(i: int) -> None:
                turn, loop = b.apply("max", b.apply("sub", block, firsts[i]), 0), loops[i].loop
                body = Prefetcher(self, loops[i], dict(zip(loops[i].channels, stages, strict=True)))
                self._iteration(body, loop, orders[i], turn, block)

            spread = {"spread": size} if (size := self._spread(loops[0].loop)) > 1 else {}
            with self._region("role", name="main", warps=warps, registers=None, **spread):
                if len(loops) == 1:
                    run(0)
                for i in range(len(loops) if len(loops) > 1 else 0):
                    with b.when(
                        b.apply("and", b.apply("ge", block, firsts[i]), b.apply("lt", block, firsts[i + 1]))
                    ):
                        run(i)

    def _pipelined(self, loops: Sequence[Feeds]) -> None:
        b, orders, lead = self.b, [self._order(feeds) for feeds in loops], loops[0]
        firsts, (cluster, _, multicast) = self._firsts(orders), self._cluster(lead)
        available = b.apply("max", b.apply("floordiv", self._sm_count, cluster), 1)
        # The fewest clusters that need no more waves: the rest would only compete for power and cache.
        clusters = b.ceil_div(firsts[-1], b.apply("max", b.ceil_div(firsts[-1], available), 1))
        is_sloped = len(loops) == 1 and isinstance(orders[0], SlopedOrder)
        clusters = b.apply("min", firsts[-1] if is_sloped else clusters, available)
        few, many = _BUDGETS.get(lead.warps, (None, None))
        blocks, stride = b.apply("mul", clusters, cluster), b.apply("max", clusters, 1)
        # Turns that the order cannot count are refused at launch, as that many blocks would be.
        grid = b.apply("select", b.apply("gt", firsts[-1], MOST_TURNS), firsts[-1], blocks)
        with self._region("launch", grid, cluster=cluster, exit_sync=True):
            block = self._block_index(blocks)
            rings = [
                Ring(
                    b,
                    c,
                    self._stages(lead) if c.is_innermost else self._outer_stages(lead),
                    cluster if set(c.feeds) & set(multicast) else 1,
                )
                for c in lead.channels
            ]
            stagings = {form: Staging(b, form[0]) for form in dict.fromkeys(self._needs(lead)[-1])}
            registers = many or MOST_REGISTERS

            def staging(epilogue: Epilogue) -> Staging:
                return stagings[epilogue.slab, _contiguous(ir.View.of(epilogue.store.operands[0]))]

            def producer(feeds: Feeds) -> ir.Rewriter:
                return Producer(
                    self, feeds, dict(zip(feeds.channels, rings, strict=True)), self._cluster(feeds)[2]
                )

            def consumer(feeds: Feeds) -> ir.Rewriter:
                staged = {epilogue: staging(epilogue) for epilogue in self._epilogues(feeds)}
                return Consumer(self, feeds, dict(zip(feeds.channels, rings, strict=True)), staged, registers)

            def turns(order: TileOrder, first: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
                # Each loop starts with the cluster after the one that took the last loop's last turn.
                turn = b.apply("floordiv", block, cluster)
                if not ir.is_const(first, 0):
                    turn = b.apply("mod", b.apply("sub", turn, first), stride)
                return turn, b.apply("min", order.turns(b), MOST_TURNS), stride

            def role(
                name: str, warps: int, registers: int | None, body: Callable[[Feeds], ir.Rewriter]
            ) -> None:
                with self._region("role", name=name, warps=warps, registers=registers):
                    for feeds, order, first in zip(loops, orders, firsts, strict=False):
                        bounds = turns(order, first)
                        with snake(b, *bounds) if is_sloped else b.loop(*bounds, "turn") as turn:
                            self._iteration(body(feeds), feeds.loop, order, turn, block)

            role("producer", WARPGROUP if few else 1, few, producer)
            if len(loops) > 1 or is_sloped or not (deferral := self._deferral(lead, registers)):
                role("consumer", lead.warps, many, consumer)
                return
            own = dict(zip(lead.channels, rings, strict=True))
            deferring = DeferringConsumer(self, lead, own, staging(deferral.epilogue), deferral, registers)
            with self._region("role", name="consumer", warps=lead.warps, registers=many):
                self.deferring.append(deferring.take_turns(orders[0], block, turns(orders[0], firsts[0])))

    def _deferral(self, feeds: Feeds, registers: int) -> Deferral | None:
        stages = self._stages(feeds)
        depths = [stages if c.is_innermost else self._outer_stages(feeds) - 1 for c in feeds.channels]
        room = self._room(feeds) - sum(n * c.nbytes for n, c in zip(depths, feeds.channels, strict=True))
        return Deferral.of(feeds, self._epilogues(feeds), registers, room) if stages > 1 else None


def _contiguous(view: ir.View) -> tuple[bool, ...]:
    return tuple(view.is_contiguous(base) for base, _ in view.axes)
