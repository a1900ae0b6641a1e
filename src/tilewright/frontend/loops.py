"""Runs `for` and `while`: unrolled, as loops inside the kernel, or as `parallel` iterations."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from tilewright import ir
from tilewright.frontend import flow, syntax
from tilewright.frontend.branches import CONDITIONAL, LEAVE, RAISED, RESULT, RETURNED, RUNNING, SKIP, Branches
from tilewright.frontend.evaluation import items
from tilewright.frontend.flow import Variables
from tilewright.frontend.forms import ABSENT, Unusable, is_unset
from tilewright.frontend.messages import holds_run_time
from tilewright.language.arrays import as_tile, scalar
from tilewright.language.context import builder, current, fail
from tilewright.language.loops import MAX_UNROLLED, Grid, SerialLoop, serial_range

AnyLoop = ast.For | ast.While
Body = Callable[[Any, Variables], Variables]

_LOOP_LOCAL = Unusable("is set only inside a loop that may not run", "Give it a value before the loop.")
_SHARED_BY_ITERATIONS = Unusable(
    "is changed by the iterations of tw.parallel, which run at the same time",
    "Use another name inside the loop, or collect results with tw.atomic_add.",
)


class Loops(Branches):
    def For(self, node: ast.For) -> None:
        loop = self.visit(node.iter)
        if isinstance(loop, range):
            loop = serial_range(loop.start, loop.stop, loop.step)
        if isinstance(loop, Grid):
            self._parallel(node, loop)
        elif not isinstance(loop, SerialLoop):
            self._unrolled(node, items(loop))
        elif syntax.breaks(node.body) or syntax.contains(node.body, ast.Return):
            self._for_with_exits(node, loop)
        else:
            self._run_loop(node, partial(flow.serial_loop, loop), {}, _certainly_runs(loop))
        self._finish_loop(node)

    def While(self, node: ast.While) -> None:
        if not self._fold_while(node):
            first = flow.truth(self.test(node.test))
            again = partial(self.test, node.test)
            self._loop_while(node, first, {}, lambda: None, again, ir.is_const(first, True))
        self._finish_loop(node)

    def _finish_loop(self, node: AnyLoop) -> None:
        left = self.variables[LEAVE]
        self.variables |= {SKIP: self.variables[RETURNED], LEAVE: self.variables[RETURNED]}
        if node.orelse:
            self.fork(left, lambda: None, partial(self.block, node.orelse))

    @contextmanager
    def _rejoining(self) -> Iterator[None]:
        """At its end, the paths that took `break` or `continue` meet the others again."""
        outer, self.unset_if_skipped = self.unset_if_skipped, set()
        try:
            yield
            self.variables |= dict.fromkeys(self.unset_if_skipped, CONDITIONAL) | {RAISED: False}
        finally:
            self.unset_if_skipped = outer

    def _iteration(self, node: AnyLoop, item: Any) -> None:
        self.session.count_copy()
        self.variables |= RUNNING
        with self._rejoining():
            if isinstance(node, ast.For):
                self.assign(node.target, item)
            self.block(node.body)

    def _unrolled(self, node: ast.For, items: Sequence[Any]) -> None:
        for item in items:
            with self._rejoining():
                self.unless(LEAVE, partial(self._iteration, node, item))

    def _fold_while(self, node: ast.While) -> bool:
        """Runs a loop at compile time, if all that it does is to compute constants."""
        before, names = self.variables, [*syntax.assigned(node.body, self.variables), *RUNNING, RESULT]
        self.variables = dict(before)
        with current().attempt() as withdraw, builder().block() as effects:
            for _ in range(MAX_UNROLLED):
                if (goes_on := self.test(node.test)) is False and not effects.ops:
                    return True
                if goes_on is not True or holds_run_time([self.variables[name] for name in names]):
                    break
                self._iteration(node, None)
                if effects.ops or holds_run_time([self.variables[name] for name in names]):
                    break
                if self.variables[LEAVE]:
                    return True
            else:
                fail(f"this loop over constants has not ended after {MAX_UNROLLED:,} rounds")
        withdraw()
        self.variables = before
        return False

    def _run_loop(
        self, node: AnyLoop, build: Callable[[Variables, Body], Variables], hidden: Variables, runs: bool
    ) -> None:
        """Builds a loop inside the kernel. `build` gets the variables to carry, and the body."""
        before = self.variables | hidden
        names = syntax.assigned([node.target, *node.body] if isinstance(node, ast.For) else node.body, before)
        outliving = syntax.read_after(self.function.tree, node) if runs else set()
        before |= {name: ABSENT for name in names if name in outliving and is_unset(before[name])}
        carried = [name for name in names if before[name] is not ABSENT or name in outliving] + list(hidden)
        if syntax.contains(node.body, ast.Return):
            carried += [RETURNED, RESULT]
        before |= {name: _LOOP_LOCAL for name in names if name not in carried}

        def body(item: Any, state: Variables) -> Variables:
            self.variables = before | state
            self._iteration(node, item() if hidden else item)
            return self.variables

        self.variables = before | build({name: before[name] for name in carried}, body)

    def _loop_while(
        self,
        node: AnyLoop,
        first: ir.Value,
        hidden: Variables,
        item: Callable[[], Any],
        again: Callable[[], Any],
        runs: bool,
    ) -> None:
        def build(state: Variables, body: Body) -> Variables:
            def iteration(variables: Variables) -> tuple[Variables, ir.Value]:
                after = body(item, variables)
                goes_on = flow.truth(self.choose(after[LEAVE], lambda: False, again))
                if ir.is_const(goes_on, True) and ir.is_const(first, True):
                    fail("this loop never ends")
                return after, goes_on

            return flow.while_loop(first, state, iteration)

        self._run_loop(node, build, hidden | {LEAVE: False}, runs)

    def _for_with_exits(self, node: ast.For, loop: SerialLoop[Any]) -> None:
        b, counter = builder(), f"$counter{node.lineno}"
        bounds = b.loop_variable(loop.start, loop.stop, loop.step).facts

        def in_range(at: ir.Value) -> ir.Value:
            below, above = b.apply("lt", at, loop.stop), b.apply("gt", at, loop.stop)
            return b.apply("select", b.apply("gt", loop.step, 0), below, above)

        def item() -> Any:
            at = as_tile(self.variables[counter]).value
            self.variables[counter] = scalar(b.apply("add", at, loop.step))
            at.facts = bounds
            return loop.item(at)

        def again() -> Any:
            return scalar(in_range(as_tile(self.variables[counter]).value))

        hidden = {counter: scalar(loop.start)}
        self._loop_while(node, in_range(loop.start), hidden, item, again, _certainly_runs(loop))
        del self.variables[counter]

    def _check_parallel(self, node: ast.For, grid: Grid) -> None:
        if current().launch:
            fail("tw.parallel cannot be inside tw.launch", hint="Use tw.persistent or tw.block_index().")
        if syntax.breaks(node.body):
            fail("break cannot leave tw.parallel, whose iterations run at once", hint="Use continue.")
        is_followed = self.caller or node.orelse or not syntax.is_last(self.function.tree, node)
        if is_followed and syntax.contains(node.body, ast.Return):
            fail("return ends one iteration of tw.parallel, so nothing may follow it", hint="Use continue.")
        if not current().in_parallel and not all(size.host for size in grid.sizes):
            hint = "Loop to a bound, and skip with if."
            fail("the sizes of tw.parallel must be known before launch", hint=hint)

    def _parallel(self, node: ast.For, grid: Grid) -> None:
        self._check_parallel(node, grid)
        context, b, before = current(), builder(), self.variables
        is_nested, location = context.in_parallel, b.location
        changed = syntax.assigned([node.target, *node.body], before)
        outside = before | dict.fromkeys(changed, _SHARED_BY_ITERATIONS)
        ranges = [(ir.Const(0), n, ir.Const(step)) for n, step in zip(grid.sizes, grid.steps, strict=True)]
        with ExitStack() as stack:
            if is_nested:
                starts = [stack.enter_context(b.loop(*bounds, independent=True)) for bounds in ranges]
            else:
                starts = [b.loop_variable(*bounds) for bounds in ranges]
                block = stack.enter_context(b.block(*starts))
            for start, bounds in zip(starts, ranges, strict=True):
                stack.enter_context(context.counting(start, *bounds))
            self.variables = outside | {name: ABSENT for name in changed if is_unset(before[name])}
            context.in_parallel = True
            self._iteration(node, grid.item(starts))
        self.variables, context.in_parallel, b.location = outside, is_nested, location
        if not is_nested:
            b.add("parallel", grid.sizes, [], [block], steps=grid.steps)


def _certainly_runs(loop: SerialLoop[Any]) -> bool:
    """Whether the loop runs whatever the arguments are, so that the names it sets may outlive it."""
    bounds = [x.value for x in (loop.start, loop.stop, loop.step) if isinstance(x, ir.Const)]
    return len(bounds) == 3 and bounds[2] != 0 and bool(range(*bounds))
