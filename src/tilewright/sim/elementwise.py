"""Elementwise operations, on tiles and on scalars."""

from __future__ import annotations

import math
import operator

import numpy as np

from tilewright import ir
from tilewright.ir import dtypes, scalars
from tilewright.ir.functions import Function, numpy_function
from tilewright.ir.ops import COMPARISONS, ELEMENTWISE
from tilewright.ir.rounding import float32_to_odd
from tilewright.sim.program import Frame, Program, Rule, Step, Tile


def poison(dtype: ir.DType, shape: ir.Shape) -> Tile:
    """Elements that spoil any result they reach: NaN, or a large integer."""
    pattern = int.from_bytes(b"\x5a" * dtype.itemsize, "little")
    return np.full(shape, math.nan if dtype.is_float else pattern, dtype.numpy)


def converter(source: ir.DType, target: ir.DType) -> Function:
    """The `cast` operation on arrays."""
    numpy = target.numpy
    if target.is_float and target.itemsize == 1:
        top = scalars.convert(math.inf, target)
        return lambda x: np.clip(float32_to_odd(x), -top, top).astype(numpy)
    if source.is_float and target.is_integer:
        wide = dtypes.uint64 if target is dtypes.uint64 else dtypes.int64
        return lambda x: _truncate(x.astype(np.float64), wide).astype(numpy)
    if source.is_narrow_float or target.is_narrow_float:
        return lambda x: float32_to_odd(x).astype(numpy, copy=False)
    return lambda x: x.astype(numpy, copy=False)


def _truncate(x: Tile, dtype: ir.DType) -> Tile:
    low, high = dtype.bounds
    inside = np.where(np.isnan(x) | (x >= float(high)), 0, np.maximum(x, low)).astype(dtype.numpy)
    return np.where(x >= float(high), dtype.numpy.type(high), inside)


_LOGICAL = COMPARISONS | {"not", "and", "or", "xor"}


def arithmetic(name: str, source: ir.DType, result: ir.DType) -> Function:
    """A unary, binary or comparing operation on arrays of `source`."""
    function = numpy_function(name)
    if source.is_narrow_float:
        working = dtypes.float32
    elif source is dtypes.bool_ and name not in _LOGICAL:
        working = dtypes.int8
    elif name == "div" and not source.is_float:
        working = dtypes.float64
    else:
        return function
    wide, narrow = working.numpy, converter(working, result)
    return lambda *xs: narrow(function(*(x.astype(wide) for x in xs)))


def _native(op: ir.Op, shape: ir.Shape) -> Function:
    native, result = op.attrs["function"], op.result

    def call(*xs: Tile) -> Tile:
        returned = np.asarray(native.twin(*(np.broadcast_to(x, shape).copy() for x in xs)))
        source = dtypes.DTYPES.get(returned.dtype.name)
        if source is None or returned.shape not in ((), shape):
            raise ir.ExecutionError(
                f"the Python twin of {native.name} must return {result.type}, "
                f"not {returned.dtype}{list(returned.shape)}",
                op.location,
            )
        return np.broadcast_to(converter(source, result.dtype)(returned), shape)

    return call


def on_arrays(op: ir.Op, shape: ir.Shape) -> Function:
    numpy = op.result.dtype.numpy
    match op.name:
        case "native":
            return _native(op, shape)
        case "select":
            return np.where
        case "cast":
            return converter(op.operands[0].dtype, op.result.dtype)
        case "bitcast":
            return lambda x: x.view(numpy)
        case "broadcast":
            return lambda x: np.full(shape, x, numpy)
    return arithmetic(op.name, op.operands[0].dtype, op.result.dtype)


def _tile_step(program: Program, op: ir.Op) -> Step:
    function, result = on_arrays(op, op.result.shape), op.result
    out, shape, operands = program.slot(result), result.shape, program.reader(op.operands)
    numbers = [(i, x.dtype.numpy) for i, x in enumerate(op.operands) if x.is_scalar]

    def step(frame: Frame) -> None:
        xs = list(operands(frame))
        for i, dtype in numbers:
            xs[i] = np.array(xs[i], dtype)
        tile = function(*xs)
        if not shape:
            frame[out] = tile.item()
        else:
            frame[out] = tile if tile.shape == shape else np.broadcast_to(tile, shape)

    return step


# Index arithmetic is most of what a kernel executes, so it has a short way past `scalars.compute`.
_PYTHON: dict[str, Function] = {
    **{name: getattr(operator, name) for name in COMPARISONS | {"add", "sub", "mul", "floordiv", "mod"}},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor, "min": min, "max": max},
}


def _integer_step(program: Program, op: ir.Op) -> Step:
    function, dtype = _PYTHON[op.name], op.result.dtype
    out, left, right = program.slots([op.result, *op.operands])
    low, high = dtype.bounds

    def step(frame: Frame) -> None:
        try:
            number = function(frame[left], frame[right])
        except ZeroDivisionError:
            number = 0
        frame[out] = number if low <= number <= high else scalars.convert(number, dtype)

    return step


def _rule(program: Program, op: ir.Op) -> Step:
    if op.result.shape or op.name == "native":
        return _tile_step(program, op)
    name, source, result = op.name, op.operands[-1].dtype, op.result.dtype
    if name in _PYTHON and (source.is_integer or (source is dtypes.bool_ and name in _LOGICAL)):
        return _integer_step(program, op)
    if name == "select":
        return program.call(op, lambda condition, x, y: x if condition else y)
    return program.call(op, lambda *xs: scalars.compute(name, xs, source, result))


RULES: dict[str, Rule] = dict.fromkeys(ELEMENTWISE, _rule)
