"""Epilogue overlap: moves a GEMM's stores and loads out of the gap between two tiles, behind their MMAs.

Rounded to 16 bits, a finished tile fits in the registers beside the next accumulator. So it is held there,
and one subtile is stored during each of the next tile's first iterations. The same staging and registers then
take in that tile's addend, such as a residual. Only the epilogue's arithmetic is left between the tiles.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright import ir
from tilewright.ir.ops import is_pure
from tilewright.ir.signals import has_signals
from tilewright.ir.tiling import TileOrder
from tilewright.passes.analysis import tma
from tilewright.passes.plain.loop_collapse import has_fixed_range
from tilewright.passes.remarks import Miss
from tilewright.passes.schedule.accumulation import Accumulation
from tilewright.passes.schedule.buffers import BufferGroup
from tilewright.passes.schedule.consumer import Consumer
from tilewright.passes.schedule.epilogue import SLOTS, Epilogue, Staging, Subtile, slots_for
from tilewright.passes.schedule.load_plan import LoadPlan
from tilewright.passes.schedule.loop_schedule import Schedule
from tilewright.passes.schedule.ring import Ring
from tilewright.passes.target import WARP

_OTHER_REGISTERS = 32  # for indices, addresses and the vectors that the epilogue reads


@dataclass(frozen=True, eq=False)
class EpilogueOverlap:
    epilogue: Epilogue
    loop: ir.Op  # over K
    addend: ir.Op | None  # the epilogue's load of a whole tile
    vectors: dict[ir.Value, ir.Op]  # its tiles of one row, such as a bias, and the load behind each
    addressing: list[ir.Op]  # what leads from a tile's corner to the epilogue's views

    @staticmethod
    def of(
        schedule: Schedule, epilogues: list[Epilogue], registers: int, free_smem: int
    ) -> EpilogueOverlap | Miss | None:
        """`registers` is a thread's budget, and `free_smem` the shared bytes that are left.

        None unless the loop is a GEMM's: one loop of overlapped dots, and then a TMA epilogue.
        """
        plan, ops = schedule.plan, schedule.plan.loop.body.ops
        loops = [op for op in ops if any(inner.name == "dot" for inner in op.walk())]
        if not epilogues or len(loops) != 1 or not isinstance(schedule.overlaps.get(loops[0]), Accumulation):
            return None
        (epilogue, *others), (loop,) = epilogues, loops
        if others:
            return Miss(
                "Only a single result can be held while the next tile starts, and there are several.",
                "Store one result here, and derive the others from it in a later loop.",
            )
        if has_signals([plan.loop]):
            return Miss("The loop signals other ranks, which must see each tile as soon as it is done.")
        if epilogue.is_released:
            return Miss("An atomic releases the tile, which must be stored before that.")
        if epilogue.store not in ops[ops.index(loop) :]:
            return Miss("The store is inside a branch or a loop.", "Store once, right after the loop over K.")
        if epilogue.subtile.dtype.itemsize != 2:
            return Miss(
                "Only a 16-bit result can be held in registers while the next tile starts.",
                "Store to a 16-bit tensor.",
            )
        if slots_for(epilogue.subtile) < SLOTS:
            return Miss("The result leaves in one piece, which cannot be spread over the next tile's MMAs.")
        if loop.name != "for" or not has_fixed_range(loop):
            return Miss("K has no fixed upward range, so the stores cannot be spread over it.")

        addends = [op for op in epilogue.loads if op.result.shape[0] > 1]
        if len(addends) > 1 or not all(_suits_staging(op, epilogue) for op in addends):
            return Miss(
                "The epilogue can load only one whole tile behind the MMAs, through the result's staging.",
                "Read one such tensor at most, with the result's type and order, and rows on 16 bytes.",
            )
        earlier = [x for op in ops[: ops.index(loop)] if op not in epilogue.ops for x in op.results]
        tiles = [x for x in earlier if x.is_tile and set(plan.graph.users[x]) != {loop}]
        words = sum(x.type.nbytes for x in (*tiles, *loop.results, epilogue.store.operands[1])) // 4
        if (needed := words // (WARP * plan.warps) + _OTHER_REGISTERS) > registers:
            return Miss(
                f"To hold a result while the next tile starts would take about {needed} registers a thread, "
                f"and there are {registers}.",
                "Use a smaller tile.",
            )
        vectors = {_as_used(op.result, plan): op for op in epilogue.loads if op not in addends}
        if sum(x.type.nbytes for x in vectors) > free_smem:
            return Miss(
                "The stages leave no shared memory for the epilogue's vectors.", "Ask for fewer stages."
            )
        addressing = _needed_for({op.operands[0] for op in (epilogue.store, *epilogue.loads)}, ops)
        if not all(is_pure(op.name) and not op.result.is_tile for op in addressing):
            return Miss("The epilogue's addresses depend on memory, not only on the tile's position.")
        return EpilogueOverlap(epilogue, loop, addends[0] if addends else None, vectors, addressing)


def _suits_staging(load: ir.Op, epilogue: Epilogue) -> bool:
    source, result = (ir.View.of(op.operands[0]) for op in (load, epilogue.store))
    spec = tma.tensor_map_spec(source)
    return (
        isinstance(spec, tma.TensorMapSpec)
        and spec.inner == tma.unit_axis(result)
        and load.result.dtype is epilogue.subtile.dtype
    )


def _as_used(value: ir.Value, plan: LoadPlan) -> ir.Value:
    user, *others = plan.graph.users[value]
    return user.result if user.name == "cast" and not others else value


def _needed_for(values: set[ir.Value], ops: list[ir.Op]) -> list[ir.Op]:
    """Those of `ops` on which the values depend, in order."""
    needed = []
    for op in reversed(ops):
        if values.intersection(op.results):
            needed.append(op)
            values = values.union(*(inner.inputs() for inner in op.walk()))
    return needed[::-1]


class OverlappingConsumer(Consumer):
    def __init__(
        self,
        outer: ir.Rewriter,
        schedule: Schedule,
        rings: dict[BufferGroup, Ring],
        staging: Staging,
        overlap: EpilogueOverlap,
    ) -> None:
        super().__init__(outer, schedule, rings, {overlap.epilogue: staging})
        b, self._epilogue = self.b, overlap.epilogue
        self._outer, self._staging, self._epilogue_overlap = outer, staging, overlap
        self._loaded: list[Subtile] = [{} for _ in range(self._epilogue.count)]
        self._vectors = {x: b.shared(x.dtype, x.shape, "vector") for x in overlap.vectors}
        events = ir.Type("events", ir.dtypes.int64, (SLOTS,))
        self._fetched = b.add("events", [], [events], arrivals=1, ready=False).result
        self._fetched.name = "fetched"

    def tile_loop(self, order: TileOrder, block: ir.Value, bounds: Sequence[ir.Value]) -> ir.Block:
        """Builds the persistent loop, which carries the last tile's corner and subtiles. Gives its body."""
        b, loop, (first, tile_count, stride) = self.b, self.plan.loop, bounds
        subtile, count = (
            ir.tile_type(self._epilogue.subtile.dtype, self._epilogue.subtile.shape),
            self._epilogue.count,
        )
        # Each subtile needs a step to hide behind.
        can_hide = b.apply("lt", self._step(count - 1), self[self._epilogue_overlap.loop.operands[1]])
        corner = [ir.Value(ir.INDEX) for _ in loop.operands]
        self._held = [ir.Value(subtile, name="held") for _ in range(count)]
        inits = [*(ir.Const(0) for _ in corner), *(b.emit("undefined", [], subtile) for _ in range(count))]
        with b.block(
            tile_id := b.loop_variable(first, tile_count, stride, "tile_id"), *corner, *self._held
        ) as body:
            starts = order.starts(b, tile_id, block)
            for previous, now in zip(corner, starts, strict=True):
                previous.facts = now.facts.union(ir.Const(0).facts)
            self._held_at, self._at = self._addresses(corner), self._addresses(starts)
            self._is_held = b.apply("and", can_hide, b.apply("ne", tile_id, first))
            self._will_hold = b.apply(
                "and", can_hide, b.apply("lt", b.apply("add", tile_id, stride), tile_count)
            )
            self.bind(loop.body.args, starts)
            self.visit_all(loop.body.ops)
            body.yields = [*starts, *self._held]
        b.location = loop.location
        b.add("for", [*bounds, *inits], [x.type for x in inits], [body])
        return body

    def _step(self, number: int) -> ir.Value:
        """Where along K that step starts."""
        start, _, step = self.all(self._epilogue_overlap.loop.operands[:3])
        return self.b.apply("add", start, self.b.apply("mul", step, number))

    def _addresses(self, corner: list[ir.Value]) -> ir.Rewriter:
        """Has the epilogue's views for the tile at `corner`."""
        addresses = ir.Rewriter(self.b, dict(self._outer.mapping))
        addresses.bind(self.plan.loop.body.args, corner)
        addresses.visit_all(self._epilogue_overlap.addressing)
        return addresses

    def _lower(self, op: ir.Op) -> None:
        if op is self._epilogue_overlap.loop:
            self._multiply(op)
        elif op is self._epilogue.store:
            self._finish()
        else:
            super()._lower(op)

    def _multiply(self, loop: ir.Op) -> None:
        """The held subtiles leave in the first stretch of K. The addend's subtiles arrive in the rest."""
        b, count, addend = self.b, self._epilogue.count, self._epilogue_overlap.addend
        start, stop, step, *sums = self.all(loop.operands)
        if not self._epilogue.loads:
            self._drain(loop, self._overlap(loop, [start, stop, step], sums, self._send_held))
            return
        first = self._step(count + 1)
        sums = self._overlap(loop, [start, b.apply("min", first, stop), step], sums, self._send_held)
        vectors = {value: self._load(load) for value, load in self._epilogue_overlap.vectors.items()}
        rounds = [range(i, min(i + SLOTS, count)) for i in range(0, count, SLOTS)] if addend else [range(0)]
        steps = b.ceil_div(b.apply("max", b.apply("sub", stop, first), 0), b.apply("mul", step, len(rounds)))
        for subtiles in rounds:
            end = b.apply("add", first, b.apply("mul", steps, step))
            self._fetch(subtiles)
            sums, first = self._overlap(loop, [first, b.apply("min", end, stop), step], sums), end
            self._receive(subtiles)
        # In the accumulator's layout, each thread would need registers for a quarter of each vector.
        for value, vector in vectors.items():
            b.store(ir.View.whole(self._vectors[value]), b.cast(vector, value.dtype))
        self._drain(loop, sums)

    def _send_held(self, position: ir.Value) -> None:
        b = self.b
        with b.when(b.apply("and", self._is_held, b.apply("lt", position, self._step(len(self._held))))):
            for i, subtile in enumerate(self._held):
                with b.when(b.apply("eq", position, self._step(i))):
                    self._epilogue.send(self._held_at, i, subtile, self._staging.acquire(b))

    def _load(self, load: ir.Op) -> ir.Value:
        self.b.location = load.location
        return self.b.load(ir.View.of(self._at[load.operands[0]]))

    def _fetch(self, subtiles: range) -> None:
        if addend := self._epilogue_overlap.addend:
            b, b.location = self.b, addend.location
            if 0 in subtiles:
                b.add("copy_wait", pending=0)
            for slot, i in enumerate(subtiles):
                views = b.view(self._epilogue.window(self._at, addend, i)), b.view(self._staging.slot(slot))
                b.add("copy_in", [*views, self._fetched, slot], multicast=False)

    def _receive(self, subtiles: range) -> None:
        if addend := self._epilogue_overlap.addend:
            b, b.location = self.b, addend.location
            for slot, i in enumerate(subtiles):
                b.add("wait", [self._fetched, slot])
                self._loaded[i][addend.result] = b.load(self._staging.slot(slot))

    def _finish(self) -> None:
        b, self._held = self.b, []
        for i, loaded in enumerate(self._loaded):
            for value, array in self._vectors.items():
                loaded[value] = b.load(self._epilogue.columns(b, ir.View.whole(array), i))
            self._held.append(self._epilogue.compute(self, i, loaded))
            # A branch for each subtile also keeps ptxas from starting on them all, and spilling.
            with b.when(b.apply("not", self._will_hold)):
                self._epilogue.send(self._at, i, self._held[i], self._staging.acquire(b))


def start_mmas_first(body: ir.Block) -> None:
    """Finding a tile's corner takes divisions. They wait until the first loop has MMAs to hide them."""
    place = next(i for i, op in enumerate(body.ops) if any(inner.name == "mma" for inner in op.walk())) + 1
    head = body.ops[:place]
    fixed = [op for op in head if not is_pure(op.name)]
    kept = {*fixed, *_needed_for({x for op in fixed for inner in op.walk() for x in inner.inputs()}, head)}
    body.ops[:place] = sorted(head, key=lambda op: op not in kept)
