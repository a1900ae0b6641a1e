"""The levels of a scan: one for each digit that a layout gives its axis, from the lowest up."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from tilewright import ir
from tilewright.ir.integers import round_up
from tilewright.passes.layout.register_layouts import Layout, Mode, split_at_warps, weighted

Kind = Literal["register", "lane", "warp"]


class Level(NamedTuple):
    """It combines the partial results that differ in one digit of a register's, lane's or warp's number."""

    kind: Kind
    mode: Mode
    weight: int  # of the digit


def levels_of(layout: Layout, axis: int) -> list[Level]:
    return sorted((x for x in digits_of(layout) if x.mode.axis == axis), key=lambda x: x.mode.stride)


def digits_of(layout: Layout) -> list[Level]:
    lanes, warps = split_at_warps(layout)
    groups: dict[Kind, list[Mode]] = {"lane": lanes, "warp": warps, "register": list(layout.registers)}
    return [Level(kind, mode, weight) for kind, modes in groups.items() for weight, mode in weighted(modes)]


def digits_left(layout: Layout, level: Level) -> list[Level]:
    """The digits that tell apart the partial results which reach a level."""
    axis, stride = level.mode.axis, level.mode.stride
    return [
        x
        for x in digits_of(layout)
        if x.mode.axis is not None and (x.mode.axis != axis or x.mode.stride >= stride)
    ]


def partial_offsets(op: ir.Op, layout: Layout) -> tuple[dict[tuple[Level, int], int], int]:
    """Where each level of warps keeps the partial results of each tile, and the bytes of all."""
    offsets, end = {}, 0
    for level in (x for x in levels_of(layout, op.attrs["axis"]) if x.kind == "warp"):
        count = math.prod(x.mode.size for x in digits_left(layout, level))
        for part, result in enumerate(op.results):
            offsets[level, part], end = end, round_up(end + count * result.dtype.itemsize, 16)
    return offsets, end
