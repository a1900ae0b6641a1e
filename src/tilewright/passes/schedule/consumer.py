"""The consumer of a warp-specialised loop: all but its copies, in the order that its schedule chose."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from tilewright import ir
from tilewright.passes.analysis.loops import in_range
from tilewright.passes.expand.lower_dot import FALSE, TRUE
from tilewright.passes.remarks import Miss
from tilewright.passes.schedule.accumulation import Accumulation
from tilewright.passes.schedule.buffers import BufferGroup
from tilewright.passes.schedule.epilogue import Epilogue, Staging
from tilewright.passes.schedule.loop_schedule import Schedule
from tilewright.passes.schedule.ordering import Issue, Order, Wait, slot_of
from tilewright.passes.schedule.ring import Ring, RingReader

# From the previous iteration: each late dot's left operand, and whether a stage has yet to be waited for.
Lefts = Mapping[ir.Op | BufferGroup, ir.Value]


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
        self._schedule, self._staged, graph = schedule, staged, schedule.plan.graph
        self.skipped.update(op for epilogue in staged for op in epilogue.ops)
        self._accumulations = {k: x for k, x in schedule.overlaps.items() if isinstance(x, Accumulation)}
        self._accumulating = {dot for x in self._accumulations.values() for dot in x.dots}
        late = [dot for order in schedule.orders.values() for dot in order.late]
        self._late_groups = {dot: x for dot in late for x in rings if (dot, 1) in x.operands}
        # These stages outlast their iteration, and whatever lowers the loop releases them.
        self._held_over = {group for x in self._accumulations.values() for group in x.groups}
        self._held_over.update(self._late_groups.values())
        self._users = {x: {graph.holder(use.at, x.block) for use in x.uses} for x in rings}
        self._taken: dict[BufferGroup, set[ir.Op]] = {}  # each with the users that are still to come
        self._late_stages: dict[BufferGroup, tuple[ir.Value, set[ir.Op]]] = {}  # and the dots yet to finish
        self._awaited: set[BufferGroup] = set()  # among those
        self._running: list[ir.Op] = []  # the dots of this block that have not been waited for

    def visit_all(self, ops: Iterable[ir.Op]) -> None:
        if order := next((x for block, x in self._schedule.orders.items() if block.ops is ops), None):
            self._follow(order, {})
        else:
            super().visit_all(ops)

    def visit(self, op: ir.Op) -> None:
        self.take(op)
        self._lower(op)
        self._release_after(op)

    def take(self, op: ir.Op) -> None:
        """A stage is taken at whichever of its uses comes first."""
        for group in (x for x, users in self._users.items() if op in users and x not in self._taken):
            self.acquire(group)
            self._taken[group] = set(self._users[group])
        self.read(op)

    def _lower(self, op: ir.Op) -> None:
        overlap = self._schedule.overlaps.get(op)
        if isinstance(overlap, Miss):
            self.misses.note(op, "overlap", overlap)
        self._hold_operands(op)
        if op in self._accumulating:
            self.start_mma(op)
        elif due := next((epilogue for epilogue in self._staged if epilogue.store is op), None):
            due.write(self, self._staged[due])
        elif isinstance(overlap, Order):
            self._run_skewed(op, overlap)
        elif isinstance(overlap, Accumulation):
            self._drain(op, self._overlap(op, *_split(op, self.all(op.operands))))
        elif op not in self.skipped:
            super().visit(op)

    def _hold_operands(self, loop: ir.Op) -> None:
        """A stage that has no other use is then free for the next tile's operands."""
        held = {(dot, 0): dot for dot, holder in self._schedule.held.items() if holder is loop}
        self.held |= {dot: self.b.load(self.placed[operand]) for operand, dot in held.items()}
        for group, users in list(self._taken.items()):
            if users == {loop} and all(use.operand in held for use in group.uses):
                self.rings[group].release()
                del self._taken[group]

    def _release_after(self, *ops: ir.Op) -> None:
        """Releases each stage whose last use has come, once no running MMA reads it."""
        for group, users in list(self._taken.items()):
            users.difference_update(ops)
            if not users and group not in self._held_over and self._users[group].isdisjoint(self._running):
                self.rings[group].release()
                del self._taken[group]

    def _follow(self, order: Order, lefts: Lefts) -> None:
        """A late dot with no left operand is left out, as in a loop's first iteration."""
        for step in order.steps:
            if isinstance(step, Issue):
                dots = [dot for dot in step.dots if dot in lefts or dot not in order.late]
                self._issue(dots, lefts, order in self._schedule.turns)
            elif isinstance(step, Wait):
                self._wait_for([dot for dot in order.dots_until(step.dot) if dot in self._running])
            else:
                self.b.location = step.location
                self.visit(step)

    def _issue(self, dots: list[ir.Op], lefts: Lefts, takes_turn: bool) -> None:
        """All that could hold up a turn comes before it, but for the wait for a late dot's stage."""
        b, takes_turn = self.b, takes_turn and bool(dots)
        ready = {dot: self._operands_of(dot, lefts) for dot in dots if takes_turn}
        if takes_turn:
            b.add("turn_wait")
        for dot in dots:
            operands, b.location = ready.get(dot) or self._operands_of(dot, lefts), dot.location
            if dot in lefts:
                if (group := self._late_groups[dot]) in lefts and group not in self._awaited:
                    with b.when(lefts[group] if self.rings[group].is_ever_cleared else TRUE):
                        self.rings[group].wait(self._late_stages[group][0])
                    self._awaited.add(group)
                body = self.plan.graph.parents[dot][1]
                total = body.args[slot_of(dot, body)]
                self.mapping[total] = b.emit("mma", [*operands, self[total], TRUE], total.type)
            else:
                self.issue(dot, operands)
            self._running.append(dot)
        if takes_turn:
            b.add("turn_pass")
        self._release_after(*dots)

    def _operands_of(self, dot: ir.Op, lefts: Lefts) -> list[ir.Value]:
        self.b.location = dot.location
        if dot not in lefts:
            self.take(dot)
            return self.operands(dot)
        ring = self.rings[group := self._late_groups[dot]]
        if group not in self._late_stages:
            self._late_stages[group] = ring.oldest(), self._users[group].intersection(lefts)
        views = ring.views(group, self._late_stages[group][0])
        return [lefts[dot], *(self.b.view(view) for use, view in views.items() if use.at is dot)]

    def _wait_for(self, dots: list[ir.Op]) -> None:
        """These are the oldest that are running."""
        if not dots:
            return
        self.b.location, self._running = dots[-1].location, self._running[len(dots) :]
        self.b.add("mma_wait", pending=len(self._running))
        self._release_after()
        for group, (stage, readers) in list(self._late_stages.items()):
            readers.difference_update(dots)
            if not readers:
                self.rings[group].release(stage)
                del self._late_stages[group]
                self._awaited.discard(group)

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
            b.add("mma_wait", pending=accumulation.pending)
            # The stage is free only once the batch that read it has retired, which is one iteration late.
            with b.when(flags[0] if flags else b.apply("ne", args[0], self[loop.operands[0]])):
                for group in accumulation.rings:
                    self.rings[group].release()
            self._forget(loop.body)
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
            for group in self._accumulations[loop].rings:
                self.rings[group].release()

    def _forget(self, body: ir.Block) -> None:
        """The next iteration takes new stages, though it has yet to release these."""
        is_inside = self.plan.graph.is_inside
        self._taken = {
            group: users for group, users in self._taken.items() if not is_inside(group.first, body)
        }

    def _run_skewed(self, loop: ir.Op, order: Order) -> None:
        """The first iteration starts no late dot, and the last one's run after the loop."""
        b, count = self.b, len(loop.results)
        head, inits = _split(loop, self.all(loop.operands))
        with b.block() as some:
            yields, lefts = self._skewed_iteration(loop, order, [*head[: loop.name == "for"], *inits], {})
            head_again, state = _split(loop, yields)
            results = [*state, *lefts.values()]
            if loop.name == "for":
                head_again = [b.apply("add", head[0], head[2]), *head[1:]]
            results = self._skewed_loop(loop, order, head_again, results, lefts)
            self.bind(loop.body.args[-count:], results[:count])
            last_lefts = dict(zip(lefts, results[count:], strict=True))
            self._issue(list(order.late), last_lefts, order in self._schedule.turns)
            self._wait_for(self._running)
            some.yields = self.all(loop.body.args[-count:])
        b.location = loop.location
        whole = b.add("if", [self._runs(loop)], [x.type for x in inits], [some, ir.Block(yields=inits)])
        self.bind(loop.results, whole.results)

    def _skewed_loop(
        self, loop: ir.Op, order: Order, head: list[ir.Value], inits: list[ir.Value], firsts: Lefts
    ) -> list[ir.Value]:
        """It carries what the late dots need after the loop's own values."""
        b, args = self.b, [ir.Value(x.type, x.facts) for x in loop.body.args]
        if loop.name == "for":
            args[0] = b.loop_variable(*head)  # type: ignore[arg-type]
        carried = {key: ir.Value(x.type) for key, x in firsts.items()}
        with b.block(*args, *carried.values()) as body:
            yields, lefts = self._skewed_iteration(loop, order, args, carried)
            body.yields = [*yields, *lefts.values()]
        b.location = loop.location
        return b.add(loop.name, [*head, *inits], [x.type for x in inits], [body]).results

    def _skewed_iteration(
        self, loop: ir.Op, order: Order, args: list[ir.Value], lefts: Lefts
    ) -> tuple[list[ir.Value], Lefts]:
        """Gives what the body yields, with the late dots not yet added, and what those need."""
        self.bind(loop.body.args, args)
        self._follow(order, lefts)
        following: dict[ir.Op | BufferGroup, ir.Value] = {}
        for dot in order.late:
            self.b.location = dot.location
            group, following[dot] = self._late_groups[dot], self._masked(dot, 0)
            if group not in self._taken and group not in following:
                following[group] = self.rings[group].take_later(self, group)
        self._forget(loop.body)
        totals = {dot.result: dot.operands[3] for dot in order.late}
        return self.all(totals.get(x, x) for x in loop.body.yields), following


def _split(loop: ir.Op, values: list[ir.Value]) -> tuple[list[ir.Value], list[ir.Value]]:
    """A loop's operands or yields, as those that steer it and those that it carries."""
    own = len(values) - len(loop.results)
    return values[:own], values[own:]
