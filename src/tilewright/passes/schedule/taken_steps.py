"""Rewrites a loop whose iterations may skip their work, so that each of its iterations does the work.

    for i in steps:                     i = the first step that is taken
        if is_taken(i):        ->       while there is such a step:
            work(i)                         work(i)
                                            i = the next step that is taken

`continue` and `break` give that form too. The dots then stand in the loop's own block, where they can run on
into the next iteration, and a pipeline's stages all hold steps that are taken.
"""

from __future__ import annotations

from typing import NamedTuple

from tilewright import ir
from tilewright.ir.ops import is_pure
from tilewright.passes.analysis.loops import has_direction, in_range
from tilewright.passes.expand.lower_dot import FALSE, TRUE
from tilewright.passes.layout import mma
from tilewright.passes.schedule.dependences import DependenceGraph

_MAX_NESTED_BRANCHES = 3  # each doubles the scalar code


class _Guard(NamedTuple):
    branch: ir.Op
    side: int  # that has the work


def visit_only_taken_steps(kernel: ir.Kernel, cores: mma.TensorCores) -> ir.Kernel:
    for _ in range(_MAX_NESTED_BRANCHES):
        guards: dict[ir.Op, _Guard] = {}
        for grid in (op for op in kernel.body.walk() if op.name == "parallel"):
            loops = [
                op for op in grid.walk() if op.name in ("for", "while") and _guarded_dots(op.body, cores)
            ]
            if loops:
                graph = DependenceGraph(grid)
                guards |= {loop: guard for loop in loops if (guard := _guard(loop, graph))}
        if not guards:
            break
        kernel = _Compactor(guards).run(kernel)
    return kernel


def _guarded_dots(block: ir.Block, cores: mma.TensorCores) -> bool:
    """Whether a branch of the block holds an MMA, outside any loop."""
    sides = [side for op in block.ops if op.name == "if" for side in op.blocks]
    dots = [op for side in sides for op in side.ops if op.name == "dot"]
    return any(map(cores.supports, dots)) or any(_guarded_dots(side, cores) for side in sides)


def _guard(loop: ir.Op, graph: DependenceGraph) -> _Guard | None:
    """The branch outside which an iteration has no effect, and changes no tile."""
    branch = next(op for op in loop.body.ops if any(inner.name == "dot" for inner in op.walk()))
    if branch.name != "if" or not has_direction(loop) or graph.why_not_ahead("It", [branch], branch):
        return None
    side = 0 if any(op.name == "dot" for op in branch.blocks[0].walk()) else 1
    work = set(branch.blocks[side].walk())
    for op in (op for op in loop.body.walk() if op not in work):
        is_idle = op.blocks or op.name == "check" or is_pure(op.name) or graph.reads_constant_memory(op)
        if op.name == "dot" or not is_idle:
            return None
    if_skipped = dict(zip(branch.results, branch.blocks[1 - side].yields, strict=True))
    for _, (_, following), arg in ir.carried(loop):
        if following.is_tile and if_skipped.get(following, following) is not arg:
            return None
    return _Guard(branch, side)


class _Compactor(ir.Rewriter):
    """A state is whether the loop goes on, the variable of a `for`, and the carried values."""

    def __init__(self, guards: dict[ir.Op, _Guard]) -> None:
        super().__init__()
        self._guards = guards

    def visit(self, op: ir.Op) -> None:
        if op not in self._guards:
            self.copy(op)
            return
        b, state = self.b, self.all(op.operands)
        if op.name == "for":
            state[:3] = in_range(b, *state[:3]), state[0]
        goes_on, *inits = self._seek(op, state)
        with b.block(*self._arguments(op)) as body:
            self._until_branch(op, body.args)
            body.yields = self._seek(op, self._from_branch(op, self._guards[op].side))
        b.location = op.location
        results = b.add("while", [goes_on, *inits], [x.type for x in inits], [body]).results
        self.bind(op.results, results[len(results) - len(op.results) :])

    def _arguments(self, loop: ir.Op) -> list[ir.Value]:
        return [ir.Value(x.type, x.facts) for x in loop.body.args]

    def _until_branch(self, loop: ir.Op, args: list[ir.Value]) -> None:
        self.bind(loop.body.args, args)
        self.visit_all(loop.body.ops[: loop.body.ops.index(self._guards[loop].branch)])

    def _from_branch(self, loop: ir.Op, side: int) -> list[ir.Value]:
        """The rest of an iteration that takes that side. Gives the next state."""
        b, branch, body = self.b, self._guards[loop].branch, loop.body
        self.visit_all(branch.blocks[side].ops)
        self.bind(branch.results, self.all(branch.blocks[side].yields))
        self.visit_all(body.ops[body.ops.index(branch) + 1 :])
        if loop.name == "while":
            return self.all(body.yields)
        b.location, (position, stop, step) = loop.location, self.all([body.args[0], *loop.operands[1:3]])
        following = b.apply("add", position, step)
        return [in_range(b, following, stop, step), following, *self.all(body.yields)]

    def _seek(self, loop: ir.Op, state: list[ir.Value]) -> list[ir.Value]:
        """The state at the first step from here on that is taken, or at the loop's end."""
        b, (branch, side) = self.b, self._guards[loop]
        own = [ir.Value(TRUE.type), *self._arguments(loop)]
        here = [old if old.is_tile else new for old, new in zip(state, own, strict=True)]
        with b.block(*_scalars(here)) as body:
            self._until_branch(loop, here[1:])
            condition, found = self[branch.operands[0]], ir.Block(yields=[FALSE, TRUE, *_scalars(here[1:])])
            with b.block() as skipped:
                following = _scalars(self._from_branch(loop, 1 - side))
                skipped.yields = [following[0], *following]
            b.location, sides = branch.location, [skipped, found] if side else [found, skipped]
            body.yields = [*b.add("if", [condition], [x.type for x in found.yields], sides).results]
        b.location, inits = loop.location, _scalars(state)
        results = b.add("while", [state[0], *inits], [x.type for x in inits], [body]).results
        for result, flows, _ in ir.carried(results[0].definition):
            result.facts = flows[0].facts.union(flows[1].facts)
        remaining = iter(results)
        return [x if x.is_tile else next(remaining) for x in state]


def _scalars(values: list[ir.Value]) -> list[ir.Value]:
    return [x for x in values if not x.is_tile]
