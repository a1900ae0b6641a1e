"""2:4 sparse MMAs, whose left operand keeps two of each four elements along K."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilewright import ir
from tilewright.ir import sparsity
from tilewright.sim.program import Tile
from tilewright.sim.tiles import multiplier


def sparse_multiplier(op: ir.Op) -> Callable[[Tile, Tile, Tile], Tile]:
    """The product of an `mma` that has positions, from its kept values, `b` and those positions."""
    (rows, kept), dtype = op.operands[0].shape, op.operands[0].dtype
    multiply: Callable[[Tile, Tile], Tile] = multiplier(dtype, op.result.dtype, tf32=False)
    groups_in_block = sparsity.BLOCK_DEPTH // 4
    row, group = np.indices((rows, kept // 2))
    word, shift = np.vectorize(sparsity.place_of)(
        row % sparsity.BLOCK_ROWS, group % groups_in_block, dtype.itemsize
    )
    at = row // sparsity.BLOCK_ROWS, group // groups_in_block * sparsity.LINE_WORDS + word

    def product(values: Tile, b: Tile, positions: Tile) -> Tile:
        codes = np.where(positions == 0, sparsity.FIRST_TWO, positions)[at] >> shift & 15
        first, second = codes & 3, codes >> 2
        if (first >= second).any():
            i, j = np.argwhere(first >= second)[0]
            raise ir.ExecutionError(
                f"the positions of row {i}, group {j} of this MMA are {first[i, j]} and {second[i, j]}; "
                "the first must be the lesser",
                op.location,
            )
        columns = np.stack([4 * group + first, 4 * group + second], -1).reshape(rows, kept)
        if not np.isfinite(b.astype(np.float32)).all():
            # An element that is not kept meets nothing, where a zero would turn an infinity into NaN.
            return np.vstack([multiply(values[i : i + 1], b[columns[i]]) for i in range(rows)])
        dense = np.zeros((rows, 2 * kept), values.dtype)
        np.put_along_axis(dense, columns, values, 1)
        return multiply(dense, b)

    return product
