"""`bit_dot`, `packed_dot` and the other operations on packed bits."""

from __future__ import annotations

import numpy as np

from tilewright import ir
from tilewright.ir.functions import Function
from tilewright.sim.program import Rule, Tile, pure


def _bit_dot(op: ir.Op) -> Function:
    def bit_dot(a: Tile, b: Tile) -> Tile:
        shared = (a[..., None] & b[..., None, :, :]).view(np.uint32)
        counts: Tile = np.bitwise_count(shared).sum(-2, np.int32)
        return counts

    return bit_dot


def _bit_planes(op: ir.Op) -> Function:
    def bit_planes(x: Tile) -> Tile:
        bits = x[..., None, :] >> np.arange(op.result.shape[-1], dtype=np.int32)[:, None] & 1
        return np.ascontiguousarray(np.packbits(bits, -1, "little")).view("<i4")[..., 0]

    return bit_planes


def _packed_dot(op: ir.Op) -> Function:
    bits = op.attrs["bits"]
    j = np.arange(32 // bits, dtype=np.int32)[:, None]

    def packed_dot(a: Tile, b: Tile) -> Tile:
        numbers = b[:, None] >> j % 4 * 8 + j // 4 * bits & (1 << bits) - 1
        sums: Tile = a.astype(np.int32) @ numbers.reshape(a.shape[1], -1)
        return sums

    return packed_dot


RULES: dict[str, Rule] = {
    "bit_dot": pure(_bit_dot), "bit_planes": pure(_bit_planes), "packed_dot": pure(_packed_dot),
}  # fmt: skip
