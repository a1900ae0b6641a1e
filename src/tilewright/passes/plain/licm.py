"""Does once, before a loop with dots, what each step does alike: load a tile, or fill a table."""

from __future__ import annotations

from tilewright import ir
from tilewright.ir.ops import ELEMENTWISE, FLOAT_UNARY, MOVES
from tilewright.passes.analysis.aliasing import groups_touched
from tilewright.passes.analysis.loops import has_direction, in_range

_MAX_HELD = 5000  # elements of a loop's tables, which hold registers throughout: 64 x 64, and some rows
_MAX_COLUMN, _MAX_ROW = 256, 32  # elements of a vector that is held


def hoist_invariants(kernel: ir.Kernel) -> ir.Kernel:
    users = ir.users_of(kernel.body)
    hoisted = {
        loop: ops
        for parallel in kernel.body.walk()
        if parallel.name == "parallel"
        for loop in parallel.walk()
        if loop.name in ("for", "while") and has_direction(loop)
        if (ops := _operands(loop, parallel, users) + _tables(loop, users))
    }
    return _Hoister(hoisted).run(kernel) if hoisted else kernel


def _tables(loop: ir.Op, users: dict[ir.Value, list[ir.Op]]) -> list[ir.Op]:
    """The steps to each small, unchanging tile that takes a maths function to compute."""
    if not any(op.name == "dot" for op in loop.body.ops):
        return []
    steady: set[ir.Op] = set()
    costly: set[ir.Value] = set()
    for op in loop.body.ops:
        is_plain = (op.name in ELEMENTWISE or op.name in (*MOVES, "iota")) and op.name != "native"
        if (
            is_plain
            and op.result.is_tile
            and all(x.block is not loop.body or x.op in steady for x in op.operands)
        ):
            steady.add(op)
            if op.name in FLOAT_UNARY or costly.intersection(op.operands):
                costly.add(op.result)
    if sum(x.type.size for x in costly if not steady.issuperset(users[x])) > _MAX_HELD:
        return []
    for op in reversed(loop.body.ops):
        if op in steady and op.result in costly:
            costly.update(op.operands)
    return [op for op in loop.body.ops if op in steady and op.result in costly]


def _operands(loop: ir.Op, parallel: ir.Op, users: dict[ir.Value, list[ir.Op]]) -> list[ir.Op]:
    written = groups_touched([parallel], written=True)
    has_dots = any(op.name == "dot" for op in loop.walk())
    return [
        op
        for op in loop.body.ops
        if op.name == "load"
        and not any(x.block is loop.body for x in op.operands[0].definition.operands)
        and not groups_touched([op]) & written
        and (_is_operand(op.result, users) or (has_dots and _is_short(op.result)))
    ]


def _is_operand(tile: ir.Value, users: dict[ir.Value, list[ir.Op]]) -> bool:
    """Such a tile waits in shared memory. Any other holds registers for the whole loop."""
    return all(x.name == "dot" and x.operands[2].host and tile not in x.operands[3:] for x in users[tile])


def _is_short(tile: ir.Value) -> bool:
    """Beside an accumulator a thread holds two elements of a column, and a quarter of a row."""
    return tile.is_tile and tile.type.size <= (_MAX_COLUMN if tile.shape[-1] == 1 else _MAX_ROW)


class _Hoister(ir.Rewriter):
    def __init__(self, hoisted: dict[ir.Op, list[ir.Op]]) -> None:
        super().__init__()
        self._hoisted = hoisted
        self._moved = {op for ops in hoisted.values() for op in ops}

    def visit(self, op: ir.Op) -> None:
        if op in self._moved:
            return
        if op not in self._hoisted:
            self.copy(op)
            return
        b, operands = self.b, self.all(op.operands)
        runs = in_range(b, *operands[:3]) if op.name == "for" else operands[0]
        inits = operands[len(operands) - len(op.results) :]
        if ir.is_const(runs, True) or not any(moved.name == "load" for moved in self._hoisted[op]):
            self._copy_with_hoisted(op)
            return
        # Where the loop does not run, the operand's indices need not be valid.
        with b.block() as some:
            self._copy_with_hoisted(op)
            some.yields = self.all(op.results)
        whole = b.add("if", [runs], [x.type for x in inits], [some, ir.Block(yields=inits)])
        self.bind(op.results, whole.results)

    def _copy_with_hoisted(self, loop: ir.Op) -> None:
        for op in self._hoisted[loop]:
            self.b.location = op.location
            if op.name == "load":
                self.copy(op.operands[0].definition)
            self.copy(op)
        self.copy(loop)
