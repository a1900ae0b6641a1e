"""Operations that make, rearrange and reduce tiles, and `dot`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright import ir
from tilewright.ir import dtypes, scalars
from tilewright.ir.functions import Function, numpy_function
from tilewright.sim.elementwise import on_arrays, poison
from tilewright.sim.program import Frame, Program, Rule, Step, Tile, pure


def _extent(op: ir.Op) -> Function:
    capacity = op.attrs["capacity"]
    return lambda start, limit: min(max(limit - start, 0), capacity)


def _undefined(op: ir.Op) -> Function:
    tile = poison(op.result.dtype, op.result.shape)
    return (lambda: tile) if op.result.shape else tile.item


def _iota(op: ir.Op) -> Function:
    tile = np.indices(op.result.shape, op.result.dtype.numpy)[op.attrs["axis"]]
    return lambda: tile


def _reshape(op: ir.Op) -> Function:
    shape, dtype = op.result.shape, op.result.dtype.numpy
    return (lambda x: np.asarray(x, dtype).reshape(shape)) if shape else (lambda x: np.asarray(x).item())


def _transpose(op: ir.Op) -> Function:
    order = op.attrs["order"]
    return lambda x: x.transpose(order)


def _slice(op: ir.Op) -> Function:
    box = tuple(slice(at, at + size) for at, size in zip(op.attrs["starts"], op.result.shape, strict=True))
    return lambda x: x[box]


def _exchange(op: ir.Op) -> Function:
    axis = op.attrs["axis"]
    partners = np.arange(op.result.shape[axis]) ^ op.attrs["bit"]
    return lambda x: np.take(x, partners, axis)


def _mask(op: ir.Op) -> Function:
    shape, dtype = op.result.shape, op.result.dtype.numpy

    def mask(x: Tile, fill: ir.Number, *extents: int) -> Tile:
        masked, box = np.full(shape, fill, dtype), tuple(map(slice, extents))
        masked[box] = x[box]
        return masked

    return mask


def _first(extent: int, axis: int) -> tuple[slice, ...]:
    return (slice(None),) * axis + (slice(extent),)


def _reduce(op: ir.Op) -> Function:
    kind, axis, dtype = op.attrs["kind"], op.attrs["axis"], op.result.dtype
    ufunc: Any = numpy_function(kind)
    options = {"dtype": dtype.numpy, "keepdims": True, "initial": scalars.identity(kind, dtype)}
    return lambda x, extent: ufunc.reduce(x[_first(extent, axis)], axis, **options)


def _combiner(combine: ir.Combine) -> Callable[[Sequence[Tile]], list[Tile]]:
    """The function on arrays of one shape, followed by its captures."""
    body = combine.body

    def call(arguments: Sequence[Tile]) -> list[Tile]:
        shape, values = arguments[0].shape, dict(zip(body.args, arguments, strict=True))

        def array(x: ir.Value) -> Tile:
            return np.broadcast_to(
                np.asarray(x.value if isinstance(x, ir.Const) else values[x], x.dtype.numpy), shape
            )

        for op in body.ops:
            values[op.result] = on_arrays(op, shape)(*map(array, op.operands))
        return [array(x) for x in body.yields]

    return call


def _scan(program: Program, op: ir.Op) -> Step:
    """In steps that double, as a GPU takes them, unless NumPy has the whole scan."""
    combine, axis, count = op.attrs["combine"], op.attrs["axis"], len(op.results)
    function, direction = _combiner(combine), -1 if op.attrs.get("reverse") else 1
    ufunc: Any = combine.kind and op.result.dtype.itemsize >= 4 and numpy_function(combine.kind)
    operands, write = program.reader(op.operands), program.writer(op.results)

    def step(frame: Frame) -> None:
        extent, *rest = operands(frame)
        lines = [np.moveaxis(x, axis, 0)[:extent][::direction] for x in rest[:count]]
        if ufunc:
            lines = [ufunc.accumulate(lines[0], 0, lines[0].dtype)]
        for gap in (1 << bit for bit in range(0 if ufunc else max(extent - 1, 0).bit_length())):
            combined = function([*(x[:-gap] for x in lines), *(x[gap:] for x in lines), *rest[count:]])
            lines = [np.concatenate([x[:gap], y]) for x, y in zip(lines, combined, strict=True)]
        results = [poison(x.dtype, x.shape) for x in op.results]
        for result, line in zip(results, lines, strict=True):
            np.moveaxis(result, axis, 0)[:extent] = line[-1:] if op.name == "fold" else line[::direction]
        write(frame, tuple(results))

    return step


def _sort(program: Program, op: ir.Op) -> Step:
    axis, descending = op.attrs["axis"], op.attrs["descending"]
    operands, write = program.reader(op.operands), program.writer(op.results)

    def step(frame: Frame) -> None:
        x, extent = operands(frame)
        used = _first(extent, axis)
        if descending:
            # Reversing before and after keeps equal elements in their order.
            order = extent - 1 - np.flip(np.argsort(np.flip(x[used], axis), axis, kind="stable"), axis)
        else:
            order = np.argsort(x[used], axis, kind="stable")
        values, indices = (poison(result.dtype, result.shape) for result in op.results)
        order = order[_first(values.shape[axis], axis)]
        values[used], indices[used] = np.take_along_axis(x, order, axis), order
        write(frame, (values, indices))

    return step


def _to_tf32(x: Tile) -> Tile:
    return (x.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


def multiplier(source: ir.DType, result: ir.DType, tf32: bool) -> Function:
    """`a @ b` for matrices of `source`, accumulated in `result`."""
    numpy = result.numpy
    if tf32 and source is dtypes.float32:
        return lambda a, b: (_to_tf32(a) @ _to_tf32(b)).astype(numpy, copy=False)
    if not source.is_float and source.itemsize <= 2:
        # NumPy has no fast integer GEMM, and float64 holds these sums exactly.
        return lambda a, b: (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(numpy)
    wide = (dtypes.float32 if result.is_narrow_float else result).numpy
    return lambda a, b: (a.astype(wide, copy=False) @ b.astype(wide, copy=False)).astype(numpy, copy=False)


def _dot(op: ir.Op) -> Function:
    multiply = multiplier(op.operands[0].dtype, op.result.dtype, op.attrs["tf32"])

    def dot(a: Tile, b: Tile, extent: int, acc: Tile | None = None) -> Any:
        product = multiply(a[:, :extent], b[:extent])
        return product if acc is None else acc + product

    return dot


RULES: dict[str, Rule] = {
    "extent": pure(_extent),
    "undefined": pure(_undefined),
    "iota": pure(_iota),
    "reshape": pure(_reshape),
    "transpose": pure(_transpose),
    "slice": pure(_slice),
    "exchange": pure(_exchange),
    "mask": pure(_mask),
    "reduce": pure(_reduce),
    "scan": _scan,
    "fold": _scan,
    "sort": _sort,
    "dot": pure(_dot),
}
