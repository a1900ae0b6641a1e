"""Checks that IR is well formed at a level. A failure is a fault of the compiler, not of the kernel."""

from __future__ import annotations

import functools
import math
from typing import NoReturn

from tilewright.ir import dtypes
from tilewright.ir.errors import CompileError
from tilewright.ir.nodes import Block, Const, Kernel, Op, Value
from tilewright.ir.ops import BINARY, COMPARISONS, ELEMENTWISE, FMAS, OPS, UNARY, Level, OpInfo, Place
from tilewright.ir.rewrite import carried
from tilewright.ir.views import View

_PLACES = {"parallel": Place.PARALLEL, "launch": Place.LAUNCH, "role": Place.ROLE}
InFlight = dict[Value, int]  # the results of MMAs that may be running, and how many MMAs surely follow each


class MalformedIR(CompileError):
    pass


def verify(kernel: Kernel, level: Level = Level.PLAIN, *, mma_waits: bool = True) -> None:
    """Without `mma_waits`, the result of an MMA may be read early: the simulator tells an author of that."""
    _verify_block(kernel.body, set(), Place.HOST, level)
    if mma_waits and (early := unawaited_reads(kernel)):
        _refuse(early[0], "reads the result of an mma that no mma_wait has covered")


def _refuse(op: Op, complaint: str) -> NoReturn:
    raise MalformedIR(f"internal error: operation '{op.name}' {complaint}", op.location)


def _verify_block(block: Block, outer: set[Value], place: Place, level: Level) -> set[Value]:
    """Gives the values that are visible at the block's end."""
    visible = outer | set(block.args)
    for op in block.ops:
        info = OPS.get(op.name) or _refuse(op, "is unknown")
        if not info.since <= level <= info.until:
            _refuse(op, f"does not exist at the {level.name.lower()} level")
        if not _may_stand(op, info, place, level):
            _refuse(op, f"cannot stand in {str(place.name).lower()} code at the {level.name.lower()} level")
        if not all(isinstance(x, Const) or x in visible for x in op.operands):
            _refuse(op, "uses an unseen value")
        fewest, most = _arity(info.operands)
        if not fewest <= len(op.operands) <= most:
            _refuse(op, f"takes ({info.operands})")
        if op.attrs or info.attrs:
            _verify_attributes(op, info, level)
        if not _has_right_types(op):
            _refuse(op, f"has wrong types: {op.operands} -> {op.results}")
        for inner in op.blocks:
            seen = _verify_block(inner, visible, _PLACES.get(op.name, place), level)
            if not all(isinstance(x, Const) or x in seen for x in inner.yields):
                _refuse(op, "yields an unseen value")
        visible.update(op.results)
    return visible


def _may_stand(op: Op, info: OpInfo, place: Place, level: Level) -> bool:
    if place in info.places or Place.DEVICE not in info.places:
        return place in info.places
    is_arithmetic = info.effect == "pure" and all(x.is_scalar for x in (*op.operands, *op.results))
    return is_arithmetic or (place is Place.HOST and level is Level.PLAIN)


@functools.cache
def _arity(operands: str) -> tuple[int, float]:
    names = operands.replace(",", " ").split()
    return sum(name[0] not in "*[" for name in names), math.inf if "*" in operands else len(names)


def _verify_attributes(op: Op, info: OpInfo, level: Level) -> None:
    for name, given in op.attrs.items():
        option = info.options.get(name)
        values = option.values if option else info.attrs.get(name)
        if values is None:
            _refuse(op, f"has no attribute '{name}'")
        if option and level < option.since:
            _refuse(op, f"has no attribute '{name}' at the {level.name.lower()} level")
        if not (given in values if isinstance(values, frozenset) else isinstance(given, values)):
            _refuse(op, f"cannot have {name}={given!r}")
    for name in info.attrs.keys() - op.attrs.keys():
        _refuse(op, f"needs the attribute '{name}'")


def unawaited_reads(kernel: Kernel) -> list[Op]:
    """The operations that may read the result of an MMA while it is still running."""
    found: list[Op] = []
    for launch in (op for op in kernel.body.walk() if op.name == "launch"):
        for role in (op for op in launch.body.ops if op.name == "role"):
            _in_flight_after(role.body, {}, found)
    return found


