"""Operations on scalars, and on tiles in registers."""

from __future__ import annotations

import math

from tilewright import ir
from tilewright.backends.expressions import bare, c_type, times, total
from tilewright.backends.simt.remat import compares_indices
from tilewright.backends.simt.role import Reader, Role, Rule
from tilewright.ir.ops import ELEMENTWISE, FLOAT_UNARY
from tilewright.passes.layout.queries import exchange_partner
from tilewright.passes.layout.register_layouts import Layout

_MAX_DEPTH = 48  # of one expression; writing and parsing it both recurse
_MAX_REPEATED_DEPTH = 6


def define_scalar(role: Role, value: ir.Value, text: str) -> None:
    role.line(f"const {c_type(value)} {role.names[value]} = {bare(text)};")


def _define(role: Role, op: ir.Op, element: Reader) -> None:
    """A tile with one reader, nearby, is computed inside that reader's loop and needs no array."""
    value, users = op.result, role.users[op.result]
    depth = 1 + max(role.depths.get(x, 0) for x in op.operands)
    # The square of a hardware exponential spells it twice, and the C++ compiler computes it once.
    reads = len(set(users) if op.name == "exp2_ftz" and depth <= _MAX_REPEATED_DEPTH else users)
    is_near = reads == 1 and value.block is not None and users[0] in value.block.ops
    if "remat" in op.attrs:
        role.readers[value] = element
    elif (
        is_near
        and depth < _MAX_DEPTH
        and (users[0].name in ("store", "reduce") or _is_fusing(users[0], value))
        and not _is_overlapped(op, users[0])
    ):
        role.readers[value], role.depths[value] = element, depth
    elif value in role.plan.packed:
        role.readers[value] = element
        word = role.word_reader(value, role.layouts[value])
        role.declare_pairs(value)
        role.assign_pairs(value, word)
    else:
        role.define(value, element)


def _is_overlapped(op: ir.Op, user: ir.Op) -> bool:
    """What stands between an MMA and its wait is meant to be computed while the MMA runs."""
    assert op.result.block is not None
    ops = op.result.block.ops
    return any(other.name == "mma_wait" for other in ops[ops.index(op) : ops.index(user)])


def _is_fusing(user: ir.Op, value: ir.Value) -> bool:
    if user.name == "mma":
        return user.operands[0] is value
    return user.name in ELEMENTWISE and user.result.shape == value.shape


def _elementwise(role: Role, op: ir.Op) -> None:
    if op.result.is_scalar:
        define_scalar(role, op.result, role.expression(op, [role.scalar(x) for x in op.operands]))
        return
    layout, rank = role.layouts[op.result], len(op.result.shape)
    readers = [role.reader(x, layout) for x in op.operands]
    held = [x for x in op.operands if x not in role.plan.rematerialized]
    is_choice = op.name == "select" and op.operands[0].is_tile
    chooses_maths = is_choice and any(_has_maths(role, x) for x in op.operands[1:])

    def element(i: str) -> str:
        texts = [read(i) for read in readers]
        if chooses_maths:  # with `?:`, each element would get a divergent branch around the function
            return f"choose<{c_type(op.result)}>({', '.join(texts)})"
        if compares_indices(op) and any(x in role.plan.rematerialized for x in op.operands):
            return role.remat.comparison(op, role.indices(layout, rank, i), texts, held)
        return role.expression(op, texts)

    _define(role, op, element)


def _has_maths(role: Role, x: ir.Value) -> bool:
    """Whether the expression that stands for a tile calls a maths function."""
    if x not in role.depths and x not in role.plan.rematerialized:
        return False
    return x.definition.name in FLOAT_UNARY or any(_has_maths(role, y) for y in x.definition.operands)


def _extent(role: Role, op: ir.Op) -> None:
    start, limit = op.operands
    is_small = ir.Facts(limit.facts.low - start.facts.high, limit.facts.high - start.facts.low).fits(
        ir.dtypes.int32
    )
    length = f"{'(i64)' * (not is_small)}{role.scalar(limit)} - {role.scalar(start)}"
    define_scalar(role, op.result, f"extent({length}, {op.attrs['capacity']})")


def _move(role: Role, op: ir.Op) -> None:
    """Reshapes, transposes and slices only rename registers."""
    value = op.result
    if value.is_scalar:
        define_scalar(role, value, role.readers[op.operands[0]]("0") if op.operands else f"{c_type(value)}()")
        return
    layout = role.layouts[value]
    if not op.operands or op.operands[0] in role.plan.rematerialized:
        role.define(value, lambda i: role.remat.element(value, role.indices(layout, len(value.shape), i)))
        return
    source = op.operands[0]
    read = role.readers[source]
    if op.name == "slice":
        register = role.renumbering(layout, role.layouts[source], source.shape, op.attrs["starts"])
        role.readers[value] = lambda i: read(register(i))
        if "detached" in op.attrs:
            role.define(value, role.detached(value))
    else:
        role.readers[value] = read


def _mask(role: Role, op: ir.Op) -> None:
    x, fill, *extents = op.operands
    layout = role.layouts[op.result]
    is_packed = op.result in role.plan.packed and fill == ir.constant(0, x.dtype)
    if is_packed:
        role.declare_pairs(op.result)
        role.assign_pairs(op.result, role.word_reader(x, layout))
    name = role.words[op.result] if is_packed else role.define(op.result, role.reader(x, layout))
    clipped = [None if ir.is_const(e, size) else e for e, size in zip(extents, x.shape, strict=True)]
    # Most tiles are whole, so one branch saves a test for each element.
    is_short = " || ".join(
        f"{role.scalar(e)} < {n}" for e, n in zip(clipped, x.shape, strict=True) if e is not None
    )

    def inside(register: str) -> str:
        return " && ".join(role.within(layout, clipped, register)) or "true"

    def clear(i: str) -> str:
        if is_packed:
            return f"{name}[{i} / 2] &= {i} % 2 ? 0xffffu : 0xffff0000u;"
        return f"{name}[{i}] = {role.scalar(fill)};"

    with role.only_if(is_short):
        role.for_each(layout.count, lambda i: f"if (!({inside(i)})) {clear(i)}")


def _exchange(role: Role, op: ir.Op) -> None:
    layout = role.layouts[op.result]
    read, partner = (
        role.reader(op.operands[0], layout),
        exchange_partner(layout, op.attrs["axis"], op.attrs["bit"]),
    )
    assert partner is not None
    if partner[0] == "register":
        role.readers[op.result] = lambda i: read(f"({i} ^ {partner[1]})")
    else:
        role.define(op.result, lambda i: f"shuffle({read(i)}, {partner[1]})")


def flat_index(role: Role, layout: Layout, shape: ir.Shape, register: str) -> str:
    indices = role.indices(layout, len(shape), register)
    return total([times(index, math.prod(shape[axis + 1 :])) for axis, index in enumerate(indices)])


RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(("iota", "undefined", "reshape", "transpose", "slice"), _move),
    "extent": _extent,
    "mask": _mask,
    "exchange": _exchange,
}
