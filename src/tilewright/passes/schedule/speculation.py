"""Lets a loop fetch tiles before it knows that it needs them, where a tile decides what the loop does.

    while goes_on:                      while may_go_on and goes_on:
        s = q @ k[n].T                      s, values = q @ k[n].T, v[clamped(n)]
        if s.max() > floor:       ->        if s.max() > floor:
            acc += p @ v[n]                     acc += p @ values
        goes_on = ...                       may_go_on = what scalars can tell of it

A step that the kernel would not take may have any indices, so each load that is made early is clamped to its
tensor. That changes nothing in the steps that are taken.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from tilewright import ir
from tilewright.passes.analysis.loops import has_direction
from tilewright.passes.layout import mma
from tilewright.passes.schedule.dependences import DependenceGraph

Truths = Mapping[ir.Value, bool]


def speculate_loads(kernel: ir.Kernel, cores: mma.TensorCores) -> ir.Kernel:
    required = [x for op in kernel.body.ops if op.name == "require" if (x := op.operands[0].made_by("le"))]
    at_most, plans = {tuple(op.operands) for op in required}, dict[ir.Op, _Plan]()
    for grid in (op for op in kernel.body.walk() if op.name == "parallel"):
        loops = [op for op in grid.walk() if op.name in ("for", "while") and has_direction(op)]
        loops = [op for op in loops if _has_mma(op.walk(), cores) and _has_decisions(op)]
        graph = DependenceGraph(grid) if loops else None
        found = {loop: _Plan(loop, graph, cores, at_most) for loop in loops if graph}
        plans |= {loop: plan for loop, plan in found.items() if plan.hoisted or plan.looks_ahead}
    return _Speculator(plans).run(kernel) if plans else kernel


def _has_mma(ops: Iterable[ir.Op], cores: mma.TensorCores) -> bool:
    return any(op.name == "dot" and cores.supports(op) for op in ops)


def _has_decisions(loop: ir.Op) -> bool:
    """Whether it is an innermost loop that may skip something, or end early."""
    regions = {op.name for op in loop.body.walk() if op.blocks}
    return regions <= {"if"} and (bool(regions) or loop.name == "while")


def _implied(value: ir.Value, truth: bool, found: dict[ir.Value, bool]) -> dict[ir.Value, bool]:
    """Adds what else must be true or false, if a condition has that value."""
    if value in found or isinstance(value, ir.Const):
        return found
    found[value], op = truth, value.op
    if op and op.name == "not":
        _implied(op.operands[0], not truth, found)
    elif op and op.name == ("and" if truth else "or"):
        for x in op.operands:
            _implied(x, truth, found)
    elif op and op.name in ("select", "if"):
        sides = op.operands[1:] or [block.yields[op.results.index(value)] for block in op.blocks]
        for side in (side for side in (0, 1) if ir.is_const(sides[1 - side], not truth)):
            _implied(op.operands[0], side == 0, found)
            _implied(sides[side], truth, found)
    return found


class _Plan:
    """What scalars tell of a loop's next step, if one supposes that no tile ends the loop."""

    def __init__(
        self, loop: ir.Op, graph: DependenceGraph, cores: mma.TensorCores, at_most: set[tuple[ir.Value, ...]]
    ) -> None:
        self.loop, self._graph, self._cores, self._at_most = loop, graph, cores, at_most
        self._inside, body = set(loop.defined()), loop.body
        self._implied = _implied(body.yields[0], True, {}) if loop.name == "while" else {}
        self.carried = {arg: flows[1] for _, flows, arg in ir.carried(loop) if arg and arg.is_scalar}
        while True:
            self.certain = self._known({})
            self.supposed = {x: truth for x, truth in self._implied.items() if self._is_guess(x)}
            self.likely = self._known(self.supposed)
            if not (lost := [arg for arg, x in self.carried.items() if not self._is_in(x, self.likely)]):
                break
            self.carried = {arg: x for arg, x in self.carried.items() if arg not in lost}
        self.loads = {op for op in body.walk() if graph.reads_constant_memory(op)}
        # A producer's slice may also index a tile, through a scratch array.
        indexed = [op for op in body.walk() if op.name == "load" and op not in graph.obstacles]
        is_foreseen = bool(self.supposed) and body.yields[0] in self.likely
        self.looks_ahead = is_foreseen and all(map(self._can_clamp, {*self.loads, *indexed}))
        self.hoisted = set(self._hoistable(body, is_busy=False)) - set(body.ops)
        self.looks_ahead &= bool(self.hoisted) or any(map(self._is_fetchable, body.ops))
        # Loads that stay are clamped alike, so that those of the same elements still share a buffer.
        self.clamped = set(filter(self._can_clamp, self.loads))

    def _is_in(self, x: ir.Value, known: set[ir.Value]) -> bool:
        return x in known or x not in self._inside

    def _is_guess(self, x: ir.Value) -> bool:
        """Whether a tile decides the condition, and it does not just combine others that are implied."""
        parts = x.op.inputs() if x.op else []
        return not self._is_in(x, self.certain) and not any(part in self._implied for part in parts)

    def _known(self, supposed: Truths) -> set[ir.Value]:
        """The values of a step that need none of its tiles."""
        known = {*self.carried, *supposed, *self.loop.body.args[: self.loop.name == "for"]}

        def visit(block: ir.Block) -> None:
            for op in block.ops:
                if op.blocks:
                    test = op.operands[0]
                    sides = [op.blocks[not supposed[test]]] if test in supposed else op.blocks
                    for side in op.blocks:
                        visit(side)
                    for i, result in enumerate(op.results):
                        if all(self._is_in(x, known) for x in (test, *(side.yields[i] for side in sides))):
                            known.add(result)
                elif op not in self._graph.obstacles and all(self._is_in(x, known) for x in op.operands):
                    known.update(op.results if op.name != "load" or self._can_clamp(op) else ())

        visit(self.loop.body)
        return known

    def _can_clamp(self, load: ir.Op) -> bool:
        """An index can be clamped. A slice must be clipped to its tensor already."""
        view = ir.View.of(load.operands[0])
        moving = [(axis, x) for axis, x in zip(view.axes, view.extents, strict=True) if axis.base is not None]
        bases = [axis.base for axis, _ in moving]
        if (
            view.is_shared
            or view.remap
            or len(set(bases)) < len(bases)
            or any(size.facts.low < 1 for size in view.sizes)
        ):
            return False
        for (base, step), extent in moving:
            start, size, clip = view.starts[base or 0], view.sizes[base or 0], extent.made_by("extent")
            end = clip.operands[1] if clip and clip.operands[0] == start else None
            if step != 1 or not self._is_at_most(end or (extent if ir.is_const(start, 0) else None), size):
                return False
        return True

    def _is_at_most(self, x: ir.Value | None, size: ir.Value) -> bool:
        if x is None:
            return False
        if x == size or x.facts.high <= size.facts.low or (x, size) in self._at_most:
            return True
        least = x.made_by("min")
        return least is not None and any(self._is_at_most(y, size) for y in least.operands)

    def _is_fetchable(self, op: ir.Op) -> bool:
        is_matrix = op in self.loads and sum(size > 1 for size in op.result.shape) > 1
        return is_matrix and self._is_in(op.operands[0], self.certain) and self._can_clamp(op)

    def _hoistable(self, block: ir.Block, is_busy: bool) -> Iterator[ir.Op]:
        """The matrices that each step but the last needs, and those whose fetch an MMA would hide anyway."""
        yield from filter(self._is_fetchable, block.ops)
        is_busy = is_busy or _has_mma(block.ops, self._cores)
        for op in (op for op in block.ops if op.blocks and _has_mma(op.walk(), self._cores)):
            if self.looks_ahead and op.operands[0] in self._implied:
                yield from self._hoistable(op.blocks[not self._implied[op.operands[0]]], is_busy)
            elif is_busy and (self.looks_ahead or not self._is_in(op.operands[0], self.certain)):
                yield from (x for side in op.blocks for x in self._hoistable(side, is_busy))


