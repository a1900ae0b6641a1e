"""Allocates shared memory for a launch's arrays. Scratch arrays that are never live at once share it."""

from __future__ import annotations

import itertools

from tilewright import ir
from tilewright.ir.integers import round_up
from tilewright.passes.layout.cluster_tiles import blocks_of, cluster_reductions
from tilewright.passes.layout.plan import LaunchPlan

EVENT_BYTES = 8
_SMALL_BYTES = 2048


def allocate_shared_memory(plan: LaunchPlan) -> None:
    launch, layouts, offsets = plan.launch, plan.shared, plan.offsets
    end = 0
    common = [op.result for op in launch.body.ops if op.name == "shared"]
    for array in sorted(common, key=lambda array: -layouts[array].alignment):
        offsets[array] = round_up(end, layouts[array].alignment)
        end = offsets[array] + layouts[array].nbytes
    for role in (op for op in launch.body.ops if op.name == "role"):
        base, lives = end, _lifetimes(role, plan.scratch)
        for array, (born, _) in lives.items():
            busy = [other for other in lives if other in offsets and lives[other][1] >= born]
            at = round_up(base, layouts[array].alignment)
            for other in sorted(busy, key=offsets.__getitem__):
                if at + layouts[array].nbytes > offsets[other]:
                    at = max(at, round_up(offsets[other] + layouts[other].nbytes, layouts[array].alignment))
            offsets[array], end = at, max(end, at + layouts[array].nbytes)
    for events in (op.result for op in launch.body.ops if op.name == "events"):
        offsets[events] = round_up(end, EVENT_BYTES)
        end = offsets[events] + EVENT_BYTES * events.type.size
    for reduction in cluster_reductions(launch, plan.scratch):
        offsets[reduction.result] = round_up(end, EVENT_BYTES)
        end = offsets[reduction.result] + EVENT_BYTES
    plan.shared_bytes = end


def _lifetimes(role: ir.Op, scratch: dict[ir.Op, ir.Value]) -> dict[ir.Value, tuple[int, int]]:
    """For each of the role's own arrays, when it is made and last used, counted in operations."""
    ops = list(role.body.walk())
    lives = {op.result: (i, i) for i, op in enumerate(ops) if op.name == "shared"}
    loops = [(i, i + sum(1 for _ in op.walk())) for i, op in enumerate(ops) if op.name in ("for", "while")]
    running: list[ir.Op] = []
    for i, op in enumerate(ops):
        # An MMA reads its operands until it is waited for.
        readers = running if op.name == "mma_wait" else [op]
        used = [view.definition.operands[0] for x in readers for view, _ in ir.accesses(x)] + [
            scratch.get(op)
        ]
        if op.name in ("mma", "mma_wait"):
            running = [*running, op] if op.name == "mma" else running[::-1][: op.attrs["pending"]][::-1]
        for array in (array for array in used if array is not None and array in lives):
            born, last = lives[array]
            # A use inside a loop that began after the array was made comes round again.
            lives[array] = born, max(last, i, *(stop for start, stop in loops if born < start < i < stop))
    # Reusing one reduction's array for the next would cost a barrier between them.
    reductions = [scratch[op] for op in ops if op in scratch and op.name == "reduce"]
    for array, following in itertools.pairwise(reductions):
        if array.type.nbytes <= _SMALL_BYTES:
            lives[array] = lives[array][0], len(ops) if blocks_of(role) > 1 else lives[following][1]
    # The same goes for small arrays of any other kind.
    small = [array for array in lives if array.type.nbytes <= _SMALL_BYTES]
    for array, following in itertools.pairwise(small):
        lives[array] = lives[array][0], max(lives[array][1], lives[following][0])
    return lives
