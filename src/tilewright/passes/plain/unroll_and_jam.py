"""Unroll-and-jam: two iterations of a loop around a GEMM share one pass over K.

A loop that walks tiles of logits fetches the same rows of `x` again for each of them, and all blocks' rows
together can outgrow L2. Two tiles at a time fetch them, and drain the tensor cores, half as often.
"""

from __future__ import annotations

from functools import partial, reduce

from tilewright import ir
from tilewright.ir.ops import is_pure
from tilewright.ir.signals import has_signals
from tilewright.passes.analysis.aliasing import groups_touched
from tilewright.passes.analysis.resources import choose_warps
from tilewright.passes.target import WARP, Chip

_Leads = dict[ir.Op, list[ir.Op]]  # for each loop, its GEMM after what that needs

_MAX_REGISTERS = 136  # for both accumulators and the carried tiles; the arithmetic needs the rest
_MIN_STAGES = 4
_CACHE_BYTES = 320 << 10  # of L2, for each SM. While the rows stay there, single tiles are faster


def unroll_and_jam(kernel: ir.Kernel, chip: Chip) -> ir.Kernel:
    found: dict[ir.Op, _Leads] = {}
    for grid in (op for op in kernel.body.walk() if op.name == "parallel" and not kernel.options.stages):
        for loop in grid.walk() if not has_signals([grid]) else ():
            if (lead := _lead(loop, grid)) and _pays(loop, lead, grid, kernel.options, chip):
                found.setdefault(grid, {})[loop] = lead
    return ir.replace_ops(kernel, found, lambda rewriter, grid: _both_ways(rewriter, grid, found[grid]))


class _Jammer(ir.Rewriter):
    def __init__(self, outer: ir.Rewriter, leads: _Leads) -> None:
        super().__init__(outer.b, dict(outer.mapping))
        self._leads = leads

    def visit(self, op: ir.Op) -> None:
        if op in self._leads:
            self.bind(op.results, _jammed(self, op, self._leads[op]))
        else:
            self.copy(op)


def _both_ways(outer: ir.Rewriter, grid: ir.Op, leads: _Leads) -> list[ir.Value]:
    """Pairs leave fewer stages and registers, and pay only if K is long. So the host chooses."""
    b, versions = outer.b, []
    is_long = reduce(partial(b.apply, "or"), (_outgrows_cache(outer, *x) for x in leads.items()))
    for chosen in (leads, {}):
        with b.block() as version:
            _Jammer(outer, chosen).visit_all([grid])
        versions.append(version)
    return b.add("if", [is_long], [], versions).results


def _lead(loop: ir.Op, grid: ir.Op) -> list[ir.Op]:
    """The loop's GEMM, after what it needs; or nothing, unless it could also run an iteration early."""
    if loop.name != "for" or not isinstance(loop.operands[2], ir.Const) or loop.operands[2].value <= 0:
        return []
    ops, written = loop.body.ops, groups_touched([grid], written=True)
    gemms = [op for op in ops if any(inner.name == "dot" for inner in op.walk())]
    if len(gemms) != 1 or gemms[0].name != "for" or not all(x.host for x in gemms[0].operands[:3]):
        return []
    lead, needed = list[ir.Op](), set[ir.Value]()
    for op in reversed(ops[: ops.index(gemms[0]) + 1]):
        if op is gemms[0] or op.name == "check" or needed.intersection(op.results):
            lead.insert(0, op)
            needed.update(x for inner in op.walk() for x in inner.inputs())
    only_reads = all(
        is_pure(op.name) or op.name == "check" or (op.name == "load" and not groups_touched([op]) & written)
        for op in (*lead[:-1], *gemms[0].body.ops)
    )
    return lead if only_reads and needed.isdisjoint(loop.body.args[1:]) else []


def _moving(loop: ir.Op, lead: list[ir.Op]) -> set[ir.Value]:
    """What differs between the two iterations."""
    moving = {loop.body.args[0]}
    for op in (*lead[:-1], *lead[-1].body.ops):
        moving.update(op.results if moving.intersection(op.operands) else ())
    return moving


