"""Warp specialisation: splits a `parallel` loop between a producer and a consumer, joined by rings."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tilewright import ir
from tilewright.passes.expand.lower_dot import TRUE, DotLowering, Operand, operand_view
from tilewright.passes.remarks import Miss
from tilewright.passes.schedule.async_loads import AsyncLoad, BufferGroup, PrologueLoad
from tilewright.passes.schedule.epilogue import Epilogue, Staging
from tilewright.passes.schedule.load_plan import LoadPlan
from tilewright.passes.schedule.mma_skew import Skew


class Ring:
    """The shared arrays, events and cursors of one group. `partners` blocks fill each stage together."""

    def __init__(
        self, b: ir.Builder, group: BufferGroup, stages: int, partners: int = 1, *, by_tma: bool = True
    ) -> None:
        self._b, self.stages, self._is_shared, self._by_tma = b, stages, partners > 1, by_tma
        self.arrays = [
            b.shared(copy.type.dtype, (stages, *copy.type.shape), f"{copy.view.base.name}_stages")
            for copy in group.copies
        ]
        self.full = self._declare("events", "full", (stages,), arrivals=len(group.copies), ready=False)
        self._empty = self._declare("events", "empty", (stages,), arrivals=partners, ready=True)
        if any(copy.overshoots(by_tma) for copy in group.copies):
            self._cleared = self._declare("events", "cleared", (1,), arrivals=1, ready=False)
        self._fill, self._use, self._free = (
            self._declare("cursor", f"next_to_{name}", (), count=stages) for name in ("fill", "use", "free")
        )

    def _declare(self, kind: str, name: str, shape: ir.Shape, **attrs: int) -> ir.Value:
        value = self._b.add(kind, [], [ir.Type(kind, ir.dtypes.int64, shape)], **attrs).result
        value.name = name
        return value

    def _next(self, cursor: ir.Value) -> ir.Value:
        stage = self._b.add("advance", [cursor], [ir.INDEX]).result
        stage.name, stage.facts = "stage", ir.Facts(0, self.stages - 1)
        return stage

    def fill(
        self, rewriter: ir.Rewriter, group: BufferGroup, multicast: Sequence[AsyncLoad] = (), **attrs: bool
    ) -> None:
        """Waits for a free stage, and starts the group's copies into it."""
        b = self._b
        b.add("wait", [self._empty, stage := self._next(self._fill)])
        for copy, array in zip(group.copies, self.arrays, strict=True):
            b.location = copy.load.location
            source = copy.source(ir.View.of(rewriter[copy.load.operands[0]]), b, self._by_tma)
            views = b.view(source), b.view(ir.View.whole(array, stage))
            kind = {"multicast": copy in multicast, "loose": copy.loose_axis, **attrs}
            b.add("copy_in", [*views, self.full, stage], **kind)

    def take(self, rewriter: DotLowering, group: BufferGroup) -> dict[Operand, ir.View]:
        """Waits for a full stage, and says where each operand lies in it."""
        self._b.add("wait", [self.full, stage := self._next(self._use)])
        for copy, array in zip(group.copies, self.arrays, strict=True):
            if copy.overshoots(self._by_tma):
                self._clear(rewriter, copy, ir.View.whole(array, stage))
        self._unpack(rewriter, group, stage)
        return self.operands(group, stage)

    def _unpack(self, rewriter: DotLowering, group: BufferGroup, stage: ir.Value) -> None:
        b, location, steps = self._b, self._b.location, set[ir.Op]()
        for copy, array in zip(group.copies, self.arrays, strict=True):
            if isinstance(copy, PrologueLoad):
                b.location = copy.load.location
                loads = [op.result for op in copy.steps if op.name == "load"]
                rewriter.bind(loads, [b.load(copy.within(ir.View.whole(array, stage)))] * len(loads))
                steps.update(op for op in copy.steps if op.name != "load")
        for op in (op for op in group.block.ops if op in steps):
            b.location = op.location
            rewriter.copy(op)
            rewriter.unpacked.add(op.result)
        b.location = location

    def _clear(self, rewriter: ir.Rewriter, copy: AsyncLoad, stage: ir.View) -> None:
        """Zeroes what was copied past the end of K. It may be NaN, which no factor of zero would cancel."""
        b, axis, view = self._b, copy.k_axis, ir.View.of(rewriter[copy.load.operands[0]])
        end = b.apply("min", view.extents[axis], rewriter[copy.k])
        with b.when(b.apply("lt", end, copy.source(view, b, self._by_tma).extents[axis])):
            starts, extents = list(stage.starts), list(stage.extents)
            starts[1 + axis], extents[axis] = end, b.extent(end, stage.shape[axis], stage.shape[axis])
            rest = b.view(replace(stage, starts=tuple(starts), extents=tuple(extents)))
            # An event orders this, as a barrier would also stand in the way of every whole tile.
            b.add("store", [rest, b.broadcast(ir.constant(0, rest.dtype), rest.shape)], acquired=True)
            b.add("arrive", [self._cleared, 0], cluster=False)
            b.add("wait", [self._cleared, 0])

    def operands(self, group: BufferGroup, stage: ir.Value) -> dict[Operand, ir.View]:
        pairs = zip(group.copies, self.arrays, strict=True)
        return {use: operand_view(array, *use, stage) for copy, array in pairs for use in copy.uses}

    def oldest(self) -> ir.Value:
        """The stage that was taken first. The caller must release it by this number."""
        return self._next(self._free)

    def release(self, stage: ir.Value | None = None) -> None:
        self._b.add("arrive", [self._empty, stage or self.oldest()], cluster=self._is_shared)


