"""Atomics: `atom`, vector reductions where the result is unused, and loops of compare-and-swap."""

from __future__ import annotations

import math

from tilewright import ir
from tilewright.backends.cuda.role import Role, Rule
from tilewright.backends.expressions import C_TYPES, bare, total
from tilewright.backends.simt import memory
from tilewright.backends.simt.memory import Access
from tilewright.passes.analysis.atomics import max_width, only_adds


def add(role: Role, dtype: ir.DType, at: str, element: str, count: int = 1) -> str:
    """The statement that adds `count` elements to a tensor. `element` is an expression in `j`.

    Several 16-bit elements come in pairs, so `j` then counts 32-bit words.
    """
    helpers = role.unit.helpers
    if dtype is ir.dtypes.float32:
        forms = ", ".join(helpers.vector_add(form, dtype, count) for form in ("red", "atom"))
        return f"add_floats<{count}, {forms}>({at}, [&](int j) {{ return {element}; }});"
    if count > 1:
        form = helpers.vector_add("red", dtype, count)
        return f"add_pairs<{count // 2}, {form}>({at}, [&](int j) {{ return {element}; }});"
    return f"{_update(role, 'add', dtype, at, element)};"


def _update(role: Role, kind: str, dtype: ir.DType, at: str, operand: str) -> str:
    type = C_TYPES[dtype]
    if kind in ("min", "max") and dtype.is_float:
        pick = "lesser" if kind == "min" else "greater"
        return f"atomic_update({at}, [&]({type} held) {{ return {pick}<{type}>(held, {operand}); }})"
    if kind == "add" and dtype is ir.dtypes.bfloat16 and not role.plan.chip.is_hopper:
        added = f"to_bf16(widen_bf16(held) + widen_bf16({operand}))"
        return f"atomic_update({at}, [&](bf16 held) {{ return {added}; }})"
    return f"bit_cast<{type}>({role.unit.helpers.atomic(kind, dtype)}({at}, bits_of({operand})))"


def _reduce(role: Role, access: Access) -> None:
    value, layout = access.op.operands[1], access.layout
    access.width = math.gcd(access.width, max_width(access.op, role.users, role.plan.chip))
    read = role.exact_reader(value, layout)

    def whole(i: str) -> str:
        step = access.per_word
        piece = role.word_reader(value, layout) if step > 1 else read
        element = bare(piece(total([i, "j" if step == 1 else f"{step} * j"])))
        return add(role, value.dtype, bare(access.pointer(i)), element, access.width)

    with role.only_if(*role.is_first_holder(layout)):
        access.run(whole, lambda i: add(role, value.dtype, bare(access.pointer(i)), bare(read(i))))


def _atomic(role: Role, op: ir.Op) -> None:
    access, kind, dtype = Access(role, op), op.attrs["kind"], op.result.dtype
    if only_adds(op, role.users):
        _reduce(role, access)
        return

    def update(at: str, operand: str, expected: str) -> str:
        if kind == "cas":
            word = f"(u{8 * dtype.itemsize} *)({at})"
            return f"bit_cast<{access.type}>(atomic_cas({word}, bits_of({expected}), bits_of({operand})))"
        if kind == "add" and dtype is ir.dtypes.float32 and not access.view.is_shared:
            return f"fetch_add_float<{role.unit.helpers.vector_add('atom', dtype, 1)}>({at}, {operand})"
        return _update(role, kind, dtype, at, operand)

    memory.atomic(access, update)


RULES: dict[str, Rule] = {"atomic": _atomic}
