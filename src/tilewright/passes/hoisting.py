"""Reads an operand once, before a loop, where each of the loop's products would read the same one again."""

from __future__ import annotations

from tilewright import ir
from tilewright.passes.outline import groups_touched


def hoist_operands(kernel: ir.Kernel) -> ir.Kernel:
    users = ir.users_of(kernel.body)
    hoisted = {
        loop: loads
        for parallel in kernel.body.walk()
        if parallel.name == "parallel"
        for loop in parallel.walk()
        if (loads := _unchanging_operands(loop, parallel, users))
    }
    return _Hoister(hoisted).run(kernel) if hoisted else kernel


def _unchanging_operands(loop: ir.Op, parallel: ir.Op, users: dict[ir.Value, list[ir.Op]]) -> list[ir.Op]:
    if loop.name != "for" or loop.operands[2].facts.low < 1:
        return []
    written = groups_touched([parallel], written=True)
    return [
        op
        for op in loop.body.ops
        if op.name == "load"
        and not any(x.block is loop.body for x in op.operands[0].definition.operands)
        and not groups_touched([op]) & written
        # These wait in shared memory. Any other tile would hold registers for the whole loop.
        and all(
            user.name == "dot" and user.operands[2].host and op.result not in user.operands[3:]
            for user in users[op.result]
        )
    ]


class _Hoister(ir.Rewriter):
    def __init__(self, hoisted: dict[ir.Op, list[ir.Op]]) -> None:
        super().__init__()
        self._hoisted = hoisted
        self._moved = {load for loads in hoisted.values() for load in loads}

    def visit(self, op: ir.Op) -> None:
        if op in self._moved:
            return
        if op not in self._hoisted:
            self.copy(op)
            return
        b, (start, stop, _, *inits) = self.b, self.all(op.operands)
        if isinstance(runs := b.apply("lt", start, stop), ir.Const) and runs.value:
            self._loop_after_loads(op)
            return
        # Where the loop does not run, the operand's indices need not be valid.
        with b.block() as some:
            self._loop_after_loads(op)
            some.yields = self.all(op.results)
        whole = b.add("if", [runs], [x.type for x in inits], [some, ir.Block(yields=inits)])
        self.bind(op.results, whole.results)

    def _loop_after_loads(self, loop: ir.Op) -> None:
        for load in self._hoisted[loop]:
            self.b.location = load.location
            self.copy(load.operands[0].definition)
            self.copy(load)
        self.copy(loop)