def _outgrows_cache(outer: ir.Rewriter, loop: ir.Op, lead: list[ir.Op]) -> ir.Value:
    """Whether what a block fetches again for each tile is more than its share of L2."""
    b, moving, (start, stop, step) = outer.b, _moving(loop, lead), outer.all(lead[-1].operands[:3])
    loads = [op.result for op in lead[-1].body.ops if op.name == "load" and op.result not in moving]
    steps = _CACHE_BYTES // sum(x.type.nbytes for x in loads)
    return b.apply("gt", b.apply("sub", stop, start), b.apply("mul", step, steps))


def _pays(loop: ir.Op, lead: list[ir.Op], grid: ir.Op, options: ir.Options, chip: Chip) -> bool:
    gemm, moving = lead[-1], _moving(loop, lead)
    warps = options.warps or choose_warps(grid, chip.tensor_cores)
    work = [op for op in gemm.body.ops if any(x.is_tile for x in op.results)]
    loads = [op for op in work if op.name == "load" and not ir.View.of(op.operands[0]).is_gather]
    dots = [
        op for op in work if op.name == "dot" and op.operands[3:] and chip.tensor_cores.supports(op, warps)
    ]
    if len(loads) + len(dots) < len(work) or all(op.result in moving for op in loads):
        return False
    # A matrix that the rest loads or stores would take its ring or its staging twice.
    rest = [inner for op in loop.body.ops if op is not gemm for inner in op.walk()]
    if any(sum(size > 1 for size in view.shape) > 1 for op in rest for view, _ in ir.accesses(op)):
        return False
    held = sum(x.type.nbytes for x in (*gemm.results, *gemm.results, *loop.results) if x.is_tile)
    stage = sum(op.result.type.nbytes * (1 + (op.result in moving)) for op in loads)
    return held <= 4 * WARP * warps * _MAX_REGISTERS and _MIN_STAGES * stage <= chip.buffer_bytes


def _jammed(outer: ir.Rewriter, loop: ir.Op, lead: list[ir.Op]) -> list[ir.Value]:
    """A loop over pairs of iterations, and then the loop itself for an odd last one."""
    b, (start, stop, step, *inits), gemm = outer.b, outer.all(loop.operands), lead[-1]
    stride, count = b.apply("mul", step, 2), b.ceil_div(b.apply("max", b.apply("sub", stop, start), 0), step)
    end = b.apply("add", start, b.apply("mul", b.apply("floordiv", count, 2), stride))
    pair = [ir.Rewriter(b, dict(outer.mapping)) for _ in range(2)]
    with b.block(*(ir.Value(x.type, x.facts) for x in loop.body.args)) as body:
        position, *state = body.args
        for one, at in zip(pair, (position, b.apply("add", position, step)), strict=True):
            one.bind(loop.body.args[:1], [at])
            one.visit_all(lead[:-1])
        _share_loop(pair, gemm)
        for one in pair:
            one.bind(loop.body.args[1:], state)
            one.visit_all(op for op in loop.body.ops if op not in lead)
            state = one.all(loop.body.yields)
        body.yields = state
    b.location, types = loop.location, [x.type for x in inits]
    results = b.add("for", [start, end, stride, *inits], types, [body]).results
    return b.add("for", [end, stop, step, *results], types, [outer.copy_block(loop, loop.body)]).results


def _share_loop(pair: list[ir.Rewriter], loop: ir.Op) -> None:
    """One `for` that does the work of both copies."""
    b, bounds = pair[0].b, pair[0].all(loop.operands[:3])
    position = b.loop_variable(*bounds)  # type: ignore[arg-type]
    for one in pair:
        one.bind(loop.body.args, [position, *(ir.Value(x.type, x.facts) for x in loop.body.args[1:])])
    with b.block(position, *(x for one in pair for x in one.all(loop.body.args[1:]))) as body:
        for one in pair:
            one.visit_all(loop.body.ops)
            body.yields += one.all(loop.body.yields)
    b.location, inits = loop.location, [x for one in pair for x in one.all(loop.operands[3:])]
    results = b.add("for", [*bounds, *inits], [x.type for x in inits], [body]).results
    for one, own in zip(pair, (results[: len(loop.results)], results[len(loop.results) :]), strict=True):
        one.bind(loop.results, own)
