"""The producer: the backward slice of a loop from the addresses of its buffers, which starts their copies."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ir
from tilewright.passes.schedule.buffers import Buffer, BufferGroup
from tilewright.passes.schedule.dependences import DependenceGraph, Node, Slice, carrying
from tilewright.passes.schedule.index_prefetch import IndexPrefetch
from tilewright.passes.schedule.ring import Ring


def slice_of(graph: DependenceGraph, groups: Sequence[BufferGroup]) -> set[Node]:
    """The scalars, index vectors and control flow that tell when the groups are fetched, and from where."""
    loads = [buffer.load for group in groups for buffer in group.buffers]
    views = [load.operands[0] for load in loads]
    return graph.backward_slice([*views, *(x for load in loads for x in graph.ancestors(load))], loads[0])


class Producer(Slice):
    """It takes just the steps that the loop takes, so each stage that it fills is also consumed."""

    def __init__(
        self,
        outer: ir.Rewriter,
        graph: DependenceGraph,
        rings: dict[BufferGroup, Ring],
        multicast: Sequence[Buffer] = (),
    ) -> None:
        super().__init__(outer, slice_of(graph, list(rings)))
        self._rings, self._multicast = rings, multicast
        self._filling = {x for group in rings for x in graph.ancestors(group.first)}
        loops = {graph.loop_around(group.first) for group in rings if group.is_innermost} - {graph.loop}
        self._indices = {loop: IndexPrefetch(loop, self.nodes) for loop in loops}

    def visit(self, op: ir.Op) -> None:
        for group, ring in self._rings.items():
            if group.first is op:
                ring.fill(self, group, self._multicast)
        self.b.location = op.location
        if indices := self._indices.get(op):
            indices.start(self)
            loop = carrying(self.pruned(op), indices.variables)
            self._indices[loop] = indices
            self.copy(loop)
        else:
            super().visit(op)

    def copy_block(self, owner: ir.Op, block: ir.Block) -> ir.Block:
        if owner not in self._indices:
            return super().copy_block(owner, block)
        with self.b.block(*self.copy_arguments(owner, block)) as body:
            self.iteration(self._indices[owner])
            body.yields = self.all(block.yields)
        return body

    def iteration(self, indices: IndexPrefetch) -> None:
        """One step of a loop, whose arguments are mapped."""
        self.done |= indices.advance(self) - self._filling
        self.visit_all(indices.loop.body.ops)