def _clamped_load(rewriter: ir.Rewriter, load: ir.Op) -> ir.Value:
    b, view = rewriter.b, ir.View.of(rewriter[load.operands[0]])
    sliced = {axis.base for axis in view.axes}
    starts = tuple(
        x if base in sliced else b.apply("max", b.apply("min", x, b.apply("sub", size, 1)), 0)
        for base, (x, size) in enumerate(zip(view.starts, view.sizes, strict=True))
    )
    return b.load(replace(view, starts=starts))


class _Flattener(ir.Rewriter):
    """Copies, with no branch around them, the operations that give the `wanted` values."""

    def __init__(self, outer: ir.Rewriter, wanted: set[ir.Value], supposed: Truths) -> None:
        constants = {x: ir.Const(truth, ir.dtypes.bool_) for x, truth in supposed.items()}
        super().__init__(outer.b, {**outer.mapping, **constants})
        self._wanted = wanted - supposed.keys()

    def visit(self, op: ir.Op) -> None:
        for block in op.blocks:
            self.visit_all(block.ops)
        for result in (x for x in op.results if x in self._wanted):
            self._give(op, result)

    def _give(self, op: ir.Op, result: ir.Value) -> None:
        if op.blocks:
            test, sides = (
                self[op.operands[0]],
                [block.yields[op.results.index(result)] for block in op.blocks],
            )
            chosen = self[sides[not test.value]] if isinstance(test, ir.Const) else None
            self.bind([result], [chosen or self.b.apply("select", test, *self.all(sides))])
        elif op.name == "load":
            self.bind([result], [_clamped_load(self, op)])
        else:
            self.copy(op)


