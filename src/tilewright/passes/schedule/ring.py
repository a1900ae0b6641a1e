"""The ring of stages through which a group of buffers passes, and the rewriter that reads from rings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright import ir
from tilewright.passes.expand.lower_dot import FALSE, DotLowering
from tilewright.passes.schedule.buffers import Buffer, BufferGroup, Use
from tilewright.passes.schedule.load_plan import LoadPlan


class _Excess(NamedTuple):
    """What was copied into a stage past the end of an axis."""

    stage: ir.View
    axis: int
    end: ir.Value
    exists: ir.Value


class Ring:
    """The shared arrays, events and cursors of the first of `groups`, which is the host of the others.

    `partners` blocks fill each stage together.
    """

    def __init__(
        self, b: ir.Builder, groups: list[BufferGroup], stages: int, partners: int = 1, *, by_tma: bool = True
    ) -> None:
        group = groups[0]
        self._b, self.stages, self._is_shared, self._by_tma = b, stages, partners > 1, by_tma
        self._arrays = [
            b.shared(x.type.dtype, (stages, *x.type.shape), f"{x.view.base.name}_stages")
            for x in group.buffers
        ]
        self._full = self._declare("events", "full", (stages,), arrivals=len(group.buffers), ready=False)
        self._empty = self._declare("events", "empty", (stages,), arrivals=partners, ready=True)
        self.is_ever_cleared = any(buffer.overshot_axes(by_tma) for x in groups for buffer in x.buffers)
        if self.is_ever_cleared:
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

    def fill(self, rewriter: ir.Rewriter, group: BufferGroup, multicast: Sequence[Buffer] = ()) -> None:
        """Waits for a free stage, and starts the group's copies into it."""
        b = self._b
        b.add("wait", [self._empty, stage := self._next(self._fill)])
        for buffer, array in zip(group.buffers, self._arrays, strict=False):
            b.location = buffer.load.location
            source = buffer.source(buffer.view_in(rewriter), b, self._by_tma)
            filled = replace(
                ir.View.whole(array, stage), shape=source.shape, extents=tuple(map(ir.Const, source.shape))
            )
            views = b.view(source), b.view(filled)
            # Threads that copy for themselves have each waited for the stage.
            acquired = {} if self._by_tma and not buffer.is_by_threads else {"acquired": True}
            attrs = {"multicast": buffer in multicast, "loose": buffer.loose_axis, **acquired}
            b.add("copy_in", [*views, self._full, stage], **attrs)
        for _ in self._arrays[len(group.buffers) :]:  # the event counts on a copy into each array
            b.add("arrive", [self._full, stage], cluster=False)

    def take(self, rewriter: ir.Rewriter, group: BufferGroup) -> dict[Use, ir.View]:
        """Waits for a full stage, and gives each use's view of it."""
        self.wait(stage := self._next(self._use))
        for excess in self._excesses(rewriter, group, stage):
            self._clear(excess)
        return self.views(group, stage)

    def take_later(self, rewriter: ir.Rewriter, group: BufferGroup) -> ir.Value:
        """Takes a stage now only if it must be cleared. Gives whether the caller has yet to `wait` for it."""
        b, stage = self._b, self._next(self._use)
        is_short: ir.Value = FALSE
        for excess in (excesses := self._excesses(rewriter, group, stage)):
            is_short = b.apply("or", is_short, excess.exists)
        with b.when(is_short):
            self.wait(stage)
            for excess in excesses:
                self._clear(excess)
        return b.apply("not", is_short)

    def wait(self, stage: ir.Value) -> None:
        self._b.add("wait", [self._full, stage])

    def _excesses(self, rewriter: ir.Rewriter, group: BufferGroup, stage: ir.Value) -> list[_Excess]:
        b, found = self._b, []
        for buffer, array in zip(group.buffers, self._arrays, strict=False):
            for axis in buffer.overshot_axes(self._by_tma):
                view, (taken,) = buffer.view_in(rewriter), buffer.ends(axis)
                end = b.apply("min", view.extents[axis], rewriter[taken])
                exists = b.apply("lt", end, buffer.source(view, b, self._by_tma).extents[axis])
                found.append(_Excess(ir.View.whole(array, stage), axis, end, exists))
        return found

    def _clear(self, excess: _Excess) -> None:
        """The excess may be NaN, which no factor of zero would cancel."""
        b, (stage, axis, end, exists) = self._b, excess
        with b.when(exists):
            # Along the last axis a thread would test and store each element, in thousands of instructions.
            size = stage.shape[axis]
            lines = size if axis < len(stage.shape) - 1 else 1
            with b.loop(end, size, lines, "line") as at:
                starts, shape, extents = list(stage.starts), list(stage.shape), list(stage.extents)
                starts[1 + axis], shape[axis], extents[axis] = at, lines, b.extent(at, size, lines)
                part = replace(stage, starts=tuple(starts), shape=tuple(shape), extents=tuple(extents))
                zeros = b.broadcast(ir.constant(0, part.base.dtype), part.shape)
                # An event orders this, as a barrier would also stand in the way of every whole tile.
                b.add("store", [b.view(part), zeros], acquired=True)
            b.add("arrive", [self._cleared, 0], cluster=False)
            b.add("wait", [self._cleared, 0])

    def views(self, group: BufferGroup, stage: ir.Value) -> dict[Use, ir.View]:
        pairs = zip(group.buffers, self._arrays, strict=False)
        return {use: use.view(array, stage) for buffer, array in pairs for use in buffer.uses}

    def discard(self) -> None:
        """Frees a stage that was filled for a step which never came, once its copies have landed."""
        self.wait(self._next(self._use))
        self.release()

    def oldest(self) -> ir.Value:
        """The stage that was taken first. The caller must release it by this number."""
        return self._next(self._free)

    def release(self, stage: ir.Value | None = None) -> None:
        self._b.add("arrive", [self._empty, stage or self.oldest()], cluster=self._is_shared)


