"""The producer: the backward slice of a loop from the addresses of its buffers, which starts their copies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright import ir
from tilewright.passes.schedule.buffers import Buffer, BufferGroup
from tilewright.passes.schedule.dependences import DependenceGraph, Node
from tilewright.passes.schedule.ring import Ring


def slice_of(graph: DependenceGraph, groups: Sequence[BufferGroup]) -> set[Node]:
    """The scalars, index vectors and control flow that tell when the groups are fetched, and from where."""
    loads = [buffer.load for group in groups for buffer in group.buffers]
    views = [load.operands[0] for load in loads]
    return graph.backward_slice([*views, *(x for load in loads for x in graph.ancestors(load))])


class Producer(ir.Rewriter):
    """It takes just the steps that the loop takes, so each stage that it fills is also consumed."""

    def __init__(
        self,
        outer: ir.Rewriter,
        graph: DependenceGraph,
        rings: dict[BufferGroup, Ring],
        multicast: Sequence[Buffer] = (),
    ) -> None:
        super().__init__(outer.b, dict(outer.mapping))
        self._rings, self._multicast, self._slice = rings, multicast, slice_of(graph, list(rings))

    def visit(self, op: ir.Op) -> None:
        for group, ring in self._rings.items():
            if group.first is op:
                ring.fill(self, group, self._multicast)
        self.b.location = op.location
        if op in self._slice:
            self.copy(self._pruned(op) if op.blocks else op)

    def _pruned(self, region: ir.Op) -> ir.Op:
        """A loop or a branch that hands on only the values of the slice."""
        kept = [result in self._slice for result in region.results]

        def prune(values: list[ir.Value]) -> list[ir.Value]:
            own = len(values) - len(kept)
            return [x for i, x in enumerate(values) if i < own or kept[i - own]]

        is_loop = region.name != "if"
        blocks = [ir.Block(prune(x.args) if is_loop else [], x.ops, prune(x.yields)) for x in region.blocks]
        operands = prune(region.operands) if is_loop else region.operands
        return replace(region, operands=operands, results=prune(region.results), blocks=blocks)
