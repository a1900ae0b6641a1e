"""Orders a block with several dots, so that its arithmetic runs while its MMAs do.

This is list scheduling on the block's dependences. A dot is issued as soon as its operands can be computed
and its result fits in registers. Other work fills the time until something needs a running dot, and only
then is that dot waited for. A late dot is the previous iteration's, as in software pipelining.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from tilewright import ir
from tilewright.ir.ops import ELEMENTWISE, FLOAT_UNARY, OPS
from tilewright.passes.schedule.load_plan import LoadPlan
from tilewright.passes.schedule.pressure import Pressure

_FENCES = ("dot", "print", "breakpoint", "notify", "wait_until")


@dataclass(frozen=True)
class Issue:
    """MMAs that start one after another, with nothing between them."""

    dots: tuple[ir.Op, ...]


@dataclass(frozen=True)
class Wait:
    """Until this dot has finished, and with it all that started before it."""

    dot: ir.Op


Step = ir.Op | Issue | Wait


@dataclass(frozen=True, eq=False)
class Order:
    steps: list[Step]
    late: tuple[ir.Op, ...]  # these dots are issued for the previous iteration
    registers: int  # the most that a thread's tiles take at once

    @property
    def issues(self) -> list[Issue]:
        return [step for step in self.steps if isinstance(step, Issue)]

    @property
    def overlaps(self) -> bool:
        """Whether some wait leaves an MMA running."""
        lasts = {issue.dots[-1] for issue in self.issues}
        return any(isinstance(step, Wait) and step.dot not in lasts for step in self.steps)

    def dots_until(self, last: ir.Op) -> list[ir.Op]:
        """In the order of their issue."""
        dots = [dot for issue in self.issues for dot in issue.dots]
        return dots[: dots.index(last) + 1]


def reads(op: ir.Op) -> list[ir.Value]:
    return [x for inner in op.walk() for x in inner.inputs()]


def slot_of(dot: ir.Op, body: ir.Block) -> int:
    """Where a loop carries the dot's result, counted from the end."""
    return body.yields.index(dot.result) - len(body.yields)


class BlockDependences:
    """`before[op]` holds what must be done, or issued, before `op`. `finished[op]` must have finished too."""

    def __init__(self, block: ir.Block, plan: LoadPlan) -> None:
        self.block, self.plan = block, plan
        self.dots = [op for op in block.ops if op.name == "dot" and plan.cores.supports(op, plan.warps)]
        self.deferred = {op for group in plan.groups for op in group.deferred}
        self.scalar_work = {op for op in block.ops if not any(x.is_tile for x in (*reads(op), *op.defined()))}
        self.place = {op: i for i, op in enumerate(block.ops)}
        self.before = {op: self._makers(reads(op)) for op in block.ops}
        self.finished = {
            op: {x for x in self.before[op] if x in self.dots and not self._chains(x, op)} for op in block.ops
        }
        self._order_effects()
        self._order_stages()
        # A warpgroup that skips some MMAs could not count those that are still running.
        for first, second in itertools.combinations(self.dots, 2):
            if plan.replicas(first) != plan.replicas(second):
                self.before[second].add(first)
                self.finished[second].add(first)

    def _makers(self, values: Iterable[ir.Value]) -> set[ir.Op]:
        return {x.op for x in values if x.op in self.place}

    def _chains(self, first: ir.Op, second: ir.Op) -> bool:
        """An MMA can add to a running one's result only in place, so nothing else may need that."""
        is_only_use = self.plan.graph.users[first.result] == [second]
        return is_only_use and second in self.dots and second.operands[3:] == [first.result]

    def _order_effects(self) -> None:
        """Loads stay after the checks of their indices, and on their own side of stores that they may see."""
        last: dict[str, ir.Op] = {}
        for i, op in enumerate(self.block.ops):
            kinds = {"check" if x.name == "check" else "memory" for x in op.walk() if self._is_ordered(x)}
            has_access = any(x.name in ("load", "store", "atomic") for x in op.walk())
            self.before[op] |= {
                last[kind] for kind in ("fence", *kinds, *["check"] * has_access) if kind in last
            }
            last |= dict.fromkeys(kinds, op)
            if self._is_fence(op):
                self.before[op].update(self.block.ops[:i])
                self.finished[op].update(dot for dot in self.dots if self.place[dot] < i)
                last["fence"] = op

    def _is_ordered(self, op: ir.Op) -> bool:
        if op.name != "load":
            return OPS[op.name].effect == "write"
        return ir.View.of(op.operands[0]).is_shared or not self.plan.graph.reads_constant_memory(op)

    def _is_fence(self, op: ir.Op) -> bool:
        """Nothing moves across it, and no MMA runs during it."""
        takes_stages = bool(op.blocks) and any(map(self.plan.is_read_at, op.walk()))
        return takes_stages or any(x.name in _FENCES for x in op.walk() if x not in self.dots)

    def _order_stages(self) -> None:
        """A stage is taken at whichever use comes first, and a tile is read from it where the plan says."""
        graph = self.plan.graph
        for group in self.plan.groups:
            for use in (use for use in group.uses if use.at in self.place):
                self.before[use.at] |= self._makers(group.bounds)
                if not use.operand and not use.prologue:
                    readers = {graph.holder(op, self.block) for op in graph.users[use.value]}
                    for op in readers - self.deferred:
                        self.before[op] |= {use.at} if self.place[op] > self.place[use.at] else set()

    def dependents(self, ops: Iterable[ir.Op]) -> set[ir.Op]:
        """The operations, and all that must come after one of them."""
        found = set(ops)
        for op in self.block.ops:
            if not found.isdisjoint(self.before[op]):
                found.add(op)
        return found


