"""What CUDA adds to loads and stores: matrix instructions and fences."""

from __future__ import annotations

import math
from collections.abc import Callable

from tilewright import ir
from tilewright.backends.cuda import shifted_loads
from tilewright.backends.cuda.role import Role, Rule
from tilewright.backends.expressions import bare, total
from tilewright.backends.simt import addresses, memory
from tilewright.backends.simt.memory import Access
from tilewright.backends.simt.role import along
from tilewright.passes.layout.register_layouts import Mode, split_at_warps

_AHEAD = 2  # pieces whose interleaved loads are under way while one is stored


def _matrix_rows(role: Role, access: Access) -> tuple[str, Callable[[str], str]] | None:
    """If 8x8 matrix instructions can do the access: whether they transpose, and each lane's address."""
    view, layout = access.view, access.layout
    rank = len(view.shape)
    if not view.is_shared or view.is_gather or access.itemsize != 2 or layout.count % 8 or role.plan.debug:
        return None
    if view.remap:
        return None
    (lanes, warps), shared = split_at_warps(layout), role.plan.shared[view.base]
    pair = layout.registers[0]
    if pair.axis is None or len(lanes) != 2 or (row := lanes[1].axis) is None:
        return None
    if (pair, lanes) != (Mode(2, pair.axis, 1), [Mode(4, pair.axis, 2), Mode(8, row, 1)]):
        return None
    if role.within(layout, view.extents, "i") or {view.axes[row], view.axes[pair.axis]} != {
        ir.Axis(shared.inner),
        ir.Axis(shared.outer),
    }:
        return None
    sums = [
        (layout.offset(i, rank), layout.offset(j, rank), layout.offset(i + j, rank))
        for i in range(0, layout.count, 8)
        for j in (2, 4, 6)
    ]
    is_additive = all(a + b == c for three in sums for a, b, c in zip(*three, strict=True))
    is_alone = sum(axis.base == shared.inner for axis in view.axes) == 1
    if (
        not (is_additive and is_alone)
        or shared.row_bytes % 16
        or view.starts[shared.inner].facts.multiple % 8
    ):
        return None
    is_transposed = view.axes[row].base == shared.inner
    across = pair.axis if is_transposed else row

    def address(i: str) -> str:
        indices = [
            total(
                [
                    along("warp", warps, a),
                    "lane % 8" if a == across else "0",
                    along("(lane / 8 * 2)", layout.registers, a),
                    along(i, layout.registers, a),
                ]
            )
            for a in range(rank)
        ]
        indices = [index if index[0] == "(" or index.isalnum() else f"({index})" for index in indices]
        base = addresses.base_indices(view, [role.scalar(x) for x in view.starts], indices)
        return role.shared_address(view.base, addresses.shared_offset(shared, base))

    return str(is_transposed).lower(), address


def _load(role: Role, op: ir.Op) -> None:
    access = Access(role, op)
    if "interleaved" in op.attrs:
        role.interleaved.append((access, memory.load_statements(access)))
    elif window := role.plan.windows.get(op):
        shifted_loads.load(role, access, window)
    elif op.result.is_tile and (matrices := _matrix_rows(role, access)):
        name, (transposed, address) = memory.declare_words(access), matrices
        role.for_each(
            access.layout.count, lambda i: f"ldmatrix<{transposed}>({name} + {i} / 2, {address(i)});", 8
        )
    else:
        memory.load(access)


def _store(role: Role, op: ir.Op) -> None:
    access = Access(role, op)
    if role.interleaved:
        _store_between_loads(role, access)
    elif role.plan.chip.is_hopper and role.blocks == 1 and (matrices := _matrix_rows(role, access)):
        (transposed, address), word = matrices, role.word_reader(op.operands[1], access.layout)

        def statement(i: str) -> str:
            words = ", ".join(bare(word(total([i, str(j)]))) for j in range(0, 8, 2))
            return f"stmatrix<{transposed}>({address(i)}, {words});"

        with role.only_if(*role.is_first_holder(access.layout)):
            role.for_each(access.layout.count, statement, 8)
    else:
        memory.store(access)


def _store_between_loads(role: Role, access: Access) -> None:
    loads, role.interleaved = role.interleaved, []
    stores, count = [(access, memory.store_statements(access))], access.layout.count
    piece = math.lcm(*(x.width for x, _ in stores + loads))

    def write(accesses: list[tuple[Access, memory.Statements]], first: str) -> None:
        for x, statements in accesses:
            for i in (total([first, str(j)]) for j in range(0, piece, x.width)):
                role.line(x.guarded(i, statements.whole(i)))

    ahead = min(_AHEAD * piece, count)
    with role.only_if(*role.is_first_holder(access.layout)):
        with role.each(ahead, piece) as i:
            write(loads, i)
        with role.each(count, piece) as i:
            write(stores, i)
            with role.only_if(f"{i} + {ahead} < {count}"):
                write(loads, total([i, str(ahead)]))


def _opaque(role: Role, op: ir.Op) -> None:
    if (x := op.operands[0]) in role.words:
        with role.each(role.layouts[x].count * x.dtype.itemsize // 4) as i:
            role.line(f"make_opaque({role.words[x]}[{i}]);")


def _proxy_fence(role: Role, op: ir.Op) -> None:
    role.line("fence_proxy_async_shared();" if op.attrs["shared_only"] else "fence_proxy_async();")


RULES: dict[str, Rule] = {
    "load": _load,
    "store": _store,
    "opaque": _opaque,
    "proxy_fence": _proxy_fence,
}
