"""Estimates the registers that a thread's matrices take at each point of a block."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Set

from tilewright import ir
from tilewright.passes.schedule.load_plan import LoadPlan

OTHER_REGISTERS = 24  # for indices, addresses and vectors, which are not counted
_LANES_IN_ROW = 4  # of an accumulator


class Pressure:
    def __init__(self, block: ir.Block, plan: LoadPlan) -> None:
        self._block, self._plan = block, plan
        self._in_stages = {x for group in plan.groups for op in group.deferred for x in op.results}
        self._in_stages -= {use.value for group in plan.groups for use in group.uses if not use.operand}
        self._readers: dict[ir.Value, set[ir.Op]] = defaultdict(set)
        for op in block.ops:
            for x in (x for inner in op.walk() for x in inner.inputs() if x.block is block):
                self._readers[x].add(op)
        values = [*block.args, *(x for op in block.ops for x in op.results)]
        self._words = {x: self.words(x) for x in values if self.takes_registers(x)}
        self._rows = {
            x: x.type.size // _LANES_IN_ROW for x in values if x.shape[:-1] == (1,) and x.dtype.is_float
        }
        self._outer = sum(map(self.words, self._live_through()))

    def takes_registers(self, x: ir.Value) -> bool:
        """Indices, masks and constants are computed where they are used."""
        is_number = x.dtype.is_float or x.dtype.itemsize == 4
        is_matrix = x.is_tile and sum(size > 1 for size in x.shape) > 1
        return is_matrix and is_number and x not in self._in_stages and not x.made_by("broadcast")

    def words(self, x: ir.Value) -> int:
        shape = math.prod(x.shape[:-1]), x.shape[-1]
        if move := x.made_by("transpose"):  # it keeps its registers
            return self.words(move.operands[0])
        return self._plan.cores.split(shape, self._plan.warps).accumulator().count * x.dtype.itemsize // 4

    def _live_through(self) -> set[ir.Value]:
        """The tiles from around the block that it, or something after it, reads."""
        graph, first = self._plan.graph, self._block.ops[0]
        found, inner = set(), list(self._block.walk())
        later = {x for op in inner for x in op.inputs()}
        for region in graph.ancestors(first):
            block = graph.parents[region][1]
            at = block.ops.index(region)
            after = block.ops[at + 1 :] if region.name == "if" else [*region.body.ops, *block.ops[at + 1 :]]
            later |= {x for top in after for op in top.walk() for x in op.inputs()}.union(block.yields)
            found |= later & {*block.args, *(x for op in block.ops[:at] for x in op.results)}
        # An operand that a loop does not change waits in shared memory.
        is_operand = {
            x: all(op.name == "dot" and x not in op.operands[3:] for op in graph.users[x]) for x in found
        }
        return {x for x in found if self.takes_registers(x) and not is_operand[x]}

    def after(self, done: Set[ir.Op], running: Collection[ir.Op], late: Collection[ir.Op]) -> int:
        """With these operations done or issued. A late dot's operands are carried around the loop."""
        block, total = self._block, self._outer
        carried = {x for dot in late for x in (dot.operands[0], dot.operands[3])}
        carried |= set(block.yields) - {dot.result for dot in late}
        held = {dot.operands[0] for dot in running if dot not in late}
        for x, words in self._words.items():
            is_needed = x in carried or x in held or not self._readers[x] <= done
            total += words if is_needed and (x.op is None or x.op in done) else 0
        return total + sum(self._words[dot.operands[0]] for dot in late if dot in running or dot not in done)

    def rows_after(self, done: Set[ir.Op]) -> int:
        """What row vectors take. One that is used as it is read needs little of this."""
        return sum(words for x, words in self._rows.items() if x.op in done and not self._readers[x] <= done)
