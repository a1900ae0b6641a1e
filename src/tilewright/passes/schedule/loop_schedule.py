"""A loop's schedule: what the scheduler has decided, as a value that the rewriters follow and tests read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from tilewright import ir
from tilewright.ir.ops import FLOAT_UNARY
from tilewright.passes.analysis.resources import Usage
from tilewright.passes.remarks import Miss
from tilewright.passes.schedule.accumulation import Accumulation
from tilewright.passes.schedule.buffers import BufferGroup, Use
from tilewright.passes.schedule.load_plan import LoadPlan
from tilewright.passes.schedule.ordering import Issue, Order, Wait
from tilewright.passes.schedule.waits import Overlap, order_within, overlap_of
from tilewright.passes.schedule.warpgroups import operands_to_hold, takes_turns
from tilewright.passes.target import MAX_REGISTERS


@dataclass(frozen=True, eq=False)
class Schedule:
    usage: Usage | None = field(default=None, kw_only=True)  # estimated for each loop that has rings
    blocks_per_sm: int = field(default=1, kw_only=True)
    free_bytes: int = field(default=0, kw_only=True)  # of shared memory, after the rings
    budgets: tuple[int, int] | None = field(default=None, kw_only=True)  # registers: producer's, consumer's
    plan: LoadPlan
    depths: dict[BufferGroup, int]  # the stages of each group's ring
    has_producer: bool = False
    overlaps: dict[ir.Op, Overlap] = field(default_factory=dict)  # for each inner loop with dots
    orders: dict[ir.Block, Order] = field(default_factory=dict)  # for each other block with several MMAs
    turns: frozenset[Order] = frozenset()  # in these, the warpgroups take turns to issue
    held: dict[ir.Op, ir.Op] = field(default_factory=dict)  # the loop that holds a left operand, by its dot

    @staticmethod
    def warp_specialized(plan: LoadPlan, depths: dict[BufferGroup, int], registers: int) -> Schedule:
        owners = [op for op in plan.loop.walk() if op.blocks and any(x.name == "dot" for x in op.walk())]
        loops = [op for op in owners if op.name in ("for", "while")]
        overlaps = {loop: overlap_of(loop, plan, depths, registers) for loop in loops}
        orders = {loop.body: x for loop, x in overlaps.items() if isinstance(x, Order)}
        for block in (x for op in owners if isinstance(overlaps.get(op), Miss | None) for x in op.blocks):
            if order := order_within(block, plan, registers):
                orders[block] = order
        ordered = {loop: orders[loop.body] for loop in loops if loop.body in orders}
        turns = frozenset(order for order in ordered.values() if takes_turns(order, plan))
        held = {dot: x for x, order in ordered.items() for dot in operands_to_hold(x, order, plan, registers)}
        return Schedule(plan, depths, True, overlaps, orders, turns, held)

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
        lines[0] += f", {self.blocks_per_sm} blocks on each SM" * (self.blocks_per_sm > 1)
        for group, depth in self.depths.items():
            lines.append(f"{'the same ' * bool(group.host)}ring of {depth}")
            for buffer in group.buffers:
                uses = ", ".join(self._describe(use, dots) for use in buffer.uses)
                lines.append(f"  {buffer.view.base.name} {ir.format_shape(buffer.type.shape)}: {uses}")
        for block in dict.fromkeys(self.plan.graph.parents[dot][1] for dot in dots):
            if block in self.orders:
                lines += self._steps(self.orders[block], dots)
                continue
            for dot in (dot for dot in dots if dot in block.ops):
                runs_on = isinstance(self.overlaps.get(self.plan.graph.loop_around(dot)), Accumulation)
                wait = "runs into the next iteration" if runs_on else "finishes at once"
                lines.append(f"dot {dots.index(dot)}: {wait}")
        return "\n".join(lines)

    def _steps(self, order: Order, dots: list[ir.Op]) -> Iterator[str]:
        """Each issue and each wait, and between them the maths functions, reductions and stores."""
        work: dict[str, None] = {}
        for step in [*order.steps, None]:
            if isinstance(step, ir.Op):
                work |= dict.fromkeys(op.name.removesuffix("_ftz") for op in step.walk() if _is_notable(op))
                continue
            yield from [f"  {', '.join(work)}"] * bool(work)
            work = {}
            if isinstance(step, Issue):
                names = [
                    f"dot {dots.index(x)}" + " of the previous iteration" * (x in order.late)
                    for x in step.dots
                ]
                yield (
                    f"issue {', '.join(names)}"
                    + ", in turns" * (order in self.turns)
                    + ", in one warpgroup" * (self.plan.replicas(step.dots[0]) > 1)
                )
            elif isinstance(step, Wait):
                yield f"wait for dot {dots.index(step.dot)}"

    def _describe(self, use: Use, dots: list[ir.Op]) -> str:
        dot, side = use.operand or (None, 0)
        text = f"{('left', 'right')[side]} of dot {dots.index(dot)}" if dot else "read"
        text += " in part" * bool(use.cuts)
        text += " transposed" * ([axis for axis in use.axes if axis is not None] == [1, 0])
        return text + " from registers" * (dot in self.held and not side)


def _is_notable(op: ir.Op) -> bool:
    is_costly = op.name in FLOAT_UNARY or op.name in ("reduce", "scan", "sort", "store", "atomic")
    return is_costly and any(x.is_tile for x in op.operands)
