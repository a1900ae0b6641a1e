"""Where a branch only chooses which tile a dot takes, gives each of its sides the rest of the step.

    keys = old[n] if is_old else new[n]           if is_old: acc += q @ old[n].T
    acc += q @ keys.T                       ->    else:      acc += q @ new[n].T

A tile that leaves a branch does so in registers. Beside its dot, each load can be fetched ahead into a stage.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.passes.layout import mma

_MAX_SIDES = 4  # each is a copy of the step


def sink_into_branches(kernel: ir.Kernel, cores: mma.TensorCores) -> ir.Kernel:
    loops = [op for grid in kernel.body.walk() if grid.name == "parallel" for op in grid.walk()]
    dots = [x for op in loops if op.name in ("for", "while") for x in op.body.ops if x.name == "dot"]
    chosen: dict[ir.Block | None, ir.Op] = {}
    for dot in filter(cores.supports, dots):
        for x in map(_untransposed, dot.operands[:2]):
            if x.block is dot.result.block and 1 < _sources(x) <= _MAX_SIDES:
                chosen.setdefault(x.block, x.definition)
    return _Sinker(chosen).run(kernel) if chosen else kernel


def _untransposed(x: ir.Value) -> ir.Value:
    return _untransposed(op.operands[0]) if (op := x.made_by("transpose")) else x


def _sides(x: ir.Value) -> list[ir.Value]:
    return [_untransposed(side.yields[x.definition.results.index(x)]) for side in x.definition.blocks]


def _sources(x: ir.Value) -> float:
    """Between how many loads branches choose a tile."""
    if x.made_by("if"):
        return sum(_sources(y) if y.block in x.definition.blocks else float("inf") for y in _sides(x))
    return 1 if x.made_by("load") else float("inf")


class _Sinker(ir.Rewriter):
    def __init__(self, chosen: dict[ir.Block | None, ir.Op]) -> None:
        super().__init__()
        self._chosen = chosen

    def copy_block(self, owner: ir.Op, block: ir.Block) -> ir.Block:
        if block not in self._chosen:
            return super().copy_block(owner, block)
        with self.b.block(*self.copy_arguments(owner, block)) as new:
            new.yields = self._steps([block], {})
        return new

    def _steps(self, blocks: list[ir.Block], after: dict[ir.Block, ir.Op]) -> list[ir.Value]:
        """Copies the last of nested `blocks`, then the rest of each before it. Gives the first's yields."""
        *outer, block = blocks
        rest = block.ops[block.ops.index(after[block]) + 1 :] if block in after else block.ops
        for op in rest:
            if op is self._chosen.get(block) or (outer and op.name == "if" and self._is_handed_on(op, block)):
                return self._fork(op, blocks, after | {block: op})
            self.visit_all([op])
        if not outer:
            return self.all(block.yields)
        self.bind(after[outer[-1]].results, self.all(block.yields))
        return self._steps(outer, after)

    def _is_handed_on(self, branch: ir.Op, block: ir.Block) -> bool:
        tiles = set(map(_untransposed, block.yields))
        return any(x in tiles and x.is_tile and _sources(x) <= _MAX_SIDES for x in branch.results)

    def _fork(self, branch: ir.Op, blocks: list[ir.Block], after: dict[ir.Block, ir.Op]) -> list[ir.Value]:
        condition, sides = self[branch.operands[0]], []
        for side in branch.blocks:
            with self.b.block() as new:
                new.yields = self._steps([*blocks, side], after)
            sides.append(new)
        self.b.location = branch.location
        return self.b.add("if", [condition], [x.type for x in sides[0].yields], sides).results
