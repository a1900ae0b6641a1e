"""Events by which one role hands over to one other. A named barrier does that sooner than an mbarrier."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tilewright import ir
from tilewright.backends.cuda.role import Role
from tilewright.passes.target import WARP

_BARRIERS = 16  # in a block. The first are the block's own and one for each role.


def find(roles: Sequence[Role]) -> dict[ir.Op, tuple[int, int]]:
    """For each wait and arrival that can use a named barrier: its number, and how many threads meet there."""
    uses: dict[ir.Value, dict[ir.Op, Role]] = defaultdict(dict)
    for role in roles:
        for op in role.op.walk():
            for array in (x for x in op.operands if x.type.kind == "events"):
                uses[array][op] = role
    found: dict[ir.Op, tuple[int, int]] = {}
    number = len(roles) + 1
    for array, users in uses.items():
        is_simple = array.definition.attrs["arrivals"] == 1 and not array.definition.attrs["ready"]
        if not is_simple or not all(_is_direct(op) and not role.is_solo for op, role in users.items()):
            continue
        for index in dict.fromkeys(op.operands[1] for op in users):
            ops = [op for op in users if op.operands[1] == index]
            givers, takers = ({users[op] for op in ops if op.name == name} for name in ("arrive", "wait"))
            if len(givers) == len(takers) == 1 and givers != takers and number < _BARRIERS:
                found |= dict.fromkeys(ops, (number, WARP * sum(role.warps for role in givers | takers)))
                number += 1
    return found


def _is_direct(op: ir.Op) -> bool:
    is_signal = op.name in ("wait", "arrive") and not op.attrs.get("cluster")
    return is_signal and isinstance(op.operands[1], ir.Const)
