"""Gives each `tw.parallel` inside another an axis of the outer loop's grid.

The front end makes each inner axis an `independent` `for`. Level by level, from the outside in, it is

merged    if its size is known before launch and little stands around it. The loop is gone, and the kernel
          is the one that a single `tw.parallel` over both would give.
strided   otherwise. As many blocks as fill the chip take turns at its iterations, as in a grid-stride loop.
          That needs no bound on the size, and repeats nothing where the outer loop alone fills the chip.
serial    if what stands around it cannot be repeated by several blocks.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tilewright import ir
from tilewright.ir.ops import OPS
from tilewright.ir.ordering import has_order, has_spin_loop
from tilewright.ir.signals import has_signals
from tilewright.ir.tiling import TileOrder
from tilewright.passes.analysis.aliasing import groups_touched
from tilewright.passes.remarks import Miss, Remark, remark, tensor_name
from tilewright.passes.target import Chip

_BLOCKS_PER_SM = 8  # small blocks need several to hide latency, and uneven ones to even out
_METAL_CORES = 40  # Metal does not tell; the larger laptop chips have this many
_FREE_ELEMENTS = 256  # so few cost a block less than its launch does
_APART = "Move that to an outer tw.parallel of its own."
_BELOW_STRIDED = Miss("An axis outside this one is strided.")


class _Level(NamedTuple):
    """The inner loops at one depth. They share one axis of the grid."""

    loops: list[ir.Op]
    why_strided: Miss | None
    is_costly: bool  # to repeat what stands around them


def merge_nested_parallel(kernel: ir.Kernel, chip: Chip) -> tuple[ir.Kernel, list[Remark]]:
    remarks: list[Remark] = []
    nests = {
        op: _levels(op, remarks) for op in kernel.body.walk() if op.name == "parallel" and _inner_loops([op])
    }
    return (_Merger(nests, chip).run(kernel) if nests else kernel), remarks


def _is_independent(op: ir.Op) -> bool:
    return bool(op.attrs.get("independent"))


def _outside(ops: Sequence[ir.Op], loops: Sequence[ir.Op]) -> Iterator[ir.Op]:
    """The operations inside `ops`, but for `loops` and what is inside those."""
    for inner in (x for op in ops for block in op.blocks for x in block.ops if x not in loops):
        yield inner
        yield from _outside([inner], loops)


def _inner_loops(ops: Sequence[ir.Op]) -> list[ir.Op]:
    """The outermost independent loops inside `ops`."""
    inner = (x for op in ops for block in op.blocks for x in block.ops)
    return [loop for x in inner for loop in ([x] if _is_independent(x) else _inner_loops([x]))]


def _levels(grid: ir.Op, remarks: list[Remark]) -> list[_Level]:
    levels, loops = list[_Level](), _inner_loops([grid])
    while loops:
        around = list(_outside([grid], loops))
        if miss := _why_serial(grid, loops, around):
            inner = (op for loop in loops for op in loop.walk() if _is_independent(op))
            text = "runs serially inside each iteration of the outer tw.parallel"
            remarks += [remark(op.location, "launch", "serial", text, miss) for op in inner]
            break
        is_costly = _is_costly(around, loops)
        is_below_strided = levels and levels[-1].why_strided
        miss = _BELOW_STRIDED if is_below_strided else _why_strided(loops, around, is_costly)
        levels.append(_Level(loops, miss, is_costly))
        if miss:
            how, text = "strided", "shares the grid: enough blocks to fill the chip take turns at its tiles"
        else:
            how, text = "merged", "shares the grid: merged with the outer tw.parallel"
        remarks += [remark(loop.location, "launch", how, text, miss) for loop in loops]
        loops = _inner_loops(loops)
    return levels


def _holds(op: ir.Op, loops: Sequence[ir.Op]) -> bool:
    return any(inner in loops for inner in op.walk())


def _line(op: ir.Op) -> str:
    return f"Line {op.location.line}" if op.location else "A statement"


def _why_serial(grid: ir.Op, loops: Sequence[ir.Op], around: Sequence[ir.Op]) -> Miss | None:
    if has_signals([grid]):
        return Miss("A flag orders all that an outer iteration does.", "Write one tw.parallel over all axes.")
    if has_order([grid]) or has_spin_loop(grid):
        return Miss("Its atomics order the outer iterations.", "Write one tw.parallel over all axes.")
    written = groups_touched([grid], written=True)
    for op in around:
        if op.name in ("for", "while") and not _is_independent(op) and _holds(op, loops):
            return Miss(
                f"{_line(op)} puts it in a loop whose steps run in order.",
                "Move that loop inside it, or outside both.",
            )
        if OPS[op.name].effect == "write" and op.name != "check":
            deed = f"writes {tensor_name(op)}" if tensor_name(op) else f"has a {op.name}"
            return Miss(f"{_line(op)} {deed} once for each outer iteration.", _APART)
        if op.name == "load" and groups_touched([op]) & written:
            return Miss(
                f"{_line(op)} reads {tensor_name(op)}, which the inner loop may write.",
                "Write to another tensor.",
            )
    for one, other in itertools.permutations(loops, 2):
        if groups_touched([one], written=True) & groups_touched([other]):
            return Miss(f"{_line(one)} starts a loop that writes a tensor which another one uses.", _APART)
    return None


def _elements(ops: Iterable[ir.Op]) -> int:
    """A rough measure of work: how many elements the operations make or write."""
    values = (x for op in ops for x in (op.operands[1:2] if op.name == "store" else op.results))
    return sum(x.type.size for x in values if x.is_tile)


def _is_costly(around: Sequence[ir.Op], loops: Sequence[ir.Op]) -> bool:
    if any(op.name in ("for", "while", "dot") and not _is_independent(op) for op in around):
        return True
    return _elements(around) > max(_elements(op for x in loops for op in x.walk()) // 2, _FREE_ELEMENTS)


def _why_strided(loops: Sequence[ir.Op], around: Sequence[ir.Op], is_costly: bool) -> Miss | None:
    if loops[1:]:
        return Miss("The outer loop holds more than one.", "Give each an outer loop of its own.")
    if not loops[0].operands[1].host:
        return Miss(
            "Its size is known only while the kernel runs.",
            "If a tight bound is known before launch, loop to that, and skip with `if`.",
        )
    if branch := next((op for op in around if op.name == "if" and _holds(op, loops)), None):
        return Miss(f"{_line(branch)} may skip it.", "Move the test inside it.")
    if is_costly:
        return Miss(
            "Each tile would repeat the work that comes before it, which is large.",
            "Do that work in an earlier tw.parallel, and store its result.",
        )
    return None


class _Merger(ir.Rewriter):
    def __init__(self, nests: dict[ir.Op, list[_Level]], chip: Chip) -> None:
        super().__init__()
        self._nests = nests
        self._axes: dict[ir.Op, tuple[ir.Value, ir.Value | None]] = {}  # a variable, and a stride in blocks
        self._sm_count: ir.Value = ir.Const(_METAL_CORES)
        if chip.backend != "metal":
            self._sm_count = count = self.b.add("param", [], [ir.INDEX], slot=0).result
            count.name, count.facts, count.host = "sm_count", ir.Facts(1, 1024), True

    def visit(self, op: ir.Op) -> None:
        if op in self._nests:
            self._grid(op)
        elif _is_independent(op):
            self._inner(op)
        else:
            self.copy(op)

    def _grid(self, op: ir.Op) -> None:
        b, levels = self.b, self._nests[op]
        sizes, steps = self.all(op.operands), list(op.attrs["steps"])
        for level in levels:
            _, size, step = level.loops[0].operands
            sizes.append(self._blocks(level, TileOrder(sizes, steps)) if level.why_strided else self[size])
            steps.append(1 if level.why_strided else step.facts.low)
        variables = [b.loop_variable(0, size, step) for size, step in zip(sizes, steps, strict=True)]
        first = len(op.operands)
        for level, variable, size in zip(levels, variables[first:], sizes[first:], strict=True):
            self._axes |= dict.fromkeys(level.loops, (variable, size if level.why_strided else None))
        with b.block(*variables) as body:
            self.bind(op.body.args, variables[:first])
            self.visit_all(op.body.ops)
        b.location = op.location
        b.add("parallel", sizes, [], [body], steps=tuple(steps))

    def _blocks(self, level: _Level, outer: TileOrder) -> ir.Value:
        """How many blocks share one outer iteration. Costly work is repeated only by idle multiprocessors."""
        b = self.b
        room = b.apply("mul", self._sm_count, 1 if level.is_costly else _BLOCKS_PER_SM)
        blocks = b.apply("floordiv", room, b.apply("max", outer.count(b), 1))
        if all(loop.operands[1].host for loop in level.loops):
            most: ir.Value = ir.Const(0)
            for loop in level.loops:
                most = b.apply("max", most, b.ceil_div(*self.all(loop.operands[1:])))
            blocks = b.apply("min", blocks, most)
        return b.apply("max", blocks, 1)

    def _inner(self, loop: ir.Op) -> None:
        b, (_, size, step) = self.b, self.all(loop.operands)
        variable, blocks = self._axes.get(loop, (ir.Const(0), ir.Const(1)))
        if blocks is None:
            self.bind(loop.body.args, [variable])
            self.visit_all(loop.body.ops)
            return
        with b.loop(b.apply("mul", variable, step), size, b.apply("mul", blocks, step)) as start:
            self.bind(loop.body.args, [start])
            self.visit_all(loop.body.ops)
