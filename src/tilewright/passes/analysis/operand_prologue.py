"""Finds the operands that a loop computes, element by element, from what it loads: packed weights, say."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewright import ir
from tilewright.ir.ops import ELEMENTWISE

_STEPS = ELEMENTWISE | {"reshape", "transpose"}
Users = Mapping[ir.Value, Sequence[ir.Op]]


def operand_prologue(dot: ir.Op, side: int, users: Users) -> list[ir.Op]:
    """The loads and steps that make an operand and nothing else, in program order.

    Empty unless they stand in the dot's own block, and do more to a load than move its elements.
    """
    operand = dot.operands[side]
    if dot.result.block is None or list(users[operand]) != [dot]:
        return []
    ops, own = dot.result.block.ops, {dot}
    for op in reversed(ops[: ops.index(dot)]):
        if (op.name in _STEPS or op.name == "load") and op.result.is_tile:
            readers = users[op.result]
            if op.result is operand or (dot not in readers and own.issuperset(readers)):
                own.add(op)
    steps = [op for op in ops if op in own and op is not dot]
    names = {op.name for op in steps}
    return steps if "load" in names and names & ELEMENTWISE else []
