"""Retires, within their turn of a loop, the MMAs that have operands in registers.

To the language a tile is a value, which an MMA takes as it starts. The hardware reads it as it goes, and
the assembler hands its registers out again at the top of the loop.
"""

from __future__ import annotations

from tilewright import ir


def retire_register_operands(role: ir.Op) -> None:
    for loop in [op for op in role.walk() if op.name in ("for", "while")]:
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
