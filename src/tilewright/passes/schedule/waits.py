"""Decides which MMAs of a loop cross from one iteration into the next, from where their results are used."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from tilewright import ir
from tilewright.passes.analysis.loops import has_direction
from tilewright.passes.expand.lower_dot import DotLowering
from tilewright.passes.remarks import Miss, Misses
from tilewright.passes.schedule.accumulation import Accumulation, accumulation_of
from tilewright.passes.schedule.buffers import BufferGroup
from tilewright.passes.schedule.load_plan import LoadPlan
from tilewright.passes.schedule.ordering import BlockDependences, Order, order_of, reads, slot_of
from tilewright.passes.schedule.pressure import OTHER_REGISTERS, Pressure
from tilewright.passes.schedule.warpgroups import takes_turns

Depths = Mapping[BufferGroup, int]
Overlap = Accumulation | Order | Miss


def overlap_of(loop: ir.Op, plan: LoadPlan, depths: Depths, registers: int) -> Overlap:
    """How the MMAs of one iteration run on into the next. `registers` is a thread's budget."""
    dots = [op for op in loop.walk() if op.name == "dot"]
    if any(depth == 1 for group, depth in depths.items() if plan.graph.loop_around(group.first) is loop):
        return Miss("With one stage, an MMA must finish before the next copy can start.")
    if not has_direction(loop):
        return Miss("The sign of the loop's step is not known.", "Count upwards, and compute the index.")
    accumulation = accumulation_of(loop, dots, plan)
    if isinstance(accumulation, Accumulation) or len(dots) < 2 or not all(x in loop.body.ops for x in dots):
        return accumulation
    skewed = _skewed(loop, dots, plan, depths, registers)
    # A skew is for dots that feed each other, so only there is its reason the telling one.
    is_chain = any(plan.cores.in_accumulator_layout(dot.operands[0]) for dot in dots)
    return skewed if is_chain or isinstance(skewed, Order) else accumulation


def order_within(block: ir.Block, plan: LoadPlan, registers: int) -> Order | None:
    """For a block with MMAs that all finish in it. Early issues must not cost spills."""
    graph = BlockDependences(block, plan)
    if len(graph.dots) < 2 and not _has_loads_to_hide(graph):
        return None
    pressure, budget = Pressure(block, plan), registers - OTHER_REGISTERS
    serial = order_of(graph, pressure, 0)
    # What starts early also holds its registers later on, so the limit at its start may have to be lower.
    orders = (order_of(graph, pressure, limit) for limit in range(budget, 0, -32))
    return next((order for order in orders if order.registers <= max(budget, serial.registers)), serial)


def _has_loads_to_hide(graph: BlockDependences) -> bool:
    """Whether a step of a loop reads memory after its dot, as for the dot's scales."""
    plan, ops = graph.plan, graph.block.ops
    dots = [
        x for x in graph.dots if plan.has_stage(x, 0) and plan.has_stage(x, 1) and plan.graph.loops_around(x)
    ]
    later = [op for dot in dots for op in ops[graph.place[dot] :]]
    return any(op.name == "load" and op not in graph.deferred for op in later)


def _skewed(loop: ir.Op, dots: list[ir.Op], plan: LoadPlan, depths: Depths, registers: int) -> Order | Miss:
    """In `acc = f(acc) + g(a @ b) @ c` the tensor cores idle while `g` is computed. But nothing needs the
    second dot until the next iteration's `f`, so it starts beside that iteration's first, and runs
    during `g`.
    """
    graph, pressure = BlockDependences(loop.body, plan), Pressure(loop.body, plan)
    if graph.dots != dots:
        return Miss("One of its dots does not become an MMA; see the remark on that.")
    if any(plan.replicas(dot) > 1 for dot in dots):
        return Miss("One warpgroup computes the narrow dot, and the others wait for its result.")
    misses = {dot: _why_not_late(dot, loop, graph, depths) for dot in dots[1:]}
    late, miss = [dot for dot in misses if not misses[dot]], misses[dots[-1]]
    for first in range(len(late)):  # as many as fit
        order = order_of(graph, pressure, sys.maxsize, late[first:])
        if (needed := order.registers + OTHER_REGISTERS) <= registers:
            # Warpgroups that issue twice take no turns, so the skew would only cost registers.
            if order.issues[1:] and (within := order_within(loop.body, plan, registers)) and within.overlaps:
                return Miss("Its dots overlap within an iteration, so none runs late.")
            return order_of(graph, pressure, sys.maxsize, order.late, is_hidden=takes_turns(order, plan))
        miss = Miss(
            f"To run the last dot late would take about {needed} registers a thread, "
            f"and there are {registers}.",
            "Use a smaller step for this loop.",
        )
    assert miss is not None
    return miss


def _why_not_late(dot: ir.Op, loop: ir.Op, graph: BlockDependences, depths: Depths) -> Miss | None:
    plan, body = graph.plan, loop.body
    own = [(group, use) for group in plan.groups for use in group.uses if use.at is dot]
    if [use.operand for _, use in own] != [(dot, 1)] or own[0][0].block is not body:
        return Miss(
            f"The last dot, at {dot.location}, can run late only if its right operand is an asynchronous "
            "load of the same iteration, and its left one is computed."
        )
    group = own[0][0]
    if group.first is not dot and depths[group] < 3:
        return Miss(
            f"To run the last dot late would hold two stages of its operand, and there are {depths[group]}.",
            "Use a smaller step for this loop.",
        )
    is_needed = Miss(
        f"The last dot, at {dot.location}, cannot run late, since its sum is needed too soon.",
        "End the iteration with `acc = acc * alpha + p @ v`, and do the rest after the loop.",
    )
    if plan.graph.users[dot.result] != [loop] or not dot.operands[3:]:
        return is_needed
    total = body.args[slot_of(dot, body)]
    waiting = graph.dependents(op for op in body.ops if total in reads(op)) - {dot}
    # If the other dots or its own left operand waited for it, nothing would be left to overlap.
    if total in body.yields or total is dot.operands[0] or waiting & {*graph.dots, dot.operands[0].op}:
        return is_needed
    return DotLowering(ir.Rewriter(), ir.Block(), plan.warps, plan.cores, Misses()).why_not_in_registers(dot)
