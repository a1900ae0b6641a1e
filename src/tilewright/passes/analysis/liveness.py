"""How many registers a thread needs: the most that its tiles hold between any two operations."""

from __future__ import annotations

from collections.abc import Iterable

from tilewright import ir
from tilewright.passes.layout.plan import LaunchPlan

_OTHER_REGISTERS = 24  # for scalars, addresses and the steps of one element's arithmetic


def peak_registers(role: ir.Op, plan: LaunchPlan) -> int:
    return _Liveness(plan).peak(role.body, set()) + _OTHER_REGISTERS


class _Liveness:
    def __init__(self, plan: LaunchPlan) -> None:
        self._layouts = plan.layouts

    def _words(self, tile: ir.Value) -> int:
        is_narrowed = tile.dtype is ir.dtypes.int64 and tile.facts.fits(ir.dtypes.int32)
        return -(-self._layouts[tile].count * (4 if is_narrowed else tile.dtype.itemsize) // 4)

    def _held(self, values: Iterable[ir.Value]) -> set[ir.Value]:
        """The tiles in registers that reading the values reads. A gather's view reads its indices."""
        starts = [x.definition.operands if x.type.kind == "view" else [x] for x in values]
        return {x for found in starts for x in found if x in self._layouts}

    def peak(self, block: ir.Block, after: set[ir.Value]) -> int:
        """`after` are the tiles that outlive the block."""
        live = after | self._held(block.yields)
        most = sum(map(self._words, live))
        for op in reversed(block.ops):
            live -= set(op.results)
            inner = [x for inside in op.blocks for x in inside.walk()]
            own = {x for made in (op, *inner) for inside in made.blocks for x in inside.args}
            own.update(x for made in inner for x in made.results)
            read = self._held(x for reader in op.walk() for x in reader.inputs()) - own
            # What a loop reads from outside is needed again in its next iteration.
            again = self._held(x for reader in inner for x in reader.inputs()) - own
            through = live if op.name == "if" else live | again
            live = live | read
            most = max(most, sum(map(self._words, live)), *(self.peak(x, through) for x in op.blocks))
        return most