class Producer(ir.Rewriter):
    """Keeps only the control flow and scalars that lead to the asynchronous loads, and starts those."""

    def __init__(
        self,
        outer: ir.Rewriter,
        plan: LoadPlan,
        rings: dict[BufferGroup, Ring],
        multicast: Sequence[AsyncLoad],
    ) -> None:
        super().__init__(outer.b, dict(outer.mapping))
        self._plan, self._rings, self._multicast = plan, rings, multicast
        self._path = {op for group in rings for op in plan.ancestors(group.first)}

    def visit(self, op: ir.Op) -> None:
        b = self.b
        for group, ring in self._rings.items():
            if group.first is op:
                ring.fill(self, group, self._multicast)
        b.location = op.location
        if op in self._plan.computable:
            self.copy(op)
        elif op in self._path and op.name == "for":
            start, stop, step = self.all(op.operands[:3])
            with b.loop(start, stop, step) as variable:
                self.bind(op.body.args[:1], [variable])
                self.visit_all(op.body.ops)
        elif op in self._path:
            blocks = []
            for block in op.blocks:
                with b.block() as new:
                    self.visit_all(block.ops)
                blocks.append(new)
            b.add("if", self.all(op.operands), [], blocks)


class Consumer(DotLowering):
    """The body, with its asynchronous loads taken from the rings and its accumulators stored by TMA."""

    def __init__(
        self,
        outer: ir.Rewriter,
        plan: LoadPlan,
        rings: dict[BufferGroup, Ring],
        staged: dict[Epilogue, Staging],
        registers: int,
    ) -> None:
        super().__init__(outer, plan.loop.body, plan.warps, plan.cores, plan.misses)
        self._plan, self._rings, self._staged, self._registers = plan, rings, staged, registers
        self._skipped = {op for group in rings for op in group.deferred}
        self._skipped.update(op for epilogue in staged for op in epilogue.ops)
        self._overlapped: list[ir.Op] = []

    def visit(self, op: ir.Op) -> None:
        self._take(op)
        if op in self._overlapped:
            self.start_mma(op)
            return
        if due := next((epilogue for epilogue in self._staged if epilogue.store is op), None):
            due.write(self, self._staged[due])
        elif op.name == "for" and any(inner.name == "dot" for inner in op.walk()):
            self._loop_of_dots(op)
        elif op not in self._skipped:
            super().visit(op)
        self._release(group for group in self._rings if group.last is op)

    def _take(self, op: ir.Op) -> None:
        for group, ring in self._rings.items():
            if group.first is op:
                self.placed |= ring.take(self, group)

    def _loop_of_dots(self, loop: ir.Op) -> None:
        how = self._how_to_overlap(loop)
        if isinstance(how, Miss):
            self.misses.note(loop, "overlap", how)
            super().visit(loop)
        elif isinstance(how, Skew):
            self._run_skewed(how)
        else:
            start, stop, _, *inits = self.all(loop.operands)
            self._drain(loop, self._overlap(loop, start, stop, inits))

    def _how_to_overlap(self, loop: ir.Op) -> list[ir.Op] | Skew | Miss:
        """The dots that can all run into the next iteration, or else a skew of the last one."""
        if any(ring.stages == 1 for group, ring in self._rings.items() if group.block is loop.body):
            return Miss("With one stage, an MMA must finish before the next copy can start.")
        if loop.operands[2].facts.low < 1:
            return Miss("The loop is not known to count upwards.", "Count upwards, and compute the index.")
        dots = self._plan.overlapped_dots(loop)
        if not isinstance(dots, Miss):
            return dots
        skew = Skew.of(loop, self._plan, self._registers)
        if isinstance(skew, Skew):
            return self.why_not_in_registers(skew.dot) or skew
        # A skew is for dots that feed each other, so only there is its reason the telling one.
        is_chain = any(
            op.name == "dot" and self.cores.in_accumulator_layout(op.operands[0]) for op in loop.walk()
        )
        return skew if skew and is_chain else dots

    def _release(self, groups: Iterable[BufferGroup]) -> None:
        for group in groups:
            self._rings[group].release()

    def _overlap(
        self,
        loop: ir.Op,
        first: ir.Value,
        stop: ir.Value,
        carried: list[ir.Value],
        side_work: Callable[[ir.Value], None] = lambda position: None,
    ) -> list[ir.Value]:
        """A stretch of the loop. One iteration's dots run on while the next one's are started."""
        b, start, step = self.b, self[loop.operands[0]], self[loop.operands[2]]
        self._overlapped = [op for op in loop.body.ops if op.name == "dot"]
        position = b.loop_variable(first, stop, step)
        self.bind(loop.body.args, [position, *(ir.Value(x.type, x.facts) for x in loop.body.args[1:])])
        with b.block(*(self.mapping[x] for x in loop.body.args)) as body:
            self.visit_all(loop.body.ops)
            b.location = self._overlapped[-1].location
            b.add("mma_wait", pending=len(self._overlapped))
            # The stage is free only once the batch that read it has retired, which is one iteration late.
            with b.when(b.apply("ne", position, start)):
                self._release(group for group in self._rings if group.block is loop.body)
            side_work(position)
            body.yields = self.all(loop.body.yields)
        b.location = loop.location
        return b.add("for", [first, stop, step, *carried], [x.type for x in loop.results], [body]).results

    def _drain(self, loop: ir.Op, results: list[ir.Value]) -> None:
        """Waits for what the loop's last stretch left running."""
        b, b.location = self.b, loop.location
        self.bind(loop.results, results)
        b.add("mma_wait", pending=0)
        with b.when(b.apply("lt", *self.all(loop.operands[:2]))):
            self._release(group for group in self._rings if group.block is loop.body)

    def _run_skewed(self, skew: Skew) -> None:
        """The first iteration starts no late dot, and the last one's runs after the loop."""
        b, (start, stop, step, *inits) = self.b, self.all(skew.loop.operands)
        with b.block() as some:
            state = self._skewed_iteration(skew, start, inits, None)
            second = b.apply("add", start, step)
            variable = b.loop_variable(second, stop, step)
            with b.block(variable, *(ir.Value(x.type) for x in state)) as body:
                body.yields = self._skewed_iteration(skew, variable, body.args[1:-1], body.args[-1])
            b.location = skew.loop.location
            *some.yields, left = b.add(
                "for", [second, stop, step, *state], [x.type for x in state], [body]
            ).results
            some.yields[skew.slot], stage = self._start_late(skew, left, some.yields[skew.slot])
            b.add("mma_wait", pending=0)
            self._rings[skew.group].release(stage)
        b.location = skew.loop.location
        blocks = [some, ir.Block(yields=inits)]
        whole = b.add("if", [b.apply("lt", start, stop)], [x.type for x in inits], blocks)
        self.bind(skew.loop.results, whole.results)

    def _skewed_iteration(
        self, skew: Skew, position: ir.Value, carried: list[ir.Value], left: ir.Value | None
    ) -> list[ir.Value]:
        """Gives the carried values with the last dot not yet added, and then its left operand."""
        b, body, stage = self.b, skew.loop.body, None
        self.bind(body.args, [position, *carried])
        for op in body.ops:
            b.location = op.location
            if op is skew.leader and left is not None:
                self._take(op)
                self.start_mma(op)
                self.mapping[body.args[1 + skew.slot]], stage = self._start_late(
                    skew, left, carried[skew.slot]
                )
                b.add("mma_wait", pending=1)
                self._release(group for group in self._rings if group.last is op)
            elif op is not skew.dot and op not in skew.late:
                self.visit(op)
        b.location = skew.dot.location
        self._take(skew.dot)
        if stage is not None:
            b.add("mma_wait", pending=0)
            self._rings[skew.group].release(stage)
        self.visit_all(skew.late)
        following = [skew.dot.operands[3] if x is skew.dot.result else x for x in body.yields]
        return [*self.all(following), self._masked(skew.dot, 0)]

    def _start_late(self, skew: Skew, left: ir.Value, acc: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The dot, and the stage that it reads."""
        b, ring = self.b, self._rings[skew.group]
        b.location, stage = skew.dot.location, ring.oldest()
        right = b.view(ring.operands(skew.group, stage)[skew.dot, 1])
        return b.emit("mma", [left, right, acc, TRUE], acc.type), stage
