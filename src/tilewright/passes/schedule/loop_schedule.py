"""A loop's schedule: what the scheduler has decided, as a value that the rewriters follow and tests read."""

from __future__ import annotations

from dataclasses import dataclass, field

from tilewright import ir
from tilewright.passes.analysis.resources import Usage
from tilewright.passes.schedule.buffers import BufferGroup, Use
from tilewright.passes.schedule.load_plan import LoadPlan
from tilewright.passes.schedule.waits import Accumulation, Overlap, Skew, overlap_of, unawaited_dots
from tilewright.passes.target import MAX_REGISTERS


@dataclass(frozen=True, eq=False)
class Schedule:
    usage: Usage | None = field(default=None, kw_only=True)  # estimated for each loop that has rings
    free_bytes: int = field(default=0, kw_only=True)  # of shared memory, after the rings
    budgets: tuple[int, int] | None = field(default=None, kw_only=True)  # registers: producer's, consumer's
    plan: LoadPlan
    depths: dict[BufferGroup, int]  # the stages of each group's ring
    has_producer: bool = False
    overlaps: dict[ir.Op, Overlap] = field(default_factory=dict)  # for each inner loop with dots
    unawaited: frozenset[ir.Op] = frozenset()  # the dots that are still running when the next one starts

    @staticmethod
    def warp_specialized(plan: LoadPlan, depths: dict[BufferGroup, int], registers: int) -> Schedule:
        loops = [op for op in plan.loop.walk() if op.name in ("for", "while")]
        loops = [loop for loop in loops if any(op.name == "dot" for op in loop.walk())]
        overlaps = {loop: overlap_of(loop, plan, depths, registers) for loop in loops}
        # A skew's leader is not followed by the dot that was written after it.
        unawaited = unawaited_dots(plan) - {x.leader for x in overlaps.values() if isinstance(x, Skew)}
        return Schedule(plan, depths, True, overlaps, frozenset(unawaited))

    @property
    def stages(self) -> int:
        """Of the innermost rings; 0 if the loop is not pipelined."""
        return max((depth for group, depth in self.depths.items() if group.is_innermost), default=0)

    @property
    def register_budget(self) -> int:
        return self.budgets[1] if self.budgets else MAX_REGISTERS

    def __str__(self) -> str:
        dots = [op for op in self.plan.loop.walk() if op.name == "dot"]
        lines = [f"{self.plan.warps} warps" + (" and a producer" if self.has_producer else "")]
        for group, depth in self.depths.items():
            lines.append(f"ring of {depth}")
            for buffer in group.buffers:
                uses = ", ".join(_describe(use, dots) for use in buffer.uses)
                lines.append(f"  {buffer.view.base.name} {ir.format_shape(buffer.type.shape)}: {uses}")
        return "\n".join([*lines, *(f"dot {i}: {self._wait(dot)}" for i, dot in enumerate(dots))])

    def _wait(self, dot: ir.Op) -> str:
        overlap = self.overlaps.get(self.plan.graph.loop_around(dot))
        if isinstance(overlap, Accumulation):
            return "runs into the next iteration"
        if isinstance(overlap, Skew) and overlap.dot is dot:
            return "starts in the next iteration"
        return "runs into the next dot" if dot in self.unawaited else "finishes at once"


def _describe(use: Use, dots: list[ir.Op]) -> str:
    text = (
        f"{('left', 'right')[use.operand[1]]} of dot {dots.index(use.operand[0])}" if use.operand else "read"
    )
    return text + (" transposed" if [axis for axis in use.axes if axis is not None] == [1, 0] else "")
