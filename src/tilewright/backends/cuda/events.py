"""Events and cursors.

An event is an mbarrier, except for those of `handoffs`. Each warp of a role arrives for itself, so that no
warp speaks for another's reads; at those of `lane_arrivals`, each lane does. Counts are scaled so that any
role's arrival, or a bulk copy's, weighs the same.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.backends.cuda import debugging
from tilewright.backends.cuda.role import Role, Rule
from tilewright.backends.expressions import times
from tilewright.backends.simt.tiles import define_scalar
from tilewright.passes.analysis import resources
from tilewright.passes.layout.smem_alloc import EVENT_BYTES
from tilewright.passes.target import WARP


def address(role: Role, events: ir.Value, index: ir.Value) -> str:
    return role.shared_address(events, times(role.scalar(index), EVENT_BYTES))


def declare_state(role: Role) -> None:
    """Each role keeps its own cursors, and a bit for each event with the parity that it next waits for."""
    for value in dict.fromkeys(op.operands[0] for op in role.op.walk() if op.name in ("wait", "advance")):
        if value.type.kind == "cursor":
            role.line(f"int {role.names[value]} = 0;")
        else:
            role.line(f"u32 {role.names[value]}parities = {'~0u' if value.definition.attrs['ready'] else 0};")


def _advance(role: Role, op: ir.Op) -> None:
    cursor, count = role.names[op.operands[0]], op.operands[0].definition.attrs["count"]
    define_scalar(role, op.result, cursor)
    role.line(f"{cursor} = {cursor} == {count - 1} ? 0 : {cursor} + 1;")


def _wait(role: Role, op: ir.Op) -> None:
    if op in role.handoffs:
        role.line("sync_role({}, {});".format(*role.handoffs[op]))
        return
    events, index = op.operands
    parities, at = f"{role.names[events]}parities", role.scalar(index)
    arguments = f"{address(role, events, index)}, {parities} >> {at} & 1"
    if role.unit.debug:
        debugging.wait(role, op, arguments)
    if _hands_over_tensors(role.launch, events):
        role.line(f"{'if (!gave_up) ' * role.unit.debug}event_acquire({arguments});")
    elif not role.unit.debug:
        role.line(f"event_wait({arguments});")
    role.line(f"{parities} ^= 1u << {at};")


def _hands_over_tensors(launch: ir.Op, events: ir.Value) -> bool:
    """Whether a role may wait on these events for what another block's threads store to a tensor.

    Arrivals and waits then need the cluster's scope, which costs too much to give to all of them.
    """
    stored, awaited = set(), set()
    for role in resources.roles_of(launch):
        signals = [op for op in role.walk() if op.name in ("arrive", "wait") and op.operands[0] is events]
        if any(op.attrs.get("cluster") for op in signals):
            stores = [op for op in role.walk() if op.name in ("store", "atomic")]
            stored |= {x.definition.attrs["group"] for x in ir.tensors_touched(stores)}
        if any(op.name == "wait" for op in signals):
            awaited |= {x.definition.attrs["group"] for x in ir.tensors_touched([role])}
    return launch.attrs["cluster"] > 1 and bool(stored & awaited)


def arrive(role: Role, events: ir.Value, index: ir.Value, blocks: int = 1) -> None:
    """The role's arrival, here or in each of a cluster's `blocks`."""
    event, count = address(role, events, index), role.event_weights[events] // role.warps
    remotely = "event_release_at" if _hands_over_tensors(role.launch, events) else "event_arrive_at"
    if role.is_solo:
        for rank in range(blocks):
            role.line(
                f"{remotely}({event}, {count}, {rank});" if blocks > 1 else f"event_arrive({event}, {count});"
            )
        return
    if blocks == 1 and events in role.lane_arrivals:
        role.line(f"event_arrive({event}, {count // WARP});")
        return
    role.line("sync_warp();")
    if blocks > 1:
        role.line(f"if (lane < {blocks}) {remotely}({event}, {count}, lane);")
    elif role.plan.chip.is_hopper:
        role.line(f"event_arrive_if(lane == 0, {event}, {count});")
    else:
        role.line(f"if (lane == 0) event_arrive({event}, {count});")


def _arrive(role: Role, op: ir.Op) -> None:
    if op in role.handoffs:
        role.line("signal_role({}, {});".format(*role.handoffs[op]))
        return
    arrive(role, op.operands[0], op.operands[1], role.launch.attrs["cluster"] if op.attrs["cluster"] else 1)


RULES: dict[str, Rule] = {"advance": _advance, "wait": _wait, "arrive": _arrive}
