"""Gives a loop with several dots a second body, without branches, for the steps that need none.

Most steps have whole tiles, and a mask that hides nothing. Each test for that is a branch, and `ptxas`
interleaves no arithmetic or MMAs across one. So after each general step, an inner loop takes all the steady
steps that follow it. Its condition makes the tests, so the other steps may lie anywhere in the range.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tilewright import ir
from tilewright.ir.ops import is_pure
from tilewright.passes.analysis.loops import has_direction, in_range, narrowed
from tilewright.passes.schedule.loop_schedule import Schedule

Assumptions = dict[ir.Value, ir.Value]  # scalars of a loop's body, and the constants that they usually are
State = list[ir.Value]  # the loop's variable, and then what it carries


def split_steady_steps(kernel: ir.Kernel, schedules: Sequence[Schedule]) -> ir.Kernel:
    """Of the scheduler's loops whose MMAs all finish within their iteration."""
    locations = {
        op.location
        for x in schedules
        for op in x.plan.loop.walk()
        if op.name == "for" and (op.body in x.orders or not x.has_producer)
    }
    loops = [op for op in kernel.body.walk() if op.name == "for" and op.location in locations]
    loops = [op for op in loops if has_direction(op) and sum(x.name == "mma" for x in op.body.ops) > 1]
    found = {loop: usual for loop in loops if (usual := _assumptions(loop))}
    return ir.replace_ops(kernel, found, lambda outer, loop: _Split(outer, loop, found[loop]).results())


def _known_ahead(loop: ir.Op) -> Iterator[ir.Op]:
    """The arithmetic on scalars that follows from the loop's variable, and from what stands outside it."""
    known = {loop.body.args[0]}
    for op in loop.body.ops:
        is_scalar = is_pure(op.name) and all(x.is_scalar for x in (*op.operands, *op.results))
        if (
            is_scalar
            and op.name != "native"
            and all(x in known or x.block is not loop.body for x in op.operands)
        ):
            known.update(op.results)
            yield op


def _assumptions(loop: ir.Op) -> Assumptions:
    """Tiles are whole, and a branch that may leave a tile as it is does so."""
    ahead = {op.result: op for op in _known_ahead(loop)}
    usual: Assumptions = {x: ir.Const(op.attrs["capacity"]) for x, op in ahead.items() if op.name == "extent"}
    for op in loop.body.ops:
        changes_tile = op.name == "if" and any(x.is_tile for x in op.results)
        changes_tile &= not any(x.name == "copy_in" for x in op.walk())  # a prefetch is rarely left out
        if changes_tile and op.operands[0] in ahead and not all(side.ops for side in op.blocks):
            usual[op.operands[0]] = ir.Const(not op.blocks[0].ops, ir.dtypes.bool_)
    return usual


class _Step(ir.Rewriter):
    """Copies operations of a loop's body. `tests` are what must hold for the assumptions to be right."""

    def __init__(self, outer: ir.Rewriter, loop: ir.Op, position: ir.Value, assumptions: Assumptions) -> None:
        super().__init__(outer.b, {**outer.mapping, loop.body.args[0]: narrowed(outer.b, position, loop)})
        self._assumptions = assumptions
        self.tests: list[ir.Value] = []

    def visit(self, op: ir.Op) -> None:
        self.copy(op)
        for x in op.results:
            if x in self._assumptions:
                self.tests.append(self.b.apply("eq", self[x], self._assumptions[x]))
                self.mapping[x] = self._assumptions[x]


class _Split:
    def __init__(self, outer: ir.Rewriter, loop: ir.Op, assumptions: Assumptions) -> None:
        self._outer, self._b, self._loop, self._assumptions = outer, outer.b, loop, assumptions
        self._start, self._stop, self._stride, *self._inits = outer.all(loop.operands)

    def results(self) -> list[ir.Value]:
        def steady_step(state: State) -> State:
            return self._step(state, self._assumptions)

        def general_step(state: State) -> State:
            return self._while(self._is_steady, steady_step, self._step(state, {}))

        return self._while(self._runs, general_step, [self._start, *self._inits])[1:]

    def _runs(self, position: ir.Value) -> ir.Value:
        return in_range(self._b, position, self._stop, self._stride)

    def _is_steady(self, position: ir.Value) -> ir.Value:
        step, holds = _Step(self._outer, self._loop, position, self._assumptions), self._runs(position)
        step.visit_all(_known_ahead(self._loop))
        for test in step.tests:
            holds = self._b.apply("and", holds, test)
        return holds

    def _step(self, state: State, assumptions: Assumptions) -> State:
        body, step = self._loop.body, _Step(self._outer, self._loop, state[0], assumptions)
        step.bind(body.args[1:], state[1:])
        step.visit_all(body.ops)
        return [self._b.apply("add", state[0], self._stride), *step.all(body.yields)]

    def _while(
        self, holds: Callable[[ir.Value], ir.Value], body: Callable[[State], State], state: State
    ) -> State:
        b, (variable, *carried) = self._b, self._loop.body.args
        args = [ir.Value(x.type, x.facts, x.name) for x in (variable, *carried)]
        # The last value lies one step past the range.
        args[0].facts = variable.facts.union(self._start.facts).union(
            ir.facts.infer("add", [variable.facts, self._stride.facts], variable.dtype)
        )
        first = holds(state[0])
        with b.block(*args) as block:
            following = body(args)
            block.yields = [holds(following[0]), *following]
        b.location = self._loop.location
        results = b.add("while", [first, *state], [x.type for x in args], [block]).results
        for result, before in zip(results, [args[0], *self._loop.results], strict=True):
            result.facts = before.facts
        return results
