"""The order of tiles in which those that stream the same operands run together."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright import ir
from tilewright.ir.tiling import BAND, TileOrder
from tilewright.passes.schedule.load_plan import LoadPlan


@dataclass(frozen=True)
class InterchangedOrder(TileOrder):
    """Walks the grid as if its axes had been written in another order."""

    nesting: tuple[int, ...] = ()  # the axes, from the slowest to the fastest

    def starts(self, b: ir.Builder, tile_id: ir.Value, block: ir.Value) -> list[ir.Value]:
        sizes, steps = [self.sizes[i] for i in self.nesting], [self.steps[i] for i in self.nesting]
        order = TileOrder(sizes, steps, self.cluster, self.nesting.index(self.axis), self.band)
        starts = order.starts(b, tile_id, block)
        return [starts[self.nesting.index(axis)] for axis in range(len(starts))]


def order_for_reuse(plan: LoadPlan, order: TileOrder) -> TileOrder:
    """Axes that change every streamed operand, such as a batch or the parts of split-K, go outermost.

    Neighbouring blocks then ask L2 for the same lines at the same time, and a wave reads less from memory.
    """
    axes, has_dot = tuple(range(len(order.sizes))), any(op.name == "dot" for op in plan.loop.walk())
    streamed = {x.load.result for group in plan.groups if group.is_innermost for x in group.buffers}
    if not has_dot or not streamed:
        return replace(order, band=BAND if has_dot else 1)
    nesting = axes
    if len(axes) > 2:  # bands already keep two axes together
        nesting = tuple(sorted(axes, key=lambda axis: not streamed <= plan.graph.reached_from(axis)))
    # If the fastest axis changes none of them, its tiles had best run together.
    band = 1 if streamed.isdisjoint(plan.graph.dependents(nesting[-1])) else BAND
    if nesting == axes:
        return replace(order, band=band)
    return InterchangedOrder(order.sizes, order.steps, order.cluster, order.axis, band, nesting)