def order_of(
    graph: BlockDependences,
    pressure: Pressure,
    budget: int,
    late: Sequence[ir.Op] = (),
    *,
    is_hidden: bool = False,
) -> Order:
    """`budget` is the registers that a thread's tiles may take. With 0, each dot waits for the one before.

    The arithmetic `is_hidden` if another warpgroup's MMAs run beside it, and then only has to be short.
    """
    scheduler = _ListScheduler(graph, pressure, budget, tuple(late))
    if is_hidden:
        scheduler.drain_before_maths()
    return scheduler.run()


class _ListScheduler:
    def __init__(
        self, graph: BlockDependences, pressure: Pressure, budget: int, late: tuple[ir.Op, ...]
    ) -> None:
        self._graph, self._pressure, self._budget, self._late = graph, pressure, budget, late
        self._before = {op: set(ops) for op, ops in graph.before.items()}
        self._finished = {op: set(ops) for op, ops in graph.finished.items()}
        for dot in late:
            self._rotate(dot)
        self._steps: list[Step] = []
        self._done: set[ir.Op] = set()
        self._running: list[ir.Op] = []
        self._peak = 0

    def _rotate(self, dot: ir.Op) -> None:
        """Its operands are the previous iteration's, and this one starts from the sum that it writes."""
        block = self._graph.block
        total, left = block.args[slot_of(dot, block)], dot.operands[0]
        while move := left.made_by("transpose"):
            left = move.operands[0]
        self._before[dot], self._finished[dot] = set(), set()
        for op in block.ops:
            # The running dot still reads the registers that its next left operand will take.
            if op is not dot and (left in op.results or total in reads(op)):
                self._before[op].add(dot)
                self._finished[op].add(dot)

    def drain_before_maths(self) -> None:
        """A maths function leaves most issue slots free, which arithmetic that follows a wait cannot fill."""
        users, slow = self._graph.plan.graph.users, set[ir.Op]()
        for op in reversed(self._graph.block.ops):
            is_matrix = op.name in ELEMENTWISE and self._pressure.takes_registers(op.result)
            if is_matrix and (op.name in FLOAT_UNARY or slow.issuperset(users[op.result])):
                slow.add(op)
                self._finished[op].update(self._graph.dots)

    def run(self) -> Order:
        ops = self._graph.block.ops
        # The dots with the most work after them come first. Nothing waits for a late one.
        urgency = {dot: self._work(self._graph.dependents([dot]) - {dot}) for dot in self._graph.dots}
        dots = sorted(urgency, key=lambda dot: (dot in self._late, -urgency[dot]))
        self._dots = dots if self._budget else self._graph.dots
        while len(self._done) < len(ops):
            self._fill(only_scalars=True)
            if not (self._issue() or (self._running and self._fill())):
                self._unblock()
        self._wait(self._running[-1:])
        return Order(self._steps, self._late, self._peak)

    def _work(self, ops: Iterable[ir.Op]) -> int:
        """How many elements the operations compute or store."""
        real = [op for op in ops if op not in self._graph.deferred]
        tiles = [x for op in real for x in (op.operands if op.name == "store" else op.results)]
        return sum(x.type.size for x in tiles if self._pressure.takes_registers(x))

    def _path(self, goal: ir.Op) -> list[ir.Op]:
        """What is still to be done before `goal`, in the program's order."""
        found, unseen = set(), list(self._before[goal])
        while unseen:
            if (op := unseen.pop()) not in found and op not in self._done:
                found.add(op)
                unseen += self._before[op]
        return sorted(found, key=self._graph.place.__getitem__)

    def _is_clear(self, ops: Sequence[ir.Op]) -> bool:
        """Whether the operations can be done now: only the last may be a dot, and none needs a wait."""
        has_dot = any(op in self._graph.dots for op in ops[:-1])
        return not has_dot and all(self._finished[op].isdisjoint([*self._running, *ops]) for op in ops)

    def _registers(self, ops: Sequence[ir.Op]) -> int:
        running = [*self._running, *(op for op in ops if op in self._graph.dots)]
        return self._pressure.after(self._done.union(ops), running, self._late)

    def _issue(self) -> bool:
        """Starts the dot that can start soonest."""
        paths = [[*self._path(dot), dot] for dot in self._dots if dot not in self._done]
        paths = [path for path in paths if self._is_clear(path) and self._registers(path) <= self._budget]
        if paths:
            self._do(min(paths, key=lambda path: self._work(path[:-1]) > 0))
        return bool(paths)

    def _fits(self, ops: Sequence[ir.Op]) -> bool:
        if self._graph.plan.is_read_at(ops[-1]):
            return self._registers(ops) + self._pressure.rows_after(self._done.union(ops)) <= self._budget
        return not self._work(ops) or self._registers(ops) <= max(self._budget, self._registers([]))

    def _fill(self, only_scalars: bool = False) -> bool:
        """Does all that needs no MMA and fits."""
        count, blocked = len(self._done), {dot for dot in self._graph.dots if dot not in self._done}
        for op in (op for op in self._graph.block.ops if op not in self._done):
            is_blocked = op in blocked or self._before[op] & blocked or self._finished[op] & {*self._running}
            if is_blocked or (only_scalars and op not in self._graph.scalar_work):
                blocked.add(op)
            elif op not in self._graph.deferred or self._graph.plan.is_read_at(op):
                if self._fits(path := [*self._path(op), op]):
                    self._do(path)
                elif op not in self._graph.deferred:  # a read can still come with what uses it
                    blocked.add(op)
        return len(self._done) > count

    def _unblock(self) -> None:
        """Waits for the oldest MMA. If none runs, the next dot starts whatever it takes."""
        if self._running:
            self._wait(self._running[:1])
            return
        left = [op for op in (*self._late, *self._graph.block.ops) if op not in self._done]
        # A reduction ends in a branch, so the arithmetic on matrices goes before any that it does not need.
        goals = [
            *(op for op in left if op in self._graph.dots),
            *(op for op in left if self._work([op])),
            *left,
        ]
        if goals:
            self._do([*self._path(goals[0]), goals[0]])

    def _do(self, ops: Iterable[ir.Op]) -> None:
        for op in ops:
            self._wait(self._finished[op])
            self._done.add(op)
            if op in self._graph.dots:
                self._running.append(op)
                self._add_to_issue(op)
            else:
                self._steps.append(op)
            if op in self._graph.dots or self._work([op]):
                self._peak = max(self._peak, self._registers([]))

    def _add_to_issue(self, dot: ir.Op) -> None:
        """Joins the last issue, if only scalars and views have come since. Those then go before it."""
        at, plan = len(self._steps), self._graph.plan
        while at and isinstance(op := self._steps[at - 1], ir.Op) and self._is_free(op):
            at -= 1
        is_ready = dot in self._late or all(plan.has_stage(dot, side) for side in (0, 1))
        if at and is_ready and isinstance(last := self._steps[at - 1], Issue):
            del self._steps[at - 1]
            self._steps.append(Issue((*last.dots, dot)))
        else:
            self._steps.append(Issue((dot,)))

    def _is_free(self, op: ir.Op) -> bool:
        is_idle = op in self._graph.deferred and not self._graph.plan.is_read_at(op)
        return (is_idle or op in self._graph.scalar_work) and self._before[op].isdisjoint(self._running)

    def _wait(self, dots: Collection[ir.Op]) -> None:
        if newest := next((dot for dot in reversed(self._running) if dot in dots), None):
            newest = self._running[-1] if self._graph.plan.replicas(newest) > 1 else newest
            del self._running[: self._running.index(newest) + 1]
            if isinstance(self._steps[-1], Wait):
                self._steps.pop()
            self._steps.append(Wait(newest))
