"""Multistage software pipelining with cp.async in one role, where a loop has no producer warps.

Each iteration uses its own stage, and runs the producer's slice of a later iteration, which fills the stage
that the one before it used. Events order all this, so warps drift apart and one's copies hide behind
another's MMAs. The copies come after the MMAs, except with two stages, which would leave them no time
to land.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright import ir
from tilewright.passes.analysis.loops import has_direction, in_range, may_go_on, narrowed
from tilewright.passes.remarks import Miss
from tilewright.passes.schedule.buffers import BufferGroup
from tilewright.passes.schedule.dependences import carrying
from tilewright.passes.schedule.index_prefetch import IndexPrefetch
from tilewright.passes.schedule.load_plan import LoadPlan
from tilewright.passes.schedule.producer import Producer, slice_of
from tilewright.passes.schedule.ring import Ring, RingReader

_MAX_UNROLLED = 3  # copies of the slice in a prologue
_NO_DIRECTION = Miss("The sign of the loop's step is not known.", "Count upwards, and compute the index.")


@dataclass(frozen=True, eq=False)
class _Prefetch:
    """A group's slice, which runs `lead` iterations ahead of `loop` with its own carried scalars."""

    group: BufferGroup
    loop: ir.Op
    lead: int
    slots: list[int]  # of the loop's carried values that the slice has, counted from the end
    # A `while`'s condition, a count of the stages in flight if it speculates, the indices, and those slots.
    variables: list[ir.Value]
    indices: IndexPrefetch


class MultistagePipeline(RingReader):
    def __init__(self, outer: ir.Rewriter, plan: LoadPlan, rings: dict[BufferGroup, Ring]) -> None:
        super().__init__(outer, plan, rings)
        self._prefetches = {group: found for group in rings if (found := self._prefetch(group))}

    def _prefetch(self, group: BufferGroup) -> _Prefetch | None:
        loop, lead = self.plan.graph.loop_around(group.first), self.rings[group].stages - 1
        if loop is self.plan.loop or not lead:
            return None
        if not has_direction(loop):
            self.misses.note(loop, "stages", _NO_DIRECTION)
            return None
        needed = slice_of(self.plan.graph, [group])
        slots = [i for i in range(-len(loop.results), 0) if loop.results[i] in needed]
        variables = [ir.Value(loop.operands[0].type, name="ahead")] if loop.name == "while" else []
        variables += [ir.Value(ir.INDEX, name="fetched")] if "speculative" in loop.attrs else []
        variables += (indices := IndexPrefetch(loop, needed)).variables
        variables += [ir.Value(x.type, x.facts, "ahead") for x in (loop.body.args[i] for i in slots)]
        return _Prefetch(group, loop, lead, slots, variables, indices)

    def visit(self, op: ir.Op) -> None:
        graph, prefetches = self.plan.graph, self._prefetches.values()
        for group, ring in self.rings.items():
            if group.first is op and group not in self._prefetches:
                ring.fill(self, group)
        self.take(op)
        for x in prefetches:
            if x.lead == 1 and graph.holder(x.group.first, x.loop.body) is op:
                self._step(x)
        variables = [variable for x in prefetches if x.loop is op for variable in self._prologue(x)]
        self.b.location = op.location
        if op not in self.skipped:
            super().visit(carrying(op, variables) if variables else op)
        for x in (x for x in prefetches if x.loop is op and "speculative" in op.attrs):
            with self.b.loop(0, self[x.variables[1]], 1, "unused"):
                self.rings[x.group].discard()
        for group, ring in self.rings.items():
            if group.last is op:
                ring.release()
            own = self._prefetches.get(group)
            if own and own.lead > 1 and graph.holder(group.last, own.loop.body) is op:
                self._step(own)

    def _step(self, prefetch: _Prefetch) -> None:
        if "speculative" in prefetch.loop.attrs:
            count = prefetch.variables[1]
            self.mapping[count] = self.b.apply("sub", self[count], 1)
        self._fetch(prefetch, prefetch.loop.body.args[:1], prefetch.lead)

    def _prologue(self, prefetch: _Prefetch) -> list[ir.Value]:
        """Starts the copies of the first iterations. Gives the variables that the loop must carry."""
        prefetch.indices.start(self)
        b, variables, start = self.b, prefetch.variables, prefetch.loop.operands[:1]
        firsts = _state(prefetch, self, start[0], prefetch.loop.operands, ir.Const(0))
        self.mapping |= zip(variables, firsts, strict=True)
        if prefetch.lead <= _MAX_UNROLLED:
            for ahead in range(prefetch.lead):
                self._fetch(prefetch, start, ahead)
            return variables
        args = [ir.Value(x.type, x.facts) for x in variables]
        with b.block(b.loop_variable(0, prefetch.lead, 1, "ahead"), *args) as body:
            self.bind(variables, args)
            self._fetch(prefetch, start, body.args[0])
            body.yields = self.all(variables)
        b.location = prefetch.loop.location
        loop = b.add("for", [0, prefetch.lead, 1, *firsts], [x.type for x in variables], [body])
        self.bind(variables, loop.results)
        return variables

    def _fetch(self, prefetch: _Prefetch, position: list[ir.Value], ahead: ir.Value | int) -> None:
        """Runs the slice for one more iteration, if there is one. In a `for` it is `ahead` of `position`."""
        b, loop, state = self.b, prefetch.loop, self.all(prefetch.variables)
        future = Producer(self, self.plan.graph, {prefetch.group: self.rings[prefetch.group]})
        if loop.name == "for":
            now, stop, step = self.all([*position, *loop.operands[1:3]])
            later = b.apply("add", now, b.apply("mul", step, ahead))
            future.mapping[loop.body.args[0]], runs = narrowed(b, later, loop), in_range(b, later, stop, step)
        else:
            runs = state[0]
        future.mapping |= zip((loop.body.args[i] for i in prefetch.slots[::-1]), state[::-1], strict=False)
        with b.block() as step_ahead:
            future.iteration(prefetch.indices)
            count = b.apply("add", state[1], 1) if "speculative" in loop.attrs else runs
            condition = may_go_on(loop) if loop.name == "while" else runs
            step_ahead.yields = _state(prefetch, future, condition, loop.body.yields, count)
        whole = b.add("if", [runs], [x.type for x in state], [step_ahead, ir.Block(yields=state)])
        self.bind(prefetch.variables, whole.results)


def _state(
    prefetch: _Prefetch, rewriter: ir.Rewriter, condition: ir.Value, flows: list[ir.Value], count: ir.Value
) -> list[ir.Value]:
    """The values of the variables, where `flows` are the loop's operands or its yields."""
    own = [rewriter[condition]] if prefetch.loop.name == "while" else []
    own += [count] if "speculative" in prefetch.loop.attrs else []
    return [*own, *rewriter.all([*prefetch.indices.variables, *(flows[i] for i in prefetch.slots)])]
