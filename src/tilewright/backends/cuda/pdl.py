"""Where a kernel that starts early must wait for the one before it, and what it may reserve."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ir
from tilewright.passes.analysis import resources
from tilewright.passes.target import WARPGROUP, Chip

_REPORTING = ("print", "mark")  # they write memory that is no view's


def first_dependent(ops: Sequence[ir.Op], settled: Sequence[int]) -> ir.Op | None:
    """The first of `ops` that writes a tensor or reads an unsettled one, or holds something that does."""
    for op in ops:
        if any(x.definition.attrs["index"] not in settled for x in ir.tensors_touched([op])):
            return op
        if ir.tensors_touched([op], written=True) or any(inner.name in _REPORTING for inner in op.walk()):
            return op
    return None


def first_in_producer(role: ir.Op) -> ir.Op | None:
    """The same, inside the loop over tiles of a role that only fetches them; None for any other role.

    Finding its first tile takes several divisions, which are then done while the kernel before still runs.
    """
    loop = first_dependent(role.body.ops, ())
    if loop is None or loop.name != "for" or first_dependent(role.body.ops[::-1], ()) is not loop:
        return None
    is_nested = any(op.name == "for" for op in loop.body.walk())  # else it would wait again for each copy
    is_fetching = any(op.name == "copy_in" for op in loop.walk())
    return first_dependent(loop.body.ops, ()) if is_nested and is_fetching else None


def check_reserves(start: ir.EarlyStart, launch: ir.Op, chip: Chip) -> None:
    roles, most = resources.roles_of(launch), resources.registers_at_launch(launch)
    if (start.shared_bytes or 0) > chip.shared_bytes:
        raise ir.CompileError(
            f"tw.start_early asks for {start.shared_bytes:,} shared bytes; "
            f"a block on {chip.name} has {chip.shared_bytes:,}",
            launch.location,
        )
    if start.registers is None:
        return
    if sum(role.attrs["warps"] for role in roles) % WARPGROUP or any(x.attrs["registers"] for x in roles):
        message = "to reserve registers, a block needs a multiple of 4 warps, and no role with a budget"
        raise ir.CompileError(message, launch.location)
    if start.registers > most:
        message = f"tw.start_early asks for {start.registers} registers; a thread of this block has {most}"
        raise ir.CompileError(message, launch.location)
