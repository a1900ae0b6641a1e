"""What the hardware can do with an atomic whose result is unused: a reduction, in PTX's words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewright import ir
from tilewright.passes.target import Chip

Users = Mapping[ir.Value, Sequence[ir.Op]]


def only_adds(op: ir.Op, users: Users) -> bool:
    """Whether it is an atomic addition to a tensor, that orders nothing, and whose result is unused."""
    if op.name != "atomic" or op.attrs["kind"] != "add" or "order" in op.attrs or users[op.result]:
        return False
    return not ir.View.of(op.operands[0]).is_shared


def max_width(op: ir.Op, users: Users, chip: Chip) -> int:
    """How many neighbouring elements one instruction can update."""
    dtype = op.result.dtype
    if not only_adds(op, users) or not dtype.is_float or dtype.itemsize > 4:
        return 1
    if chip.is_hopper:
        return 16 // dtype.itemsize
    return 2 if dtype is ir.dtypes.float16 and chip.backend == "cuda" else 1
