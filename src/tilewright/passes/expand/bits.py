"""Dots of packed bits: their layouts on the binary tensor cores, and plain arithmetic for elsewhere."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from tilewright import ir
from tilewright.ir import dtypes
from tilewright.passes.layout.register_layouts import Layout, Mode
from tilewright.passes.target import Chip

BIT_OPS = ("bit_dot", "bit_planes")
ROWS, WORDS, COLUMNS = 16, 4, 8  # of one instruction


def expand_bits(kernel: ir.Kernel, chip: Chip) -> ir.Kernel:
    """Spells out the operations that the target, or their shapes, keep off the tensor cores."""
    has_binary_mma, has_packed_dot = chip.backend == "cuda", chip.backend == "cpu"
    expanded = {op for op in kernel.body.walk() if op.name in BIT_OPS and not (has_binary_mma and _suits(op))}
    expanded |= {op for op in kernel.body.walk() if op.name == "packed_dot" and not has_packed_dot}
    return ir.replace_ops(kernel, expanded, _expand)


def _suits(op: ir.Op) -> bool:
    shape = op.operands[0].shape
    if op.name == "bit_planes":
        return len(shape) > 1 and shape[-2] % WORDS == 0
    return shape[-2] % ROWS == shape[-1] % WORDS == op.result.shape[-1] % COLUMNS == 0


def layouts_of(op: ir.Op, warps: int) -> list[Layout]:
    """The layouts of the operands, and last of the result. Warps share out the leading axes, first first."""
    *batch, rows, columns = op.result.shape
    down, across = len(batch), len(batch) + 1
    spread, outer = _shared_out(batch, warps)
    by_word = Mode(WORDS, down, 1), Mode(8, across, 1), *spread
    if op.name == "bit_planes":
        rest = Mode(rows // WORDS, down, WORDS), *outer
        # A thread's four bytes come in an order that keeps pairs of an MMA's operand together.
        source = Layout(by_word, (Mode(2, across, 16), Mode(2, across, 8), *rest))
        return [source, Layout(by_word, (Mode(columns // 8, across, 8), *rest))]
    steps, strips, panels = op.operands[0].shape[-1] // WORDS, rows // ROWS, columns // COLUMNS
    # Any rows may stand for the instruction's. These load as vectors, and from a swizzle with no conflict.
    lanes = Mode(2, down, 2), Mode(2, down, 8), Mode(2, down, 4)
    pair, strip = Mode(2, down, 1), Mode(strips, down, ROWS)
    panel = Mode(panels, across, COLUMNS)
    return [
        Layout((Mode(WORDS, across, 1), *lanes, *spread), (pair, Mode(steps, across, WORDS), strip, *outer)),
        Layout(by_word, (Mode(steps, down, WORDS), panel, *outer)),
        Layout((Mode(4, across, 2), *lanes, *spread), (Mode(2, across, 1), pair, panel, strip, *outer)),
    ]


def _shared_out(batch: Sequence[int], warps: int) -> tuple[list[Mode], list[Mode]]:
    """The modes of the warp's number, and those of the registers, that cover the leading axes."""
    spread, outer = list[Mode](), list[Mode]()
    for axis, size in enumerate(batch):
        share = math.gcd(size, warps)
        spread.append(Mode(share, axis, 1))
        outer.insert(0, Mode(size // share, axis, share))
        warps //= share
    return [*spread, Mode(warps, None)], outer


def _expand(rewriter: ir.Rewriter, op: ir.Op) -> list[ir.Value]:
    rule = {"bit_dot": _dot, "packed_dot": _unpacked_dot, "bit_planes": _planes}[op.name]
    return [rule(rewriter.b, op, rewriter.all(op.operands))]


def _line(b: ir.Builder, x: ir.Value, axis: int, index: int) -> ir.Value:
    axes = range(-len(x.shape), 0)
    shape = tuple(1 if i == axis else x.shape[i] for i in axes)
    starts = tuple(index if i == axis else 0 for i in axes)
    return b.emit("slice", [x], ir.tile_type(x.dtype, shape), starts=starts)


def _dot(b: ir.Builder, op: ir.Op, operands: list[ir.Value]) -> ir.Value:
    left, right = operands
    counts = [
        b.apply("popcount", b.apply("and", _line(b, left, -1, w), _line(b, right, -2, w)))
        for w in range(left.shape[-1])
    ]
    return functools.reduce(functools.partial(b.apply, "add"), counts)


def _unpacked_dot(b: ir.Builder, op: ir.Op, operands: list[ir.Value]) -> ir.Value:
    (left, right), bits = operands, op.attrs["bits"]
    words, columns = right.shape
    field, byte = (b.cast(b.iota((1, 8 // bits, 4, 1), axis), dtypes.int32) for axis in (1, 2))
    width, eight, mask = (ir.Const(x, dtypes.int32) for x in (bits, 8, (1 << bits) - 1))
    place = b.apply("add", b.apply("mul", field, width), b.apply("mul", byte, eight))
    numbers = b.apply("and", b.apply("shr", b.reshape(right, (words, 1, 1, columns)), place), mask)
    unpacked = b.reshape(b.cast(numbers, dtypes.int8), (left.shape[1], columns))
    return b.emit("dot", [left, unpacked, left.shape[1]], op.result.type, tf32=False)


def _planes(b: ir.Builder, op: ir.Op, operands: list[ir.Value]) -> ir.Value:
    (x,), (*leading, count) = operands, op.result.shape
    lines = b.reshape(x, (math.prod(leading), 1, 32))
    plane, place = (b.cast(b.iota((1, count, 32), axis), dtypes.int32) for axis in (1, 2))
    bits = b.apply("shl", b.apply("and", b.apply("shr", lines, plane), ir.Const(1, dtypes.int32)), place)
    type = ir.tile_type(dtypes.int32, (*bits.shape[:2], 1))
    return b.reshape(b.emit("reduce", [bits, 32], type, kind="add", axis=2), (*leading, count))
