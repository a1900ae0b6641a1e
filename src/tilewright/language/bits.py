"""Products of bits that are packed in 32-bit words."""

from __future__ import annotations

from tilewright import ir
from tilewright.ir import dtypes
from tilewright.language.arrays import Array, Tile, as_tile, describe
from tilewright.language.context import builder, fail
from tilewright.language.extents import agree, lines_of, masked, match, meet, trimmed, with_rank


def bit_matmul(a: Array, b: Array) -> Tile:
    """Like `a @ b` on 32-bit words, with `popcount(x & y)` for `x * y`. The result is int32."""
    left, right = as_tile(a), as_tile(b)
    for x in (left, right):
        if x.ndim < 2 or x.dtype not in (dtypes.int32, dtypes.uint32):
            fail(f"bit_matmul takes matrices of int32 or uint32, not {describe(x)}")
    rank, tiles = max(left.ndim, right.ndim), [left, right]
    left, right = (with_rank(x.view(dtypes.int32), rank) for x in tiles)
    (*ours, rows, words), (*theirs, depth, columns) = lines_of(left), lines_of(right)
    batch = [meet(pair, tiles) for pair in zip(ours, theirs, strict=True)]
    count, extent = match(words, depth, tiles)
    leading = [size for size, _ in batch]
    left = Tile(trimmed(left.value, (*leading, rows[0], count)), [*left.extents[:-1], extent])
    # Zeros past the last word count for nothing, whatever they meet.
    operands = [
        left.value if ir.is_const(extent, count) else masked(left),
        trimmed(right.value, (*leading, count, columns[0])),
    ]
    shape, extents = zip(*batch, rows, columns, strict=True)
    return Tile(builder().emit("bit_dot", operands, ir.tile_type(dtypes.int32, shape)), extents)


def packed_matmul(a: Array, b: Array, bits: int) -> Tile:
    """`a @ b` for an int8 `a`, and a `b` whose words each hold `32 // bits` unsigned numbers along K.

    Number j of a word is in its byte `j % 4`, from bit `j // 4 * bits` up. The result is int32.
    """
    left, right = as_tile(a), as_tile(b)
    if type(bits) is not int or bits not in (1, 2, 4):
        fail(f"packed_matmul takes numbers of 1, 2 or 4 bits, not {describe(bits)}")
    if left.ndim != 2 or left.dtype is not dtypes.int8:
        fail(f"packed_matmul first takes a matrix of int8, not {describe(left)}")
    if right.ndim != 2 or right.dtype not in (dtypes.int32, dtypes.uint32):
        fail(f"packed_matmul then takes a matrix of int32 or uint32, not {describe(right)}")
    (rows, (depth, length)), ((words, count), columns) = lines_of(left), lines_of(right)
    if depth != words * 32 // bits:
        fail(f"{words} words hold {words * 32 // bits} numbers of {bits} bits, and a has {depth} columns")
    agree(length, builder().apply("mul", count, ir.Const(32 // bits)))
    right = right.view(dtypes.int32)
    operands = [
        trimmed(left.value, (rows[0], depth)),
        trimmed(right.value if ir.is_const(count, words) else masked(right), (words, columns[0])),
    ]
    result = ir.tile_type(dtypes.int32, (rows[0], columns[0]))
    return Tile(builder().emit("packed_dot", operands, result, bits=bits), [rows[1], columns[1]])


def bit_planes(x: Array, bits: int = 8) -> Tile:
    """Turns a last axis of 32 integers into `bits` int32 words: bit j of word p is bit p of integer j."""
    tile = as_tile(x)
    if not isinstance(bits, int) or bits not in (8, 16, 24, 32):
        fail(f"bit_planes makes 8, 16, 24 or 32 planes, not {describe(bits)}")
    if not tile.dtype.is_integer or not tile.ndim or not ir.is_const(tile.extents[-1], 32):
        fail(f"bit_planes takes integers with a last axis of just 32, not {describe(tile)}")
    leading = tile.value.shape[:-1]
    source = trimmed(tile.astype(dtypes.int32).value, (*leading, 32))
    value = builder().emit("bit_planes", [source], ir.tile_type(dtypes.int32, (*leading, bits)))
    return Tile(value, [*tile.extents[:-1], ir.Const(bits)])