class _Speculator(ir.Rewriter):
    def __init__(self, plans: dict[ir.Op, _Plan]) -> None:
        super().__init__()
        self._plans, self._done = plans, set[ir.Op]()
        self._hoisting = {op: plan for loop, plan in plans.items() for op in loop.body.ops if op.blocks}
        self._clamped = {op for plan in plans.values() for op in plan.clamped}

    def visit(self, op: ir.Op) -> None:
        if (plan := self._hoisting.get(op)) and (loads := plan.hoisted.intersection(op.walk())):
            self._hoist(op, plan.certain | {load.result for load in loads})
        if op in self._done:
            return
        if (plan := self._plans.get(op)) and plan.looks_ahead:
            self._look_ahead(op, plan)
        elif op in self._clamped:
            self.bind(op.results, [_clamped_load(self, op)])
        else:
            self.copy(op)

    def _hoist(self, branch: ir.Op, wanted: set[ir.Value]) -> None:
        (flat := _Flattener(self, wanted, {})).visit(branch)
        moved = [op for op in branch.walk() if not op.blocks and wanted.intersection(op.results)]
        self.mapping |= {op.result: flat[op.result] for op in moved}
        self._done.update(moved)
        self.b.location = branch.location

    def _look_ahead(self, loop: ir.Op, plan: _Plan) -> None:
        """Each step reads its scalars from second variables, which follow the path that goes on."""
        b, args = self.b, self.copy_arguments(loop, loop.body)
        seconds = [ir.Value(x.type, x.facts) for x in plan.carried]
        with b.block(*args, *seconds) as body:
            self.bind(plan.carried, seconds)
            (likely := _Flattener(self, plan.likely, plan.supposed)).visit_all(loop.body.ops)
            self.visit_all(loop.body.ops)
            b.location, (goes_on, *yields) = loop.location, self.all(loop.body.yields)
            may_go_on = likely[loop.body.yields[0]]
            body.yields = [b.apply("and", may_go_on, goes_on), *yields, *likely.all(plan.carried.values())]
        kind = "endless" if ir.is_const(may_go_on, True) else "bounded"
        firsts = [flows[0] for _, flows, arg in ir.carried(loop) if arg in plan.carried]
        inits = self.all([*loop.operands, *firsts])
        results = b.add("while", inits, [x.type for x in inits[1:]], [body], speculative=kind).results
        self.bind(loop.results, results[: len(loop.results)])
