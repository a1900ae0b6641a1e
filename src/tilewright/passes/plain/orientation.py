"""Chooses which of a loop's dots to compute transposed, so that few tiles pass through shared memory.

An MMA takes a computed tile from registers only as its left operand, and only in the layout in which an
earlier MMA left it. In `p = f(q @ k.T)` and `p.T @ do` it has that layout once the first dot is `k @ q.T`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from tilewright import ir
from tilewright.ir.ops import ELEMENTWISE
from tilewright.passes.analysis.operand_prologue import Users
from tilewright.passes.analysis.resources import choose_warps
from tilewright.passes.layout import mma

Family = frozenset[ir.Value]  # tiles that meet element by element, and so are transposed together

_MAX_FAMILIES = 6  # all their combinations are tried
_MAX_ACCUMULATORS = 192  # registers of a thread


def families_of(dots: list[ir.Op], loop: ir.Op, users: Users) -> list[Family]:
    """The dots, and the tiles that they reach element by element."""
    slots, families = [slot for op in loop.walk() if op.blocks for slot in ir.carried(op)], list[Family]()
    for dot in dots:
        found, unseen = set(), [dot.result]
        while unseen:
            if (value := unseen.pop()) in found:
                continue
            found.add(value)
            adders = [op for op in users[value] if op.name == "dot" and value in op.operands[3:]]
            unseen += [op.result for op in users[value] if op.name in ELEMENTWISE or op in adders]
            for result, flows, arg in slots:
                unseen += [result, arg or result] if value in flows else []
        met = [family for family in families if not family.isdisjoint(found)]
        families = [*(family for family in families if family not in met), frozenset(found.union(*met))]
    return families


def best_transposed(loop: ir.Op, users: Users, cores: mma.TensorCores, warps: int | None) -> set[ir.Value]:
    """The tiles to transpose. `warps` is what the author asked for."""
    dots = [op for op in loop.walk() if op.name == "dot"]
    if len(dots) < 2 or not all(cores.supports(dot) and dot.operands[0].dtype.itemsize == 2 for dot in dots):
        return set()
    families = families_of(dots, loop, users)
    free = [x for x in families if all(_takes_either(op) for value in x for op in users[value])]
    choices = [
        set[ir.Value]().union(*chosen)
        for count in range(len(free) + 1 if len(free) <= _MAX_FAMILIES else 1)
        for chosen in itertools.combinations(free, count)
    ]
    computed = set[ir.Value]().union(*families)
    costs = [_Cost(loop, users, replace(cores, by_rows=True), warps, computed, x) for x in choices]
    allowed = [x for x in costs[1:] if x.mma_work <= costs[0].mma_work and x.registers <= _MAX_ACCUMULATORS]
    return min([costs[0], *allowed], key=lambda cost: cost.traffic).transposed


def _takes_either(user: ir.Op) -> bool:
    """Whether the operation is as quick on a transposed tile, or its cost is counted."""
    is_store = user.name == "store" and not ir.View.of(user.operands[0]).is_gather
    return is_store or bool(user.blocks) or user.name in ELEMENTWISE | {"dot", "transpose", "reduce"}


class _Cost:
    """Of a loop in which the `transposed` among the `computed` tiles are kept that way."""

    def __init__(
        self,
        loop: ir.Op,
        users: Users,
        cores: mma.TensorCores,
        warps: int | None,
        computed: Collection[ir.Value],
        transposed: set[ir.Value],
    ) -> None:
        self._cores, self._computed, self.transposed = cores, computed, transposed
        dots = [op for op in loop.walk() if op.name == "dot"]
        self._warps = warps or choose_warps(loop, cores, transposed=transposed)
        if self._warps % cores.group:
            self.mma_work = self.registers = self.traffic = 0
            return
        splits = [self._split(dot.result) for dot in dots]
        self.mma_work = sum(
            x.rows * x.columns * dot.operands[0].shape[1] for x, dot in zip(splits, dots, strict=True)
        )
        self.registers = sum(x.accumulator().count for x in splits) - min(
            x.accumulator().count for x in splits
        )
        self.traffic = sum(size for dot in dots for size in self._operand_trips(dot))
        self.traffic += sum(self._exchange(op, x) for x in computed for op in users[x] if op.name == "reduce")

    def _split(self, x: ir.Value) -> mma.Split:
        return self._cores.split(x.shape[::-1] if x in self.transposed else x.shape, self._warps)

    def _operand_trips(self, dot: ir.Op) -> Iterator[int]:
        is_swapped = dot.result in self.transposed
        for side, operand in enumerate(dot.operands[:2]):
            if found := self._source(operand):
                source, is_turned = found
                is_left = side == is_swapped
                is_as_left = (source in self.transposed) ^ is_turned == is_swapped
                if not (is_left and is_as_left and self._split(source).column_groups == 1):
                    yield operand.type.size

    def _source(self, x: ir.Value) -> tuple[ir.Value, bool] | None:
        """The computed tile that `x` follows from, and whether it is that one's transpose."""
        is_turned = False
        while x not in self._computed:
            op = x.made_by("transpose", *ELEMENTWISE)
            tiles = [y for y in op.operands if math.prod(y.shape) == x.type.size] if op else []
            if not op or not tiles:
                return None
            x, is_turned = tiles[0], is_turned ^ (op.name == "transpose")
        return x, is_turned

    def _exchange(self, reduction: ir.Op, x: ir.Value) -> int:
        """A reduction across warps needs a barrier, and is counted as a trip of its tile."""
        is_along_rows = reduction.attrs["axis"] != (x in self.transposed)
        return 0 if is_along_rows and self._split(x).column_groups == 1 else x.type.size
