"""The consumer of a warp-specialised loop: all but its copies, with the waits that its schedule chose."""

from __future__ import annotations

from collections.abc import Callable

from tilewright import ir
from tilewright.passes.expand.lower_dot import FALSE, TRUE
from tilewright.passes.remarks import Miss
from tilewright.passes.schedule.buffers import BufferGroup
from tilewright.passes.schedule.dependences import in_range
from tilewright.passes.schedule.epilogue import Epilogue, Staging
from tilewright.passes.schedule.loop_schedule import Schedule
from tilewright.passes.schedule.ring import Ring, RingReader
from tilewright.passes.schedule.waits import Accumulation, Skew


class Consumer(RingReader):
    """Its tiles come from the rings, and its accumulators are stored by TMA."""

    def __init__(
        self,
        outer: ir.Rewriter,
        schedule: Schedule,
        rings: dict[BufferGroup, Ring],
        staged: dict[Epilogue, Staging],
    ) -> None:
        super().__init__(outer, schedule.plan, rings)
        self._schedule, self._staged = schedule, staged
        self.skipped.update(op for epilogue in staged for op in epilogue.ops)
        self._accumulations = {k: x for k, x in schedule.overlaps.items() if isinstance(x, Accumulation)}
        self._accumulating = {dot for x in self._accumulations.values() for dot in x.dots}
        # These stages outlast their iteration, and whatever lowers the loop releases them.
        self._held_over = {group for x in self._accumulations.values() for group in x.groups}
        self._held_over |= {x.group for x in schedule.overlaps.values() if isinstance(x, Skew)}
        self._running: list[ir.Op] = []  # the dots of this block that have not been waited for
        self._finished: list[BufferGroup] = []  # with no use to come, but perhaps one that is running

    def visit(self, op: ir.Op) -> None:
        self.take(op)
        self._lower(op)
        self._release_after(op)

    def _lower(self, op: ir.Op) -> None:
        overlap = self._schedule.overlaps.get(op)
        if isinstance(overlap, Miss):
            self.misses.note(op, "overlap", overlap)
        if op in self._accumulating:
            self.start_mma(op)
        elif op in self._schedule.unawaited:
            self.start_mma(op)
            self._running.append(op)
        elif due := next((epilogue for epilogue in self._staged if epilogue.store is op), None):
            due.write(self, self._staged[due])
        elif isinstance(overlap, Skew):
            self._run_skewed(overlap)
        elif isinstance(overlap, Accumulation):
            self._drain(op, self._overlap(op, *_split(op, self.all(op.operands))))
        elif op not in self.skipped:
            super().visit(op)
            if op.name == "dot":
                self._running.clear()

    def _release_after(self, op: ir.Op) -> None:
        """Releases each stage whose last use has come, once no running MMA reads it."""
        self._finished += [x for x in self.rings if x.last is op and x not in self._held_over]
        for group in [x for x in self._finished if not any(dot in self._running for dot, _ in x.operands)]:
            self._finished.remove(group)
            self.rings[group].release()

    def _runs(self, loop: ir.Op) -> ir.Value:
        """Whether the loop has a first iteration."""
        head, _ = _split(loop, self.all(loop.operands))
        return in_range(self.b, *head) if loop.name == "for" else head[0]

    def _overlap(
        self,
        loop: ir.Op,
        head: list[ir.Value],
        carried: list[ir.Value],
        side_work: Callable[[ir.Value], None] = lambda position: None,
    ) -> list[ir.Value]:
        """A `while`, or a stretch of a `for`. One iteration's dots run on while the next one's start."""
        b, accumulation, is_for = self.b, self._accumulations[loop], loop.name == "for"
        args = [ir.Value(x.type, x.facts) for x in loop.body.args]
        args[:is_for] = [b.loop_variable(*head)] if is_for else []  # type: ignore[arg-type]
        self.bind(loop.body.args, args)
        flags = [] if is_for else [ir.Value(TRUE.type, name="has_run")]
        with b.block(*args, *flags) as body:
            self.visit_all(loop.body.ops)
            b.location = accumulation.dots[-1].location
            b.add("mma_wait", pending=len(accumulation.dots))
            # The stage is free only once the batch that read it has retired, which is one iteration late.
            with b.when(flags[0] if flags else b.apply("ne", args[0], self[loop.operands[0]])):
                for group in accumulation.groups:
                    self.rings[group].release()
            side_work(args[0])
            body.yields = [*self.all(loop.body.yields), *(TRUE for _ in flags)]
        b.location, inits = loop.location, [*carried, *(FALSE for _ in flags)]
        return b.add(loop.name, [*head, *inits], [x.type for x in inits], [body]).results[: len(carried)]

    def _drain(self, loop: ir.Op, results: list[ir.Value]) -> None:
        """Waits for what the loop's last stretch left running."""
        b, b.location = self.b, loop.location
        self.bind(loop.results, results)
        b.add("mma_wait", pending=0)
        with b.when(self._runs(loop)):
            for group in self._accumulations[loop].groups:
                self.rings[group].release()

    def _run_skewed(self, skew: Skew) -> None:
        """The first iteration starts no late dot, and the last one's runs after the loop."""
        b, loop = self.b, skew.loop
        head, inits = _split(loop, self.all(loop.operands))
        with b.block() as some:
            yields, left = self._skewed_iteration(skew, [*head[: loop.name == "for"], *inits], None)
            head_again, state = _split(loop, yields)
            args = [ir.Value(x.type, x.facts) for x in loop.body.args]
            if loop.name == "for":
                head_again = [b.apply("add", head[0], head[2]), *head[1:]]
                args[0] = b.loop_variable(*head_again)  # type: ignore[arg-type]
            with b.block(*args, carried_left := ir.Value(left.type)) as body:
                yields, next_left = self._skewed_iteration(skew, args, carried_left)
                body.yields = [*yields, next_left]
            b.location, types = loop.location, [x.type for x in (*state, left)]
            *some.yields, left = b.add(loop.name, [*head_again, *state, left], types, [body]).results
            some.yields[skew.slot], stage = self._start_late(skew, left, some.yields[skew.slot])
            b.add("mma_wait", pending=0)
            self.rings[skew.group].release(stage)
        b.location = loop.location
        whole = b.add("if", [self._runs(loop)], [x.type for x in inits], [some, ir.Block(yields=inits)])
        self.bind(loop.results, whole.results)

    def _skewed_iteration(
        self, skew: Skew, args: list[ir.Value], left: ir.Value | None
    ) -> tuple[list[ir.Value], ir.Value]:
        """Gives what the body yields, with the last dot not yet added, and that dot's left operand."""
        b, body, stage = self.b, skew.loop.body, None
        self.bind(body.args, args)
        is_read_later = skew.group.last is not skew.dot  # so the stage cannot wait for the body's end
        for op in body.ops:
            b.location = op.location
            if op is skew.leader and left is not None:
                self.take(op)
                self.start_mma(op)
                self.mapping[body.args[skew.slot]], stage = self._start_late(skew, left, args[skew.slot])
                b.add("mma_wait", pending=1)
                self._running.clear()
                self._release_after(op)
            elif op is not skew.dot and op not in skew.late:
                self.visit(op)
            elif op is skew.dot and is_read_later:
                self.take(op)
        b.location = skew.dot.location
        if not is_read_later:
            self.take(skew.dot)
        if stage is not None:
            b.add("mma_wait", pending=0)
            self.rings[skew.group].release(stage)
        self.visit_all(skew.late)
        following = [skew.dot.operands[3] if x is skew.dot.result else x for x in body.yields]
        return self.all(following), self._masked(skew.dot, 0)

    def _start_late(self, skew: Skew, left: ir.Value, acc: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The dot, and the stage that it reads."""
        b, ring = self.b, self.rings[skew.group]
        b.location, stage = skew.dot.location, ring.oldest()
        (right,) = (view for use, view in ring.views(skew.group, stage).items() if use.at is skew.dot)
        return b.emit("mma", [left, b.view(right), acc, TRUE], acc.type), stage


def _split(loop: ir.Op, values: list[ir.Value]) -> tuple[list[ir.Value], list[ir.Value]]:
    """A loop's operands or yields, as those that steer it and those that it carries."""
    own = len(values) - len(loop.results)
    return values[:own], values[own:]
