"""Exact float32 MMAs: each thread reads its rows and columns from shared memory, and multiplies them out."""

from __future__ import annotations

import math
from functools import partial

from tilewright import ir
from tilewright.backends.cuda import mma_operands
from tilewright.backends.cuda.role import Role, Rule
from tilewright.backends.expressions import total
from tilewright.backends.simt import addresses
from tilewright.backends.simt.role import Reader, along
from tilewright.passes.layout.fma import VECTOR

_MAX_UNROLLED = 8  # elements of K; longer code outgrows the instruction cache


def _read(role: Role, op: ir.Op, side: int, name: str, k: str) -> Reader:
    """Reads a step of an operand. The reader takes one of the thread's rows or columns, at depth `d`."""
    view, whole = ir.View.of(op.operands[side]), role.layouts[op.result]
    own = [mode for mode in whole.registers if mode.axis == side]
    count = math.prod(mode.size for mode in own)
    shared = role.plan.shared[view.base]
    is_across = view.axes[side].base == shared.inner

    def pointer(i: str, depth: str) -> str:
        order = -1 if side else 1
        first, steps = [role.origin(whole, side), "0"], [along(i, own, side), total([k, depth])]
        return role.shared_pointer(
            view.base, addresses.periodic_offset(role, view, first[::order], steps[::order])
        )

    role.line(f"float {name}[{count * VECTOR}];")
    if not is_across:
        role.for_each(count, lambda i: f"load_vector<{VECTOR}>({name} + {VECTOR} * {i}, {pointer(i, '0')});")
        return lambda i: f"{name}[{VECTOR} * {i} + d]"
    run = min(own[0].size, VECTOR) if own and own[0].stride == 1 else 1
    with role.each(VECTOR, index="d"):
        role.for_each(
            count, lambda i: f"load_vector<{run}>({name} + {count} * d + {i}, {pointer(i, 'd')});", run
        )
    return lambda i: f"{name}[{count} * d + {i}]"


def _mma(role: Role, op: ir.Op) -> None:
    left, _, _, accumulate = op.operands
    layout, acc, depth = role.layouts[op.result], mma_operands.accumulator(role, op), left.shape[1]
    if not ir.is_const(accumulate, True):
        role.for_each(layout.count, lambda i: f"if (!{role.scalar(accumulate)}) {acc}[{i}] = 0;")
    width = math.prod(mode.size for mode in layout.registers if mode.axis == 1)
    k = role.names.fresh("depth")
    role.line(f"#pragma unroll {_MAX_UNROLLED // VECTOR}")
    with role.out.braces(f"for (int {k} = 0; {k} < {depth}; {k} += {VECTOR})"):
        a, b = (
            _read(role, op, side, role.names.fresh(name), k) for side, name in enumerate(("left", "right"))
        )
        with role.each(VECTOR, index="d"):
            role.for_each(
                layout.count,
                lambda i: f"{acc}[{i}] = fmaf({a(f'({i} / {width})')}, {b(f'({i} % {width})')}, {acc}[{i}]);",
            )


def _mma_wait(role: Role, op: ir.Op) -> None:
    """These MMAs are over when they return. What is left is to give a loop's sums new registers.

    A vector store would tie each sum to the register bank that its factor from a vector load has too.
    """
    ops = role.op.ops_beside(op)
    before = ops[ops.index(op) - 1]
    for value in (x for x in before.results if before.name == "for" and x in role.accumulators):
        role.for_each(role.layouts[value].count, partial("{}[{}] += 0.0f;".format, role.arrays[value]))


RULES: dict[str, Rule] = {"mma": _mma, "mma_wait": _mma_wait}
