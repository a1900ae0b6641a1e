"""Software pipelining of MMAs: finds a loop's last dot, if it can be skewed to run one iteration late.

In `acc = f(acc) + g(a @ b) @ c` the tensor cores idle while `g` is computed. But nothing needs the second
dot until the next iteration's `f`, so it can start beside that iteration's first, and run during `g`.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright import ir
from tilewright.ir.ops import is_pure
from tilewright.passes.remarks import Miss
from tilewright.passes.schedule.async_loads import BufferGroup
from tilewright.passes.schedule.load_plan import NESTED_DOT, LoadPlan
from tilewright.passes.target import WARP

_OTHER_REGISTERS = 24  # for indices, addresses and each row's statistics


@dataclass(frozen=True, eq=False)
class Skew:
    loop: ir.Op
    dot: ir.Op  # the dot that runs late
    leader: ir.Op  # the dot after which it starts
    group: BufferGroup  # of its right operand
    slot: int  # of its accumulator, among the loop's carried values
    late: list[ir.Op]  # what must wait until it has finished

    @staticmethod
    def of(loop: ir.Op, plan: LoadPlan, registers: int) -> Skew | Miss | None:
        """`registers` is a thread's budget, in which both dots' tiles must fit at once.

        None if the loop has no two dots.
        """
        dots, users, body = [op for op in loop.walk() if op.name == "dot"], plan.users, loop.body
        if len(dots) < 2:
            return None
        if not all(dot in body.ops for dot in dots):
            return NESTED_DOT
        if not all(plan.cores.supports(dot, plan.warps) for dot in dots):
            return Miss("One of its dots does not become an MMA; see the remark on that.")
        *_, leader, dot = dots
        own = [
            group
            for group in plan.groups
            if any(user is dot for copy in group.copies for user, _ in copy.uses)
        ]
        uses = [copy.uses for group in own for copy in group.copies]
        if uses != [[(dot, 1)]] or own[0].block is not body:
            return Miss(
                f"The last dot, at {dot.location}, can run late only if its right operand is an asynchronous "
                "load of its own, and its left one is computed."
            )
        is_needed = Miss(
            f"The last dot, at {dot.location}, cannot run late, since its sum is needed too soon.",
            "End the iteration with `acc = acc * alpha + p @ v`, and do the rest after the loop.",
        )
        if users[dot.result] != [loop] or not dot.operands[3:]:
            return is_needed

        slot = body.yields.index(dot.result)
        waiting, late = {body.args[1 + slot]}, []
        for op in body.ops:
            reads_it = any(x in waiting for inner in op.walk() for x in inner.inputs())
            # The running dot still reads the registers that the next left operand will take.
            narrows = op.name == "cast" and op.result is dot.operands[0] and users[op.result] == [dot]
            if op is not dot and (reads_it or narrows):
                if op in dots or not is_pure(op.name) or not op.results[0].is_tile:
                    return is_needed
                if reads_it and dot.operands[0] in op.results:  # nothing would be left to overlap
                    return is_needed
                late.append(op)
                waiting.update(op.results)
        if body.args[1 + slot] in body.yields:
            return is_needed

        in_rings = {copy.load for group in plan.groups for copy in group.copies}
        tiles = [leader.result, dot.operands[0], *(x for x in body.args if x.is_tile and x.shape[-1] > 1)]
        tiles += [op.result for op in loop.walk() if op.name == "load" and op not in in_rings]
        words = sum(x.type.nbytes for x in tiles) // (4 * WARP * plan.warps)
        if words + _OTHER_REGISTERS > registers:
            return Miss(
                f"To run the last dot late would take about {words + _OTHER_REGISTERS} registers a thread, "
                f"and there are {registers}.",
                "Use a smaller step for this loop.",
            )
        return Skew(loop, dot, leader, own[0], slot, late)