class RingReader(DotLowering):
    """Copies a loop's body, with views of stages in place of the loads that have buffers."""

    def __init__(self, outer: ir.Rewriter, plan: LoadPlan, rings: dict[BufferGroup, Ring]) -> None:
        super().__init__(outer, plan.loop.body, plan.warps, plan.cores, plan.misses)
        self.plan, self.rings = plan, rings
        self.skipped = {op for group in rings for op in group.deferred}
        for tile in plan.made_from_stages():
            users = plan.graph.users[tile]
            is_left = any(
                x.name == "dot" and x.operands[0] is tile and x.result.block is tile.block for x in users
            )
            if is_left and tile.definition not in self.skipped and not self.cores.in_accumulator_layout(tile):
                self.unpacked.add(tile)
        self._views: dict[Use, ir.View] = {}

    def take(self, op: ir.Op) -> None:
        """Waits for the stages that `op` is the first to need, and reads what it needs in registers."""
        for group in self.rings:
            if group.first is op:
                self.acquire(group)
        self.read(op)

    def acquire(self, group: BufferGroup) -> None:
        self._views |= self.rings[group].take(self, group)
        self.placed |= {use.operand: self._views[use] for use in group.uses if use.operand}

    def read(self, op: ir.Op) -> None:
        b, location, steps, tiles = self.b, self.b.location, set[ir.Op](), dict[ir.Value, ir.Value]()
        for buffer in (buffer for group in self.rings for buffer in group.buffers):
            for use in (use for use in buffer.uses if use.at is op and not use.operand):
                b.location, view = use.value.definition.location, self._views[use]
                if (key := b.view(view)) not in tiles:
                    tiles[key] = b.load(view)
                self.bind([use.value], [tiles[key]])
                steps.update(use.prologue)
        for step in sorted(steps, key=self.plan.graph.parents[op][1].ops.index):
            b.location = step.location
            self.copy(step)
            self.unpacked.add(step.result)
        b.location = location
