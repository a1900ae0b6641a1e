"""Saves registers in a role that holds a large tile while its warps reduce, as a norm does.

Such a role mostly waits for memory, so its speed is set by how many blocks a multiprocessor has room for.
Left alone, the assembler keeps a narrow tile widened from its first use to its last, and makes every load
that a store needs before it stores anything. Each of those can double the registers.
"""

from __future__ import annotations

import math
from functools import partial

from tilewright import ir
from tilewright.backends.cuda import votes
from tilewright.backends.cuda.role import Role, Rule
from tilewright.backends.expressions import total
from tilewright.backends.simt import addresses, memory
from tilewright.ir.ops import ELEMENTWISE
from tilewright.passes.analysis.aliasing import groups_touched

_LARGE = 32  # elements in each thread
_AHEAD = 2  # pieces whose loads are under way while one is stored
_CHEAP = ("cast", "add", "sub", "mul", "fma")


def rules(role: Role) -> dict[ir.Op, Rule]:
    """For the operations that are to be written in another way than usual."""
    ops = list(role.op.body.walk())
    if role.checks_bounds or any(op.name == "mma" for op in ops):
        return {}
    held = _held_tiles(role, ops)
    if not held:
        return {}
    found = _staying_packed(role, ops, held)
    for store in (op for op in ops if op.name == "store"):
        found |= _in_pieces(role, store)
    return found


def _is_large(role: Role, x: ir.Value) -> bool:
    return x in role.layouts and role.layouts[x].count >= _LARGE


def _held_tiles(role: Role, ops: list[ir.Op]) -> dict[ir.Value, list[ir.Op]]:
    """The large tiles that outlive reductions between warps, and those reductions."""
    place = {op: i for i, op in enumerate(ops)}
    reductions = [op for op in ops if op.name == "reduce" and op in role.plan.placement.scratch]
    held = {}
    for x in (x for op in ops for x in op.results if _is_large(role, x)):
        last = max((place[user] for user in role.users[x]), default=0)
        # A loop's or a branch's result exists only after all that is inside it.
        first = max(place[op] for op in x.definition.walk())
        if outlived := [op for op in reductions if first < place[op] < last]:
            held[x] = outlived
    return held


def _staying_packed(role: Role, ops: list[ir.Op], held: dict[ir.Value, list[ir.Op]]) -> dict[ir.Op, Rule]:
    """What is cheaply made of a narrow load is made again at each use, if nothing else is held."""
    sources: dict[ir.Value, ir.Value] = {}
    for op in (op for op in ops if op.name in ("load", *_CHEAP) and _is_large(role, op.result)):
        large = [x for x in op.operands if _is_large(role, x)]
        if op.name == "load" and op.result.dtype.is_narrow_float:
            sources[op.result] = op.result
        elif op.name != "load" and len(large) == 1 and large[0] in sources:
            sources[op.result] = sources[large[0]]
    if not held.keys() <= sources.keys():
        return {}
    renewed: dict[ir.Op, dict[ir.Value, None]] = {}
    for x, reductions in held.items():
        for op in reductions:
            renewed.setdefault(op, {})[sources[x]] = None
    loads = {sources[x] for x in held}
    found: dict[ir.Op, Rule] = {op: partial(_reduce_and_renew, list(tiles)) for op, tiles in renewed.items()}
    return found | {x.definition: _at_each_use for x, load in sources.items() if load in loads - {x}}


def _at_each_use(role: Role, op: ir.Op) -> None:
    readers = [role.reader(x, role.layouts[op.result]) for x in op.operands]
    role.readers[op.result] = lambda i: role.expression(op, [read(i) for read in readers])


def _reduce_and_renew(tiles: list[ir.Value], role: Role, op: ir.Op) -> None:
    votes.RULES["reduce"](role, op)
    for x in (x for x in tiles if x in role.words):
        with role.each(role.layouts[x].count * x.dtype.itemsize // 4) as i:
            role.line(f"renew({role.words[x]}[{i}]);")


def _in_pieces(role: Role, store: ir.Op) -> dict[ir.Op, Rule]:
    """The loads just before a store, which only it needs, take turns with it."""
    value, layout = store.operands[1], role.layouts[store]
    if not _is_large(role, value) or not value.block or store not in value.block.ops:
        return {}
    changing = groups_touched([role.launch], written=True)

    def is_in_step(op: ir.Op) -> bool:
        """Whether the store reads each register of the result just where it stores its own."""
        x = op.result
        if x not in role.layouts or any(user is not store and user not in cut for user in role.users[x]):
            return False
        return layout.source_registers(role.layouts[x], x.shape) == list(range(layout.count))

    cut: list[ir.Op] = []
    for op in reversed(value.block.ops[: value.block.ops.index(store)]):
        if op.name == "load":
            if is_in_step(op) and _is_by_vectors(role, op) and not groups_touched([op]) & changing:
                cut.append(op)
        elif op.name in ELEMENTWISE:
            cut += [op] * (len(role.users[op.result]) == 1 and is_in_step(op))
        elif op.name not in ("view", "extent"):
            break
    loads = [op for op in reversed(cut) if op.name == "load"]
    if not loads or not _is_by_vectors(role, store):
        return {}
    pieces = _Pieces()
    return {op: pieces.put_off if op in loads else _at_each_use for op in cut} | {store: pieces.store}


def _is_by_vectors(role: Role, op: ir.Op) -> bool:
    view = ir.View.of(op.operands[0])
    if view.is_shared or view.is_gather:
        return False
    axis, width = addresses.vector(role, view, role.layouts[op])
    return width > 1 and view.extents[axis].facts.multiple % width == 0


class _Pieces:
    def __init__(self) -> None:
        self._loads: list[tuple[memory.Access, memory.Statements]] = []

    def put_off(self, role: Role, op: ir.Op) -> None:
        access = memory.Access(role, op)
        self._loads.append((access, memory.load_statements(access)))

    def store(self, role: Role, op: ir.Op) -> None:
        access = memory.Access(role, op)
        stores, count = [(access, memory.store_statements(access))], access.layout.count
        piece = math.lcm(*(x.width for x, _ in stores + self._loads))

        def write(accesses: list[tuple[memory.Access, memory.Statements]], first: str) -> None:
            for x, statements in accesses:
                for i in (total([first, str(j)]) for j in range(0, piece, x.width)):
                    role.line(x.guarded(i, statements.whole(i)))

        ahead = min(_AHEAD * piece, count)
        with role.only_if(*role.is_first_holder(access.layout)):
            with role.each(ahead, piece) as i:
                write(self._loads, i)
            with role.each(count, piece) as i:
                write(stores, i)
                with role.only_if(f"{i} + {ahead} < {count}"):
                    write(self._loads, total([i, str(ahead)]))
