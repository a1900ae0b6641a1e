"""Prefetches, for two patterns in which memory would stand idle.

An iteration that reads a tile, computes for long and writes one asks, in its costly loop, for the lines that
it will write and for those that the next will read. A loop that reads small tiles asks for a later round's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright import ir
from tilewright.backends.expressions import times, total

CHUNK = 64  # elements that are computed between two rounds of prefetches
LINE_BYTES = 64
_MAX_BYTES = 128 << 10  # a larger tile would leave the cache before its use
_MAX_LINES = 128  # of a tile that is fetched rounds ahead; more requests at once would only queue
_LEAD_BYTES = 8 << 10  # far enough to hide a walk of the page tables too
_MAX_ROUNDS = 32


@dataclass(frozen=True)
class Stream:
    view: ir.View
    is_written: bool
    advances: dict[ir.Value, int]  # what to add to these starts

    def prefetches(self, scalar: Callable[[ir.Value], str], index: Sequence[str]) -> list[str]:
        """Statements that fetch the chunk at `index`. They cannot fault, so bounds do not matter."""
        view, strides = self.view, [scalar(x) for x in ir.strides_of(self.view.base)]
        places = [[scalar(x), str(self.advances.get(x, 0))] for x in view.starts]
        for (base, step), i in zip(view.axes, index, strict=True):
            if base is not None:
                places[base].append(times(i, step))
        offset = total([times(f"(i64){total(x)}", stride) for x, stride in zip(places, strides, strict=True)])
        return [
            f"__builtin_prefetch({scalar(view.base)} + {offset} + {at}, {int(self.is_written)}, 2);"
            for at in range(0, CHUNK, LINE_BYTES // view.base.dtype.itemsize)
        ]


def streams_of(loop: ir.Op) -> list[Stream]:
    """The accesses of a `parallel` loop that walk along memory, at places that its variables alone give."""
    streams, variables = [], loop.body.args
    for op in loop.body.ops:
        if op.name not in ("load", "store") or not (view := ir.View.of(op.operands[0])).shape or view.remap:
            continue
        base, step = view.axes[-1]
        is_dense = (
            not view.is_shared and base is not None and ir.is_const(ir.strides_of(view.base)[base], step)
        )
        is_known = variables[-1] in view.starts and all(x.host or x in variables for x in view.starts)
        if is_dense and is_known and view.shape[-1] >= 4 * CHUNK and op.operands[0].type.nbytes <= _MAX_BYTES:
            advances = {variables[-1]: loop.attrs["steps"][-1]} if op.name == "load" else {}
            streams.append(Stream(view, op.name == "store", advances))
    return streams


def lead_of(load: ir.Op, loop: ir.Op, scalar: Callable[[ir.Value], str]) -> str | None:
    """If `loop` walks through an argument in small tiles: how many elements ahead of this one to fetch."""
    view = ir.View.of(load.operands[0])
    lines = math.prod(view.shape[:-1]) * -(-view.shape[-1] * view.base.dtype.itemsize // LINE_BYTES)
    is_argument = view.base.definition.attrs["index"] is not None  # workspace was written just now
    slopes = [_slope(x, loop) for x in view.starts]
    if not is_argument or lines > _MAX_LINES or None in slopes or not any(slopes):
        return None
    rounds = min(_LEAD_BYTES // (lines * LINE_BYTES), _MAX_ROUNDS)
    moving = zip(slopes, ir.strides_of(view.base), strict=True)
    per_step = total([f"(u64){scalar(stride)} * {slope * rounds}" for slope, stride in moving if slope])
    return f"{per_step} * {scalar(loop.operands[2])}"


def _slope(x: ir.Value, loop: ir.Op, depth: int = 4) -> int | None:
    """How much `x` grows with the loop's variable, if that is plainly a small constant."""
    if x is loop.body.args[0] or x.block is not loop.body:
        return int(x is loop.body.args[0])
    if not depth or not (op := x.made_by("add", "mul")):
        return None
    (a, b), (slope_a, slope_b) = op.operands, (_slope(y, loop, depth - 1) for y in op.operands)
    if slope_a is None or slope_b is None:
        return None
    if op.name == "add" or slope_a == slope_b == 0:
        return slope_a + slope_b
    factor = next((y.value for y in (a, b) if isinstance(y, ir.Const)), None)
    return (slope_a + slope_b) * int(factor) if factor is not None and abs(factor) <= 256 else None