def _in_flight_after(block: Block, state: InFlight, found: list[Op]) -> InFlight:
    for op in block.ops:
        if op.blocks:
            state = _in_flight_after_region(op, state, found)
            continue
        read = [x for i, x in enumerate(op.operands) if (op.name, i) != ("mma", 2)] if state else []
        if any(x in state for x in read):
            found.append(op)
        if op.name == "mma":
            state = {x: newer + 1 for x, newer in state.items()} | {op.result: 0}
        elif op.name == "mma_wait":
            state = {x: newer for x, newer in state.items() if newer < op.attrs["pending"]}
    return state


def _in_flight_after_region(op: Op, entry: InFlight, found: list[Op]) -> InFlight:
    def handed(state: InFlight, values: list[Value], to: list[Value]) -> InFlight:
        moved = {y: state[x] for x, y in zip(values[::-1], to[::-1], strict=False) if x in state}
        return {x: newer for x, newer in state.items() if x not in to} | moved

    def either(a: InFlight, b: InFlight) -> InFlight:
        return a | b | {x: min(a[x], b[x]) for x in a.keys() & b.keys()}

    if op.name == "if":
        ends = [handed(_in_flight_after(side, entry, found), side.yields, op.results) for side in op.blocks]
        return either(*ends)
    args = op.body.args[len(op.body.args) - len(op.results) :]
    state = handed(entry, op.operands, args)
    while True:
        again = either(state, handed(_in_flight_after(op.body, state, found), op.body.yields, args))
        if again == state:
            return handed(state, args, op.results)
        state = again


def _broadcasts(x: Value, shape: tuple[int, ...]) -> bool:
    same_rank = len(x.shape) == len(shape)
    return x.is_scalar or (same_rank and all(a in (1, b) for a, b in zip(x.shape, shape, strict=True)))


def _has_right_types(op: Op) -> bool:
    xs = op.operands
    if op.name in ELEMENTWISE:
        alike = (
            xs if op.name in UNARY | BINARY | COMPARISONS | FMAS else xs[1:] if op.name == "select" else []
        )
        result = [] if op.name in COMPARISONS else op.results
        return len({x.dtype for x in [*alike, *result]}) <= 1 and all(
            x.type.kind == "tile" and _broadcasts(x, op.result.shape) for x in xs
        )
    match op.name:
        case "if" | "for" | "while":
            head = dtypes.int64 if op.name == "for" else dtypes.bool_
            return xs[0].dtype is head and all(
                x.type == result.type for result, flows, arg in carried(op) for x in [*flows, arg or result]
            )
        case "view":
            view = View.of(op.result)
            return (
                len(view.extents) == len(view.shape)
                and len(xs) == 1 + len(view.sizes) + len(view.shape) + len(view.remap.operands)
                and len(view.axes) == len(view.shape)
                and all(x.dtype is dtypes.int64 and _broadcasts(x, view.shape) for x in xs[1:])
            )
        case "load":
            return (xs[0].dtype, xs[0].shape) == (op.result.dtype, op.result.shape)
        case "store" | "atomic" | "copy_in" | "copy_out":
            return xs[0].type.kind == "view" and (xs[0].dtype, xs[0].shape) == (xs[1].dtype, xs[1].shape)
        case "dot" | "mma":
            (m, k), (inner, n) = xs[0].shape, xs[1].shape
            k *= 2 if op.name == "mma" and xs[4:] else 1
            return k == inner and op.result.shape == (m, n) and xs[0].dtype.itemsize == xs[1].dtype.itemsize
        case "scan" | "fold":
            body, count = op.attrs["combine"].body, len(op.results)
            tiles, parts = xs[1 : 1 + count], [x.dtype for x in op.results]
            return (
                len({x.shape for x in tiles}) == 1
                and [x.dtype for x in tiles] == [x.dtype for x in body.yields] == parts
                and [x.dtype for x in body.args] == parts + [x.dtype for x in xs[1:]]
            )
        case "reshape" | "transpose":
            return xs[0].type.size == op.result.type.size
    return True
