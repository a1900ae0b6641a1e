"""Decides which MMAs of a loop cross from one iteration into the next, from where their results are used."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass

from tilewright import ir
from tilewright.passes.analysis.loops import has_direction
from tilewright.passes.expand.lower_dot import DotLowering
from tilewright.passes.remarks import Miss, Misses
from tilewright.passes.schedule.buffers import BufferGroup
from tilewright.passes.schedule.load_plan import LoadPlan
from tilewright.passes.schedule.ordering import BlockDependences, Order, order_of, reads, slot_of
from tilewright.passes.schedule.pressure import OTHER_REGISTERS, Pressure

Depths = Mapping[BufferGroup, int]


@dataclass(frozen=True, eq=False)
class Accumulation:
    """Only the next iteration's dots use the results, so each iteration's run on while those are started."""

    dots: list[ir.Op]
    groups: list[BufferGroup]  # that they read, whose stages are therefore released one iteration late


Overlap = Accumulation | Order | Miss


def overlap_of(loop: ir.Op, plan: LoadPlan, depths: Depths, registers: int) -> Overlap:
    """How the MMAs of one iteration run on into the next. `registers` is a thread's budget."""
    dots = [op for op in loop.walk() if op.name == "dot"]
    if any(depth == 1 for group, depth in depths.items() if group.block is loop.body):
        return Miss("With one stage, an MMA must finish before the next copy can start.")
    if not has_direction(loop):
        return Miss("The sign of the loop's step is not known.", "Count upwards, and compute the index.")
    if not all(dot in loop.body.ops for dot in dots):
        return Miss(
            "A dot is inside an inner loop, or inside a branch that is not all of an iteration's work.",
            "Give each branch a loop of its own.",
        )
    accumulation = _accumulation(loop, dots, plan)
    if isinstance(accumulation, Accumulation) or len(dots) < 2:
        return accumulation
    skewed = _skewed(loop, dots, plan, depths, registers)
    # A skew is for dots that feed each other, so only there is its reason the telling one.
    is_chain = any(plan.cores.in_accumulator_layout(dot.operands[0]) for dot in dots)
    return skewed if is_chain or isinstance(skewed, Order) else accumulation


def order_within(block: ir.Block, plan: LoadPlan, registers: int) -> Order | None:
    """For a block with several MMAs that all finish in it. Early issues must not cost spills."""
    graph = BlockDependences(block, plan)
    if len(graph.dots) < 2:
        return None
    pressure, budget = Pressure(block, plan), registers - OTHER_REGISTERS
    serial = order_of(graph, pressure, 0)
    # What starts early also holds its registers later on, so the limit at its start may have to be lower.
    orders = (order_of(graph, pressure, limit) for limit in range(budget, 0, -32))
    return next((order for order in orders if order.registers <= max(budget, serial.registers)), serial)


def _why_no_stage(dot: ir.Op, plan: LoadPlan) -> Miss | None:
    for side, name in enumerate(("left", "right")):
        if not plan.has_stage(dot, side):
            return Miss(
                f"The {name} operand of the dot at {dot.location} is loaded "
                "synchronously or computed, so it has no stage to wait in."
            )
    return None


def _accumulation(loop: ir.Op, dots: list[ir.Op], plan: LoadPlan) -> Accumulation | Miss:
    if miss := next(filter(None, (_why_no_stage(dot, plan) for dot in dots)), None):
        return miss
    accumulating, users = [], plan.graph.users
    for _, (_, following), value in ir.carried(loop):
        chain = []
        while value and len(users[value]) == 1 and (user := users[value][0]) in dots:
            if user.operands[3:] != [value]:
                break
            chain.append(user)
            value = user.result
        accumulating += chain if value is following and users[following] == [loop] else []
    if (needed := next((dot for dot in dots if dot not in accumulating), None)) is None:
        return Accumulation(dots, [x for x in plan.groups if x.block is loop.body and x.operands])
    if needed.operands[0].dtype.is_float and needed.operands[0].dtype.itemsize == 1:
        return Miss("Each dot of 8-bit floats is added outside the tensor cores, which keep too few bits.")
    return Miss(
        f"The dot at {needed.location} does more than accumulate: each iteration needs its result.",
        "If the maths allows, write only `acc += a @ b` in the loop, and do the rest after it.",
    )


def _skewed(loop: ir.Op, dots: list[ir.Op], plan: LoadPlan, depths: Depths, registers: int) -> Order | Miss:
    """In `acc = f(acc) + g(a @ b) @ c` the tensor cores idle while `g` is computed. But nothing needs the
    second dot until the next iteration's `f`, so it starts beside that iteration's first, and runs
    during `g`.
    """
    graph, pressure = BlockDependences(loop.body, plan), Pressure(loop.body, plan)
    if graph.dots != dots:
        return Miss("One of its dots does not become an MMA; see the remark on that.")
    misses = {dot: _why_not_late(dot, loop, graph, depths) for dot in dots[1:]}
    late, miss = [dot for dot in misses if not misses[dot]], misses[dots[-1]]
    for first in range(len(late)):  # as many as fit
        order = order_of(graph, pressure, sys.maxsize, late[first:])
        if (needed := order.registers + OTHER_REGISTERS) <= registers:
            return order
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
