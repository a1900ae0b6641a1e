"""Loads a step's indices one step early, so that no copy waits for the load that gives its address.

An index that is the same at each step is loaded once. Either load is made only if its step will run.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.passes.analysis.loops import has_direction, in_range, may_go_on, narrowed
from tilewright.passes.schedule.dependences import Node, Slice


class IndexPrefetch:
    """The loads among `nodes`, a producer's slice, that each iteration of `loop` makes."""

    def __init__(self, loop: ir.Op, nodes: set[Node]) -> None:
        self.loop, self._nodes = loop, nodes
        loads = [op for op in loop.body.ops if op.name == "load" and op in nodes and has_direction(loop)]
        varying = {*loop.body.args, *(op.result for op in loads if ir.View.of(op.operands[0]).is_shared)}
        loads = [op for op in loads if op.result not in varying]  # a scratch array is quick to read
        self._early = {op: ir.Value(op.result.type, op.result.facts, op.result.name) for op in loads}
        for op in loop.body.ops:
            if any(x in varying for inner in op.walk() for x in inner.inputs()):
                varying.update(op.results)
        self._varying = [op for op in loads if op.result in varying]
        self.variables = [self._early[op] for op in self._varying]  # for the loop to carry

    def start(self, rewriter: ir.Rewriter) -> None:
        """Before the loop: loads the indices of its first step."""
        b, loads = rewriter.b, list(self._early)
        zeros = [b.broadcast(ir.constant(0, op.result.dtype), op.result.shape) for op in loads]
        position = rewriter[self.loop.operands[0]]
        self._load(rewriter, loads, position, self.loop.operands, zeros)

    def advance(self, rewriter: ir.Rewriter) -> set[ir.Op]:
        """At the top of a step: works out its addresses, and loads the next step's indices.

        In that order the new indices take the registers of the old, and nothing waits to move them there.
        Gives the operations that are done.
        """
        loop = self.loop
        rewriter.bind([op.result for op in self._early], rewriter.all(self._early.values()))
        if not self._varying:
            return set(self._early)
        now = Slice(rewriter, self._nodes, self._early)
        now.visit_all(loop.body.ops)
        rewriter.mapping |= now.mapping
        if loop.name == "for":
            head = rewriter.b.apply("add", *rewriter.all([loop.body.args[0], loop.operands[2]]))
        else:
            head = rewriter[may_go_on(loop)]
        self._load(rewriter, self._varying, head, loop.body.yields, rewriter.all(self.variables))
        return set(loop.body.ops)

    def _load(
        self,
        rewriter: ir.Rewriter,
        loads: list[ir.Op],
        head: ir.Value,
        flows: list[ir.Value],
        otherwise: list[ir.Value],
    ) -> None:
        """For the step that `flows` lead to. `head` is the position of a `for`, or a `while`'s condition."""
        if not loads:
            return
        b, loop, runs = rewriter.b, self.loop, head
        step = Slice(rewriter, self._nodes, [op for op in self._early if op not in loads])
        if loop.name == "for":
            step.mapping[loop.body.args[0]] = narrowed(b, head, loop)
            runs = in_range(b, head, *rewriter.all(loop.operands[1:3]))
        for i in (i for i in range(-len(loop.results), 0) if loop.results[i] in self._nodes):
            step.mapping[loop.body.args[i]] = rewriter[flows[i]]
        with b.block() as then:
            step.visit_all(loop.body.ops)
            then.yields = step.all(op.result for op in loads)
        b.location = loop.location
        whole = b.add("if", [runs], [x.type for x in otherwise], [then, ir.Block(yields=otherwise)])
        rewriter.bind([self._early[op] for op in loads], whole.results)
