"""What the asynchronous MMAs of Hopper allow, and what they need."""

from __future__ import annotations

from dataclasses import replace

from tilewright import ir
from tilewright.passes.layout.plan import LaunchPlan


def skip_zeroing(kernel: ir.Kernel) -> ir.Kernel:
    """Lets a loop's first MMA overwrite its accumulator, in place of filling that with zeros."""
    users, loops = ir.users_of(kernel.body), dict[ir.Op, ir.Op]()
    for loop in (op for op in kernel.body.walk() if op.name == "for"):
        start, stop, step, *inits = loop.operands
        runs = start.facts.high < stop.facts.low and step.facts.low > 0
        for init, acc in zip(inits, loop.body.args[1:], strict=True):
            is_zero = (fill := init.made_by("broadcast")) and ir.is_const(fill.operands[0], 0)
            if not (runs and is_zero and len(users[acc]) == 1 and (mma := users[acc][0]) in loop.body.ops):
                continue
            if mma.name == "mma" and mma.operands[2] is acc and ir.is_const(mma.operands[3], True):
                loops[mma] = loop
    return _Overwriter(loops).run(kernel) if loops else kernel


class _Overwriter(ir.Rewriter):
    def __init__(self, loops: dict[ir.Op, ir.Op]) -> None:
        """`loops` has the loop of each MMA that is to overwrite."""
        super().__init__()
        self._loops = loops

    def _stand_in(self, new: ir.Value) -> ir.Value:
        """An operand whose copy is `new`."""
        self.mapping[old := ir.Value(new.type)] = new
        return old

    def _is_later_step(self, loop: ir.Op) -> ir.Value:
        return self.b.apply("ne", self[loop.body.args[0]], self[loop.operands[0]])

    def visit(self, op: ir.Op) -> None:
        operands = list(op.operands)
        if op in self._loops:
            operands[3] = self._stand_in(self._is_later_step(self._loops[op]))
        for acc in (mma.operands[2] for mma, loop in self._loops.items() if loop is op):
            operands[2 + op.body.args.index(acc)] = self._stand_in(self.b.emit("undefined", [], acc.type))
        self.copy(replace(op, operands=operands))

    def copy_block(self, owner: ir.Op, block: ir.Block) -> ir.Block:
        with self.b.block(*self.copy_arguments(owner, block)) as new:
            if any(loop.body is block for loop in self._loops.values()):
                self._is_later_step(owner)  # before the step's waits, and not between them and its MMA
            self.visit_all(block.ops)
            new.yields = self.all(block.yields)
        return new


def retire_register_operands(plan: LaunchPlan) -> None:
    """Waits, within its iteration of a loop, for each MMA that has an operand in registers.

    To the language a tile is a value, which an MMA takes as it starts. The hardware reads it as it goes, and
    `ptxas` hands its registers out again at the top of the loop.
    """
    for loop in [op for op in plan.launch.walk() if op.name in ("for", "while")]:
        if (newer := _left_in_flight(loop.body)) is not None:
            loop.body.ops.append(ir.Op("mma_wait", [], attrs={"pending": newer}, location=loop.location))


def _left_in_flight(block: ir.Block, newer: int | None = None) -> int | None:
    """How many MMAs surely follow the last one that may still be reading registers; None if none may be."""
    for op in block.ops:
        if op.name == "mma" and any(x.is_tile for x in (op.operands[0], *op.operands[4:])):
            newer = 0
        elif op.name == "mma" and newer is not None:
            newer += 1
        elif op.name == "mma_wait" and newer is not None and op.attrs["pending"] <= newer:
            newer = None
        elif op.name == "if":
            sides = [_left_in_flight(side, newer) for side in op.blocks]
            newer = min((count for count in sides if count is not None), default=None)
    return newer
