"""Multistage software pipelining with cp.async in one role, for chips without warp specialisation.

Each iteration uses its own stage, and starts the copies of a later one into the stage that the iteration
before it used. Events order all this, so warps drift apart and one's copies hide behind another's MMAs.
The copies come after the MMAs, except with two stages, which would leave them no time to land.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.passes.expand.lower_dot import DotLowering
from tilewright.passes.remarks import Miss
from tilewright.passes.schedule.async_loads import BufferGroup
from tilewright.passes.schedule.load_plan import LoadPlan
from tilewright.passes.schedule.warp_specialize import Ring

_JUST_IN_TIME = Miss(
    "On this chip, copies start early only for a dot that is outside any branch, in a loop that counts up.",
    "Loop upwards over only the steps that are taken, as `for i in range(count)` with `k = steps[i]` does.",
)


class MultistagePipeline(DotLowering):
    def __init__(self, outer: ir.Rewriter, plan: LoadPlan, stages: dict[BufferGroup, Ring]) -> None:
        super().__init__(outer, plan.loop.body, plan.warps, plan.cores, plan.misses)
        self._plan, self._stages = plan, stages
        self._skipped = {op for group in stages for op in group.deferred}

    def _lead(self, group: BufferGroup) -> int:
        """How many iterations early the group's copies start."""
        loop = self._plan.parents[group.first][0]
        return self._stages[group].stages - 1 if loop.name == "for" and loop.operands[2].facts.low > 0 else 0

    def visit(self, op: ir.Op) -> None:
        for group in (group for group in self._stages if group.first is op):
            ring = self._stages[group]
            if not self._lead(group):
                ring.fill(self, group, acquired=True)
                if ring.stages > 1 and (loop := self._plan.loop_around(op)) is not self._plan.loop:
                    self.misses.note(loop, "stages", _JUST_IN_TIME)
            self.placed |= ring.take(self, group)
            if self._lead(group) == 1:
                self._fetch_next(group)
        for group in (group for group in self._stages if group.block in op.blocks):
            for ahead in range(self._lead(group)):
                self._fetch(group, op, self[op.operands[0]], ahead)
        self.b.location = op.location
        if op not in self._skipped:
            super().visit(op)
        for group in (group for group in self._stages if group.last is op):
            self._stages[group].release()
            if self._lead(group) > 1:
                self._fetch_next(group)

    def _fetch_next(self, group: BufferGroup) -> None:
        loop = self._plan.parents[group.first][0]
        self._fetch(group, loop, self[loop.body.args[0]], self._lead(group))

    def _fetch(self, group: BufferGroup, loop: ir.Op, position: ir.Value, ahead: int) -> None:
        """Starts the copies of the iteration `ahead` after `position`, if there is one."""
        b, (stop, step) = self.b, self.all(loop.operands[1:3])
        later = b.apply("add", position, b.apply("mul", step, ahead))
        with b.when(b.apply("lt", later, stop)):
            future = ir.Rewriter(b, self.mapping | {loop.body.args[0]: later})
            before = loop.body.ops[: loop.body.ops.index(group.first)]
            future.visit_all(op for op in before if op in self._plan.computable)
            self._stages[group].fill(future, group, acquired=True)
