"""Cuts a tile's epilogues into strips of columns, and finds how many can wait in registers.

Between two steps of a loop over K, the tensor cores have one step's MMAs to go on with. So a strip must take
less time than that, and must not make the warpgroups wait for each other.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright import ir
from tilewright.ir.integers import ceil_div
from tilewright.ir.ops import FLOAT_UNARY, FLUSHING
from tilewright.passes.analysis import tma
from tilewright.passes.schedule.epilogue import Epilogue, compute, is_wide, part_of
from tilewright.passes.schedule.load_plan import LoadPlan
from tilewright.passes.schedule.loop_schedule import Schedule
from tilewright.passes.target import WARP

Parts = dict[tuple[ir.Value, int | None], ir.Value]  # a tile's strip at a column; with None, all of a value

_MIN_WIDTH = 16  # columns, which one `stmatrix` takes
_MAX_ELEMENTS = 16  # of a strip, for each thread; the arithmetic on more would spill
_STEP_PARTS = 6  # a warp's instructions for a strip may take one such part of a step's cycles
_BYTES_PER_CYCLE = 4096  # of rows x columns x bytes of K, on an SM's tensor cores
_FETCH_CYCLES = 2500  # for a subtile to come from memory, while all SMs ask at once
_MATHS_INSTRUCTIONS = 10


@dataclass(frozen=True, eq=False)
class Strips:
    epilogues: list[Epilogue]
    addends: dict[Epilogue, ir.Op]  # the load that TMA makes into the slot where the result then replaces it
    vectors: dict[ir.Op, ir.Value]  # loads of one row, and what of each waits in shared memory
    loads: list[ir.Op]  # the others, which threads make
    inputs: list[ir.Value]  # what the epilogues need of the tile's own values
    narrowed: list[ir.Op]  # the casts that make such an input, which then takes half the registers
    width: int
    first_held: int  # the column from which on strips run beside the MMAs
    is_heavy: bool  # its arithmetic takes much of a step, or waits for `loads`
    latency: int  # of a load, in steps

    @staticmethod
    def of(
        epilogues: list[Epilogue], loop: ir.Op, schedule: Schedule, known: set[ir.Value], spare: int
    ) -> Strips:
        """`known` values can be computed again, and a thread has `spare` registers for the others."""
        plan, (rows, columns) = schedule.plan, epilogues[0].store.operands[0].shape
        ops = [op for op in plan.loop.body.ops if any(op in epilogue.ops for epilogue in epilogues)]
        addends: dict[Epilogue, ir.Op] = {}
        for op, epilogue in ((op, x) for x in epilogues for op in x.loads):
            if op not in addends.values() and _suits_slot(op, epilogue):
                addends.setdefault(epilogue, op)
        loads = [op for op in ops if op.name == "load" and op not in addends.values()]
        vectors = {op: _as_used(op.result, plan, ops) for op in loads if op.result.shape[0] == 1}
        vectors = vectors if sum(x.type.nbytes for x in vectors.values()) <= schedule.free_bytes else {}
        loads = [op for op in loads if op not in vectors]
        narrowed = [op for op in ops if _narrows(op, plan) and op.operands[0].op not in ops]
        ops = [op for op in ops if op not in narrowed]
        read = [*(x for op in ops for x in op.operands), *(x.store.operands[1] for x in epilogues)]
        inputs = [
            x for x in dict.fromkeys(read) if x.block is plan.loop.body and x not in known and x.op not in ops
        ]

        dots, threads = [op for op in loop.walk() if op.name == "dot"], WARP * plan.warps
        cycles = max(sum(x.operands[0].type.nbytes * x.result.shape[1] for x in dots) // _BYTES_PER_CYCLE, 1)
        width = math.gcd(*(epilogue.subtile.shape[1] for epilogue in epilogues))
        instructions = sum(_instructions(op) for op in ops if op.result.shape[0] > 1) * rows / threads
        if plan.cores.split((rows, columns), plan.warps).column_groups == 1:
            widest = min(cycles / _STEP_PARTS / (instructions or 1), _MAX_ELEMENTS * threads / rows)
            while instructions and width > max(widest, _MIN_WIDTH):
                width //= 2

        def registers(values: list[ir.Value]) -> int:
            """For one strip. A thread holds a quarter of a row."""
            counts = [
                (x, width // 4 if x.shape[0] == 1 else rows * width // threads)
                for x in filter(is_wide, values)
            ]
            return sum(
                n // 2 if x.dtype.itemsize == 2 else n * ceil_div(x.dtype.itemsize, 4) for x, n in counts
            )

        held = max(spare - registers([op.result for op in loads]), 0) // max(registers(inputs), 1)
        first_held, latency = max(columns - held * width, 0), ceil_div(_FETCH_CYCLES, cycles)
        is_heavy = bool(loads) or instructions * threads / rows >= _MATHS_INSTRUCTIONS
        return Strips(
            epilogues, addends, vectors, loads, inputs, narrowed, width, first_held, is_heavy, latency
        )

    @property
    def columns(self) -> int:
        return self.epilogues[0].store.operands[0].shape[1]

    def held(self) -> Parts:
        """A new value for each part that outlives its tile's accumulator."""
        parts: Parts = {(x, None): ir.Value(x.type, x.facts) for x in self.inputs if not is_wide(x)}
        for start in range(self.first_held, self.columns, self.width):
            for x in filter(is_wide, self.inputs):
                parts[x, start] = ir.Value(ir.tile_type(x.dtype, (x.shape[0], self.width)), name="held")
        return parts

    def cut(self, tile: ir.Rewriter) -> Parts:
        """The inputs, from a rewriter that has the finished tile."""
        parts: Parts = {(x, None): tile[x] for x in self.inputs if not is_wide(x)}
        for start in range(0, self.columns, self.width):
            own = compute(tile, self.narrowed, start, self.width, {})
            attrs = {"detached": True} if start >= self.first_held else {}
            for x in filter(is_wide, self.inputs):
                parts[x, start] = part_of(tile, x, start, self.width, own, **attrs)
        return parts


def _suits_slot(load: ir.Op, epilogue: Epilogue) -> bool:
    source, result = (ir.View.of(op.operands[0]) for op in (load, epilogue.store))
    spec = tma.tensor_map_spec(source)
    is_alike = (source.shape, source.base.dtype) == (result.shape, result.base.dtype)
    return is_alike and isinstance(spec, tma.TensorMapSpec) and spec.inner == tma.unit_axis(result)


def _as_used(value: ir.Value, plan: LoadPlan, ops: list[ir.Op]) -> ir.Value:
    user, *others = plan.graph.users[value]
    return user.result if user.name == "cast" and user in ops and not others else value


def _narrows(op: ir.Op, plan: LoadPlan) -> bool:
    is_cast = op.name == "cast" and op.result.dtype.is_float and op.result.dtype.itemsize == 2
    return is_cast and plan.graph.users[op.operands[0]] == [op]


def _instructions(op: ir.Op) -> int:
    """Roughly, for one element."""
    is_maths = op.name in FLOAT_UNARY - FLUSHING or op.name in ("div", "pow", "native")
    return _MATHS_INSTRUCTIONS if is_maths else op.name not in ("abs", "neg", "broadcast", "load")
