"""Loads that take their elements out of the aligned vectors around them; see `plan.Window`.

No vector reaches outside the tensor's row. Where one would, the elements are loaded one by one.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.backends import remaps
from tilewright.backends.cuda.role import Role
from tilewright.backends.expressions import bare, guarded, total
from tilewright.backends.simt.memory import Access, declare_words
from tilewright.passes.layout.plan import Window


def load(role: Role, access: Access, window: Window) -> None:
    if (offset := window.offsets[access.op]) is None:
        _shifted_at_run_time(role, access, window)
        return
    leader, pieces = next(iter(window.offsets)), _pieces(window, access.per_word)
    first, length = pieces[0][0], sum(pieces[-1]) - pieces[0][0]
    if access.op is leader:
        role.windows[leader] = _load_vectors(role, access, window, pieces)
    name, conditions = role.windows[leader]

    def element(i: str) -> str:
        place = f"{i} / {window.width} * {length} + {i} % {window.width} * {window.step} + {offset - first}"
        return f"unpack<{access.type}>({name}, {place})"

    if not conditions:
        role.readers[access.op.result] = element
        return
    own, count = declare_words(access), access.layout.count
    with role.only_if(*conditions):
        role.for_each(count, lambda i: f"pack({own}, {i}, {element(i)});")
    with role.out.braces("else"):
        role.for_each(count, lambda i: access.guarded(i, f"pack({own}, {i}, *{access.pointer(i)});"))


def _pieces(window: Window, per_word: int) -> list[tuple[int, int]]:
    """The offset and length of the least aligned part of each vector that has all that is needed of it."""
    width = window.width
    needed = {x + j * window.step for x in window.offsets.values() if x is not None for j in range(width)}
    pieces = []
    for vector in sorted({x // width for x in needed}):
        inside, length = [x for x in needed if x // width == vector], per_word
        while min(inside) // length != max(inside) // length:
            length *= 2
        pieces.append((min(inside) // length * length, length))
    return pieces


def _ends(view: ir.View, base: int) -> list[ir.Value]:
    return list(dict.fromkeys([view.sizes[base], *(fence.high for fence in view.remap.fences_on(base))]))


def _load_vectors(
    role: Role, access: Access, window: Window, pieces: list[tuple[int, int]]
) -> tuple[str, list[str]]:
    """Gives the array of words, and the conditions under which it is filled."""
    view, width, per_word, offset = access.view, window.width, access.per_word, window.offsets[access.op] or 0
    base, extent = view.axes[window.axis].base or 0, view.extents[window.axis]
    first, end = pieces[0][0], sum(pieces[-1])
    conditions = [f"{role.scalar(extent)} % {width} == 0"] * bool(extent.facts.multiple % width)
    # An upper bound on the index past the last vector, given that other axes do not move along the row.
    others = sum(
        max(x.step, 0) * (size - 1)
        for i, (x, size) in enumerate(zip(view.axes, view.shape, strict=True))
        if x.base == base and i != window.axis
    )
    reach = f"(i64){role.scalar(view.starts[base])} + {end - offset + others}"
    reach += f" + {window.step} * ({role.scalar(extent)} - {width})" * (window.step > 0)
    conditions += [
        f"({role.scalar(x)} % {width} == 0 || {reach} <= {role.scalar(x)})"
        for x in _ends(view, base)
        if x.facts.multiple % width
    ]
    name, words = role.names.fresh(f"{view.base.name}_window"), (end - first) // per_word
    role.line(f"u32 {name}[{access.layout.count // width * words}] = {{}};")
    with role.only_if(*conditions), role.each(access.layout.count, width) as i:
        for start, length in pieces:
            indices = access.base_indices(i)
            indices[base] = total([indices[base], str(start - offset)])
            inside = role.within(access.layout, view.extents, i)
            inside += remaps.within(view.remap.fences, indices, role.scalar)
            to = f"{name} + {i} / {width} * {words} + {(start - first) // per_word}"
            at = f"{access.pointer(i)} + {start - offset}"
            role.line(guarded(inside, f"load_vector<{length // per_word}>({to}, {at});"))
    return name, conditions


def _shifted_at_run_time(role: Role, access: Access, window: Window) -> None:
    view, layout, width, per_word = access.view, access.layout, window.width, access.per_word
    base, name = view.axes[window.axis].base or 0, declare_words(access)
    starts = ["0", *(role.scalar(fence.low) for fence in view.remap.fences_on(base))]

    def is_inside(i: str) -> str:
        back = f"misalignment({bare(access.pointer(i))}) / {access.itemsize}"
        low = f"({access.base_indices(i)[base]} - {back})"
        conditions = role.within(layout, view.extents, total([i, str(width - 1)])) + access.unpadded(i)
        conditions += [f"{low} >= {x}" for x in dict.fromkeys(starts)]
        conditions += [f"{low} + {2 * width} <= {role.scalar(x)}" for x in _ends(view, base)]
        return " && ".join(conditions)

    pairs = role.names.fresh(f"{view.base.name}_window")
    role.line(f"u32 {pairs}[{2 * layout.count // per_word}] = {{}};")
    with role.each(layout.count, width) as i, role.only_if(is_inside(i)):
        role.line(f"load_around({pairs} + 2 * {i} / {per_word}, {bare(access.pointer(i))});")
    with role.each(layout.count, width) as i:
        arrays = f"{name} + {i} / {per_word}, {pairs} + 2 * {i} / {per_word}"
        role.line(f"shift_words({arrays}, misalignment({bare(access.pointer(i))}));")
        with (
            role.only_if(*role.within(layout, view.extents, i), f"!({is_inside(i)})"),
            role.each(width, index="j") as j,
        ):
            each = total([i, j])
            role.line(access.guarded(each, f"pack({name}, {each}, *{access.pointer(each)});"))
