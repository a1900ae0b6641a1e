"""Multistage software pipelining with cp.async in one role, where a loop has no producer warps.

Each iteration uses its own stage, and runs the producer's slice of a later iteration, which fills the stage
that the one before it used. Events order all this, so warps drift apart and one's copies hide behind
another's MMAs. The copies come after the MMAs, except with two stages, which would leave them no time
to land.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright import ir
from tilewright.passes.analysis.loops import has_direction, in_range, narrowed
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
    variables: list[
        ir.Value
    ]  # stand for those as they are ahead, after a `while`'s condition and the indices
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
                self._fetch(x, x.loop.body.args[:1], x.lead)
        variables = [variable for x in prefetches if x.loop is op for variable in self._prologue(x)]
        self.b.location = op.location
        if op not in self.skipped:
            super().visit(carrying(op, variables) if variables else op)
        for group, ring in self.rings.items():
            if group.last is op:
                ring.release()
            own = self._prefetches.get(group)
            if own and own.lead > 1 and graph.holder(group.last, own.loop.body) is op:
                self._fetch(own, own.loop.body.args[:1], own.lead)

    def _prologue(self, prefetch: _Prefetch) -> list[ir.Value]:
        """Starts the copies of the first iterations. Gives the variables that the loop must carry."""
        prefetch.indices.start(self)
        self.mapping |= zip(
            prefetch.variables, self.all(_state(prefetch, prefetch.loop.operands)), strict=True
        )
        b, variables, start = self.b, prefetch.variables, prefetch.loop.operands[:1]
        if prefetch.lead <= _MAX_UNROLLED:
            for ahead in range(prefetch.lead):
                self._fetch(prefetch, start, ahead)
            return variables
        firsts, args = self.all(variables), [ir.Value(x.type, x.facts) for x in variables]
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
            step_ahead.yields = future.all(_state(prefetch, loop.body.yields))
        whole = b.add("if", [runs], [x.type for x in state], [step_ahead, ir.Block(yields=state)])
        self.bind(prefetch.variables, whole.results)


def _state(prefetch: _Prefetch, values: list[ir.Value]) -> list[ir.Value]:
    """Those of the loop's operands, or of its yields, that the slice carries."""
    condition = values[:1] if prefetch.loop.name == "while" else []
    return [*condition, *prefetch.indices.variables, *(values[i] for i in prefetch.slots)]
