"""`@` and `tw.matmul`, which become the IR's `dot`."""

from __future__ import annotations

from tilewright import ir
from tilewright.ir import dtypes
from tilewright.language import shapes
from tilewright.language.arrays import Array, Tile, as_tile
from tilewright.language.context import builder, current, fail
from tilewright.language.extents import lines_of, match, meet, trimmed
from tilewright.language.sizes import learn_row_alignment

_MAX_BATCHES = 16


def check_operands(a: ir.DType, b: ir.DType) -> None:
    both_float8 = a.is_float and b.is_float and a.itemsize == b.itemsize == 1
    if a is not b and not both_float8:
        fail(f"the operands of @ must have one dtype, not {a} and {b}", hint="Convert one with .astype(...).")
    if a is dtypes.bool_:
        fail("@ is not defined on booleans", hint="Convert them with .astype(...).")


def matmul(a: Array, b: Array, *, tf32: bool = False) -> Tile:
    """`a @ b`. Narrow floats accumulate in float32 and narrow integers in int32, and the result stays so.

    With `tf32`, float32 operands may be cut to 10 bits of mantissa and use the tensor cores.
    """
    left, right = as_tile(a), as_tile(b)
    if not left.ndim or not right.ndim:
        fail("@ does not take scalars", hint="Use * instead.")
    check_operands(left.dtype, right.dtype)
    inner = max(right.ndim - 2, 0)
    depth, extent = match(lines_of(left)[-1], lines_of(right)[inner], [left, right])
    left, right = _with_line(left, left.ndim - 1, depth, extent), _with_line(right, inner, depth, extent)
    dtype = dtypes.accumulator(left.dtype)
    if right.ndim == 1:
        return (left.astype(dtype) * right.astype(dtype)).sum(-1).astype(dtype)
    if left.ndim == 1:
        return (as_tile(left[:, None]).astype(dtype) * right.astype(dtype)).sum(-2).astype(dtype)
    if left.ndim > 2 or right.ndim > 2:
        return _batched(left, right, tf32)
    for operand in (left, right):
        if source := _source_of(operand.value):
            learn_row_alignment(source)
    operands = [left.value, right.value, extent]
    type = ir.tile_type(dtype, (left.value.shape[0], right.value.shape[1]))
    value = builder().emit("dot", operands, type, tf32=bool(tf32) and left.dtype is dtypes.float32)
    return Tile(value, [left.extents[0], right.extents[1]])


def _source_of(x: ir.Value) -> ir.View | None:
    while op := x.made_by("transpose", "cast", "slice"):
        x = op.operands[0]
    return ir.View.of(load.operands[0]) if (load := x.made_by("load")) else None


def _with_line(tile: Tile, axis: int, capacity: int, extent: ir.Value) -> Tile:
    lines = [(capacity, extent) if i == axis else line for i, line in enumerate(lines_of(tile))]
    return Tile(trimmed(tile.value, tuple(size for size, _ in lines)), [length for _, length in lines])


def _batched(left: Tile, right: Tile, tf32: bool) -> Tile:
    """One dot for each index of the leading axis."""
    rank = max(left.ndim, right.ndim)
    count, extent = meet([lines_of(x)[0] for x in (left, right) if x.ndim == rank], [left, right])
    current().open_sizes.keep_single(count)
    if count > _MAX_BATCHES:
        fail(
            f"this is a batch of {count} products; a tile can hold {_MAX_BATCHES}",
            hint="Make the batch an axis of tw.parallel.",
        )

    def part(x: Tile, i: int) -> Tile:
        if x.ndim < rank:
            return x
        padded = Tile(x.value, [ir.Const(x.value.shape[0]), *x.extents[1:]])
        return as_tile(padded[i % x.value.shape[0]])

    stacked = shapes.stack([matmul(part(left, i), part(right, i), tf32=tf32) for i in range(count)])
    return Tile(stacked.value, [extent, *stacked.extents[1:]])
