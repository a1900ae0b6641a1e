"""Works out, for each register of a gather's result, which registers of which lanes may hold its element."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright import ir
from tilewright.ir.functions import numpy_function
from tilewright.ir.nodes import sources_first
from tilewright.ir.ops import BINARY, COMPARISONS
from tilewright.passes.layout.register_layouts import Layout, Mode, weighted
from tilewright.passes.target import WARP

Table = NDArray[Any]

# Past this many reads, shared memory and its barriers cost less than the shuffles and selects.
_READS_PER_REGISTER, _SPARE_READS = 2, 16


class Source(NamedTuple):
    """Where one register of the result comes from. Equal keys stand for equal values."""

    registers: tuple[int, ...]  # those of the operand that some thread needs, in order
    local: frozenset[int]  # those among them that each thread finds in itself
    lane_key: Hashable  # for the lane that holds the element
    choice_key: Hashable  # for the register that holds it, counted from the first of `registers`


Route = list[Source]


def find_route(gather: ir.Op, source: Layout, layout: Layout) -> Route | None:
    """None if some element lies in another warp, or if too many registers may hold one."""
    shape, indices, result = gather.operands[0].shape, gather.operands[1:], gather.result
    thread, register = np.ogrid[: layout.thread_count, : layout.count]
    place = [
        _along(thread, layout.threads, axis) + _along(register, layout.registers, axis)
        for axis in range(len(result.shape))
    ]
    is_used = np.ones((layout.thread_count, layout.count), bool)
    for at, size in zip(place, result.shape, strict=True):
        is_used &= at < size
    holder = sum(
        (thread // w % m.size * w for w, m in weighted(source.threads) if m.axis is None), 0 * is_used
    )
    held_in, unknown = 0 * is_used, list[int]()
    for axis, index in enumerate(indices):
        if shape[axis] == 1:
            continue
        if (known := _constant(index)) is None:
            unknown.append(axis)
            continue
        wanted = known[tuple(np.minimum(at, n - 1) for at, n in zip(place, known.shape, strict=False))]
        is_used &= (wanted >= 0) & (wanted < shape[axis])
        wanted = wanted.astype(np.uint32).astype(np.int64)  # as the emitted code sees it
        holder = holder + _number(wanted, source.threads, axis)
        held_in = held_in + _number(wanted, source.registers, axis)
    roaming = [(w, m) for w, m in weighted(source.threads) if m.axis in unknown]
    if any(w * m.size > WARP for w, m in roaming) or (is_used & (holder // WARP != thread // WARP)).any():
        return None
    choices = {0}
    for axis in unknown:
        choices = {
            a + int(b) for a in choices for b in _number(np.arange(shape[axis]), source.registers, axis)
        }

    route: Route = []
    for i in range(layout.count):
        used, lanes, held = is_used[:, i], holder[:, i], held_in[:, i]
        registers = tuple(sorted({int(r) + choice for r in np.unique(held[used]) for choice in choices}))
        remote = registers if roaming else held[used & (lanes != thread[:, 0])].tolist()
        local = {r for r in registers if not any(r - choice in remote for choice in choices)}
        offset = layout.offset(i, len(result.shape))
        # An index that is not known is the same for registers that differ only along its broadcast axes.
        unknowns = tuple(
            at for axis in unknown for at, n in zip(offset, indices[axis].shape, strict=False) if n > 1
        )
        route.append(
            Source(
                registers,
                frozenset() if roaming else frozenset(local),
                ((lanes % WARP).tobytes(), unknowns),
                ((held - min(registers, default=0)).tobytes(), unknowns),
            )
        )
    reads = sum(len(x.registers) for x in route)
    return route if reads <= _READS_PER_REGISTER * layout.count + _SPARE_READS else None


def _along(number: Table, modes: Sequence[Mode], axis: int) -> Table:
    """How far along an axis a thread's or register's number leads."""
    return sum((number // w % m.size * m.stride for w, m in weighted(modes) if m.axis == axis), 0 * number)


def _number(index: Table, modes: Sequence[Mode], axis: int) -> Table:
    """What an index along an axis adds to the number of the thread or register that holds the element."""
    return sum((index // m.stride % m.size * w for w, m in weighted(modes) if m.axis == axis), 0 * index)


def _constant(value: ir.Value) -> Table | None:
    """The elements of an integer or boolean tile that depends on nothing but its own indices."""
    found: dict[ir.Value, Table] = {}
    for x in sources_first(value, found.__contains__):
        if (elements := _evaluate(x, [found[y] for y in (x.op.operands if x.op else ())])) is None:
            return None
        found[x] = np.broadcast_to(elements, x.shape).astype(x.dtype.numpy)
    return found[value]


def _evaluate(x: ir.Value, operands: Sequence[Table]) -> Any:
    if x.dtype.is_float or x.type.kind != "tile":
        return None
    if isinstance(x, ir.Const):
        return x.value
    op = x.op or ir.Op("argument", [])
    match op.name:
        case "iota":
            return np.indices(x.shape)[op.attrs["axis"]]
        case "cast" | "broadcast":
            return operands[0]
        case "reshape":
            return operands[0].reshape(x.shape)
        case "transpose":
            return operands[0].transpose(op.attrs["order"])
        case "slice":
            return operands[0][
                tuple(slice(at, at + n) for at, n in zip(op.attrs["starts"], x.shape, strict=True))
            ]
        case "select":
            return np.where(*operands)
    if op.name not in BINARY | COMPARISONS | {"neg", "abs", "not"}:
        return None
    with np.errstate(all="ignore"):
        return numpy_function(op.name)(*operands)
