"""Pipelines a loop within one role, for chips that cannot spare registers for a producer.

Each iteration uses its own stage, and starts the copies of a later one into the stage that the iteration
before it used. Events order all this, so warps drift apart and one's copies hide behind another's MMAs.
The copies come after the MMAs, except with two stages, which would leave them no time to land.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.passes.expand.lower_dot import Products
from tilewright.passes.schedule.async_loads import Channel, Feeds
from tilewright.passes.schedule.warp_specialize import Ring


class Prefetcher(Products):
    def __init__(self, outer: ir.Rewriter, feeds: Feeds, stages: dict[Channel, Ring]) -> None:
        super().__init__(outer, feeds.loop.body, feeds.warps, feeds.cores)
        self._feeds, self._stages = feeds, stages
        self._skipped = {op for channel in stages for op in channel.deferred}

    def _lead(self, channel: Channel) -> int:
        """How many iterations early the channel's copies start."""
        loop = self._feeds.parents[channel.first][0]
        return (
            self._stages[channel].stages - 1 if loop.name == "for" and loop.operands[2].facts.low > 0 else 0
        )

    def visit(self, op: ir.Op) -> None:
        for channel in (channel for channel in self._stages if channel.first is op):
            ring = self._stages[channel]
            if not self._lead(channel):
                ring.fill(self, channel, acquired=True)
            self.placed |= ring.take(self, channel)
            if self._lead(channel) == 1:
                self._fetch_next(channel)
        for channel in (channel for channel in self._stages if channel.block in op.blocks):
            for ahead in range(self._lead(channel)):
                self._fetch(channel, op, self[op.operands[0]], ahead)
        self.b.location = op.location
        if op not in self._skipped:
            super().visit(op)
        for channel in (channel for channel in self._stages if channel.last is op):
            self._stages[channel].release()
            if self._lead(channel) > 1:
                self._fetch_next(channel)

    def _fetch_next(self, channel: Channel) -> None:
        loop = self._feeds.parents[channel.first][0]
        self._fetch(channel, loop, self[loop.body.args[0]], self._lead(channel))

    def _fetch(self, channel: Channel, loop: ir.Op, position: ir.Value, ahead: int) -> None:
        """Starts the copies of the iteration `ahead` after `position`, if there is one."""
        b, (stop, step) = self.b, self.all(loop.operands[1:3])
        later = b.apply("add", position, b.apply("mul", step, ahead))
        with b.when(b.apply("lt", later, stop)):
            future = ir.Rewriter(b, self.mapping | {loop.body.args[0]: later})
            before = loop.body.ops[: loop.body.ops.index(channel.first)]
            future.visit_all(op for op in before if op in self._feeds.computable)
            self._stages[channel].fill(future, channel, acquired=True)
