"""Saves registers in a role that holds a large tile while its warps reduce, as a norm does.

Such a role mostly waits for memory, so its speed is set by its occupancy. Left alone, `ptxas` keeps a narrow
tile widened from its first use to its last, and makes every load that a store needs before it stores
anything. Each of those can double the registers.
"""

from __future__ import annotations

from collections import Counter

from tilewright import ir
from tilewright.ir.ops import ELEMENTWISE
from tilewright.passes.analysis.aliasing import groups_touched
from tilewright.passes.layout import vectors
from tilewright.passes.layout.plan import LaunchPlan

_LARGE = 32  # elements in each thread
_CHEAP = ("cast", "add", "sub", "mul", "fma")
_MAX_OPS = 100  # that are put off together; they become one expression


def rematerialize_held_tiles(plan: LaunchPlan) -> None:
    if plan.debug or plan.early:  # what a kernel reads early must not be put off
        return
    for role in plan.roles:
        if not any(op.name == "mma" for op in role.walk()):
            _Role(role, plan).run()


class _Role:
    def __init__(self, role: ir.Op, plan: LaunchPlan) -> None:
        self._role, self._plan, self._layouts = role, plan, plan.layouts
        self._ops, self._users = list(role.body.walk()), ir.users_of(role.body)

    def run(self) -> None:
        if held := self._held_tiles():
            for store in (op for op in self._ops if op.name == "store"):
                self._interleave_loads(store)
            self._keep_packed(held)

    def _is_large(self, x: ir.Value) -> bool:
        return x in self._layouts and self._layouts[x].count >= _LARGE

    def _held_tiles(self) -> dict[ir.Value, list[ir.Op]]:
        """The large tiles that outlive reductions between warps, and those reductions."""
        place = {op: i for i, op in enumerate(self._ops)}
        reductions = [op for op in self._ops if op.name == "reduce" and op in self._plan.scratch]
        held = {}
        for x in (x for op in self._ops for x in op.results if self._is_large(x)):
            last = max((place[user] for user in self._users[x]), default=0)
            # A loop's or a branch's result exists only after all that is inside it.
            first = max(place[op] for op in x.definition.walk())
            if outlived := [op for op in reductions if first < place[op] < last]:
                held[x] = outlived
        return held

    def _keep_packed(self, held: dict[ir.Value, list[ir.Op]]) -> None:
        """What is cheaply made of a narrow load is made again at each use, if nothing else is held."""
        sources: dict[ir.Value, ir.Value] = {}
        for op in (op for op in self._ops if op.name in ("load", *_CHEAP) and self._is_large(op.result)):
            large = [x for x in op.operands if self._is_large(x)]
            if op.name == "load" and op.result.dtype.is_narrow_float:
                sources[op.result] = op.result
            elif op.name != "load" and len(large) == 1 and large[0] in sources:
                sources[op.result] = sources[large[0]]
        if not held.keys() <= sources.keys() or max(Counter(sources.values()).values()) > _MAX_OPS:
            return
        loads = {sources[x] for x in held}
        for x in (x for x, load in sources.items() if load in loads - {x}):
            x.definition.attrs["remat"] = True
        for reduction, load in reversed(dict.fromkeys((op, sources[x]) for x in held for op in held[x])):
            ops = self._role.ops_beside(reduction)
            ops.insert(ops.index(reduction) + 1, ir.Op("opaque", [load], location=reduction.location))

    def _interleave_loads(self, store: ir.Op) -> None:
        """The loads just before a store, which only it needs, take turns with it."""
        value, layout, users = store.operands[1], self._layouts[store], self._users
        if not self._is_large(value) or not value.block or store not in value.block.ops:
            return
        written = groups_touched([self._plan.launch], written=True)

        def is_in_step(op: ir.Op) -> bool:
            """Whether the store reads each register of the result just where it stores its own."""
            x = op.result
            if x not in self._layouts or any(user is not store and user not in fused for user in users[x]):
                return False
            return layout.source_registers(self._layouts[x], x.shape) == list(range(layout.count))

        fused: list[ir.Op] = []
        for op in reversed(value.block.ops[: value.block.ops.index(store)]):
            if op.name == "load":
                if is_in_step(op) and self._is_by_vectors(op) and not groups_touched([op]) & written:
                    fused.append(op)
            elif op.name in ELEMENTWISE:
                if len(users[op.result]) == 1 and is_in_step(op):
                    fused.append(op)
            elif op.name not in ("view", "extent"):
                break
        if len(fused) <= _MAX_OPS and any(op.name == "load" for op in fused) and self._is_by_vectors(store):
            for op in fused:
                op.attrs["interleaved" if op.name == "load" else "remat"] = True

    def _is_by_vectors(self, op: ir.Op) -> bool:
        view = ir.View.of(op.operands[0])
        if view.is_shared or view.is_gather:
            return False
        axis, width = vectors.vector(view, self._layouts[op], self._plan.shared, checks_bounds=False)
        return width > 1 and view.extents[axis].facts.multiple % width == 0
