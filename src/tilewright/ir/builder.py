"""Builds IR. It folds constants, shares equal pure operations, and lifts scalar ones out of loops."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tilewright.ir import dtypes, facts, scalars
from tilewright.ir.dtypes import DType
from tilewright.ir.errors import Location
from tilewright.ir.facts import Facts
from tilewright.ir.nodes import (
    Block,
    Const,
    Number,
    Op,
    Shape,
    Type,
    Value,
    is_const,
    sources_first,
    tile_type,
)
from tilewright.ir.ops import COMPARISONS, ELEMENTWISE, MOVES, is_pure
from tilewright.ir.views import View

Operand = Value | int
INDEX = tile_type(dtypes.int64)

_RIGHT_IDENTITY = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1, "or": 0, "xor": 0, "shl": 0, "shr": 0}
_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor", "min", "max", "eq", "ne"})


def constant(number: Number, dtype: DType) -> Const:
    return Const(scalars.convert(number, dtype), dtype)


def as_value(operand: Operand) -> Value:
    """The operand as a value, and as a constant if its facts leave it one choice."""
    if not isinstance(operand, Value):
        return Const(operand)
    if operand.facts.low == operand.facts.high and operand.is_scalar and not isinstance(operand, Const):
        return constant(operand.facts.low, operand.dtype)
    return operand


class Builder:
    """Appends operations to the innermost open block. An operation is added after its blocks are built."""

    def __init__(self) -> None:
        self.root = Block()
        self.location: Location | None = None
        self._open: dict[Block, dict[Any, Op]] = {self.root: {}}

    @property
    def current(self) -> Block:
        return next(reversed(self._open))

    def is_visible(self, value: Value) -> bool:
        return value.block is None or value.block in self._open

    def is_inside(self, inner: Block | None, outer: Block | None) -> bool:
        """Of two open blocks, whether one is the other or stands in it."""
        blocks: list[Block | None] = [*self._open]
        return outer in blocks and inner in blocks[blocks.index(outer) :]

    @contextmanager
    def block(self, *args: Value) -> Iterator[Block]:
        """Opens a new block that takes `args`."""
        block = Block(list(args))
        for arg in args:
            arg.block = block
        with self.inside(block):
            yield block

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        self._open[block] = {}
        try:
            yield
        finally:
            del self._open[block]

    def add(
        self,
        name: str,
        operands: Sequence[Operand] = (),
        types: Sequence[Type] = (),
        blocks: Sequence[Block] = (),
        into: Block | None = None,
        /,
        **attrs: Any,
    ) -> Op:
        """Adds an operation as it is given."""
        op = Op(name, [as_value(x) for x in operands], [], attrs, list(blocks), self.location)
        into = into or self.current
        for type in types:
            result = Value(type)
            result.op, result.block = op, into
            op.results.append(result)
        if name == "if":
            for result, a, b in zip(op.results, blocks[0].yields, blocks[1].yields, strict=True):
                result.facts = a.facts.union(b.facts)
        into.ops.append(op)
        return op

    def emit(self, name: str, operands: Sequence[Operand], type: Type, /, **attrs: Any) -> Value:
        """The result of an operation, which is added only if no simpler or earlier value will do."""
        values = [as_value(x) for x in operands]
        if not is_pure(name):
            return self.add(name, values, [type], **attrs).result
        if (simpler := self._simplify(name, values, type, attrs)) is not None:
            return simpler
        known = _facts(name, values, type, attrs)
        is_scalar = type.kind == "tile" and not type.shape
        if is_scalar and known.low == known.high:
            return constant(known.low, type.dtype)
        key = (name, tuple(values), type, tuple(attrs.items()))
        for seen in self._open.values():
            if key in seen:
                return seen[key].result
        liftable = is_scalar and all(x.is_scalar for x in values) and name != "native"
        home = self._outermost(values) if liftable else self.current
        op = self._open[home][key] = self.add(name, values, [type], (), home, **attrs)
        op.result.facts = known
        op.result.host = liftable and all(x.host for x in values[name == "of_step" :])
        return op.result

    def apply(self, name: str, *operands: Operand) -> Value:
        """An elementwise operation whose result type follows from its operands."""
        values = [as_value(x) for x in operands]
        shapes = [x.shape for x in values if x.shape]
        shape = tuple(map(max, zip(*shapes, strict=True)))
        dtype = dtypes.bool_ if name in COMPARISONS else values[-1].dtype
        return self.emit(name, values, tile_type(dtype, shape))

    def cast(self, x: Value, dtype: DType) -> Value:
        if dtype.is_narrow_float and not x.host and _rounds_in_float32(x, dtype):
            x = self._float32_to_odd(x)
        return self.emit("cast", [x], tile_type(dtype, x.shape))

    def _float32_to_odd(self, x: Value) -> Value:
        """See `ir.rounding`. Magnitudes are in the order of their bits, so 1 less is a step towards 0."""
        x = self.cast(x, dtypes.int32) if x.dtype.is_integer and x.facts.fits(dtypes.int32) else x
        nearest = self.cast(x, dtypes.float32)
        if x.dtype.itemsize == 4:
            # Without its low byte it is exact in float32, and a large one keeps bits to spare.
            byte = constant(255, x.dtype)
            carry = self.apply("add", self.apply("and", x, byte), byte)
            odd = self.apply("xor", self.apply("or", self.apply("or", x, carry), byte), byte)
            is_large = self.apply("le", constant(2.0**24, dtypes.float32), self.apply("abs", nearest))
            return self.apply("select", is_large, self.cast(odd, dtypes.float32), nearest)
        back, zero = self.cast(nearest, x.dtype), constant(0, x.dtype)
        is_inexact = self.apply("ne", back, x)
        is_outward = self.apply("xor", self.apply("lt", x, zero), self.apply("lt", x, back))
        is_too_far = self.apply("and", is_inexact, is_outward)
        bits = self.emit("bitcast", [nearest], tile_type(dtypes.uint32, x.shape))
        truncated = self.apply("sub", bits, self.cast(is_too_far, dtypes.uint32))
        odd = self.apply("or", truncated, self.cast(is_inexact, dtypes.uint32))
        return self.emit("bitcast", [odd], nearest.type)

    def broadcast(self, x: Value, shape: Shape) -> Value:
        return self.emit("broadcast", [x], tile_type(x.dtype, shape))

    def reshape(self, x: Value, shape: Shape) -> Value:
        return self.emit("reshape" if x.shape else "broadcast", [x], tile_type(x.dtype, shape))

    def iota(self, shape: Shape, axis: int) -> Value:
        """Indices along `axis`, in a tile that broadcasts to `shape`."""
        line = tuple(size if i == axis else 1 for i, size in enumerate(shape))
        return self.emit("iota", [], tile_type(dtypes.int64, line), axis=axis)

    def extent(self, start: Operand, limit: Operand, capacity: int) -> Value:
        return self.emit("extent", [start, limit], INDEX, capacity=capacity)

    def ceil_div(self, a: Operand, b: Operand) -> Value:
        return self.apply("floordiv", self.apply("add", a, self.apply("sub", b, 1)), b)

    def difference(self, a: Value, b: Value) -> Value:
        """`a - b` for indices, with the terms that they share cancelled."""
        terms: dict[Value, int] = {}
        collect_terms(a, 1, terms)
        collect_terms(b, -1, terms)
        total: Value = Const(0)
        for term, factor in terms.items():
            total = self.apply("add", total, self.apply("mul", term, factor))
        return total

    def view(self, view: View) -> Value:
        type = Type("view", view.base.dtype, view.shape)
        operands = [view.base, *view.starts, *view.extents, *view.remap.operands]
        return self.emit("view", operands, type, axes=view.axes, **view.remap.attrs)

    def load(self, view: View) -> Value:
        return self.emit("load", [self.view(view)], tile_type(view.base.dtype, view.shape))

    def store(self, view: View, x: Value) -> None:
        self.add("store", [self.view(view), x])

    def shared(self, dtype: DType, shape: Shape, name: str, into: Block | None = None) -> Value:
        array = self.add(
            "shared", [], [Type("shared", dtype, shape)], (), into, swizzle=None, padding=0
        ).result
        array.name = name
        return array

    def scratch(self, dtype: DType, shape: Shape, name: str) -> Value:
        """A private array that tiles pass through, to give their elements other indices or other threads."""
        array = self.shared(dtype, shape, name)
        array.definition.attrs["scratch"] = True
        return array

    def loop_variable(self, start: Operand, stop: Operand, step: Operand, name: str = "") -> Value:
        """The first argument for the block of a loop over `range(start, stop, step)`."""
        return Value(INDEX, facts.induction(*(as_value(x).facts for x in (start, stop, step))), name)

    @contextmanager
    def loop(
        self, start: Operand, stop: Operand, step: Operand, name: str = "", **attrs: Any
    ) -> Iterator[Value]:
        """A `for` that carries nothing."""
        variable, location = self.loop_variable(start, stop, step, name), self.location
        with self.block(variable) as body:
            yield variable
        self.location = location
        self.add("for", [start, stop, step], [], [body], **attrs)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """An `if` with no else and no results."""
        with self.block() as then:
            yield
        self.add("if", [condition], [], [then, Block()])

    def _outermost(self, values: Sequence[Value]) -> Block:
        homes = {x.block for x in values}
        return next((block for block in reversed(self._open) if block in homes), self.root)

    def _simplify(self, name: str, xs: list[Value], type: Type, attrs: dict[str, Any]) -> Value | None:
        if name in ("cast", "bitcast", "broadcast", "reshape", "slice") and xs[0].type == type:
            return xs[0]
        if name == "mask" and all(map(is_const, xs[2:], type.shape)):
            return xs[0]
        if name in MOVES and (splat := xs[0].made_by("broadcast")) and splat.operands[0].is_scalar:
            return self.broadcast(splat.operands[0], type.shape)
        if name == "reshape" and (inner := xs[0].made_by("reshape")):
            return self.reshape(inner.operands[0], type.shape)
        if name == "extent" and (outer := xs[1].made_by("extent")):
            # A window inside a window keeps the outer limit, which is what TMA can clip at.
            start = xs[0].facts
            if start.low >= 0 and start.high + attrs["capacity"] <= outer.attrs["capacity"]:
                origin, limit = outer.operands
                return self.extent(self.apply("add", origin, xs[0]), limit, attrs["capacity"])
        if name not in ELEMENTWISE or name == "native":
            return None
        if not type.shape and all(isinstance(x, Const) for x in xs):
            numbers = [x.value for x in xs if isinstance(x, Const)]
            return Const(scalars.compute(name, numbers, xs[-1].dtype, type.dtype), type.dtype)
        same = _identity(name, xs)
        return None if same is None else self.broadcast(same, type.shape)


def _rounds_in_float32(x: Value, narrow: DType) -> bool:
    """Whether float32 would round `x`, within the range of the narrow float that it is to become."""
    if x.dtype.is_float:
        return x.dtype is dtypes.float64
    return narrow is dtypes.bfloat16 and max(-x.facts.low, x.facts.high) > 1 << 24


def _identity(name: str, xs: list[Value]) -> Value | None:
    """An operand or constant that the elementwise operation is equal to, if there is one."""
    if name == "select":
        if isinstance(xs[0], Const):
            return xs[1] if xs[0].value else xs[2]
        if xs[1].dtype is dtypes.bool_ and is_const(xs[1], True) and is_const(xs[2], False):
            return xs[0]
        return xs[1] if xs[1] == xs[2] else None
    if name == "sub" and is_positive_zero(xs[1]):
        return xs[0]
    if len(xs) != 2 or xs[0].dtype.is_float:
        return None
    if xs[0] == xs[1] and name in COMPARISONS:
        return Const(name in ("eq", "le", "ge"), dtypes.bool_)
    for a, b in [xs, xs[::-1]] if name in _COMMUTATIVE else [xs]:
        if name in _RIGHT_IDENTITY and is_const(b, _RIGHT_IDENTITY[name]):
            return a
        if name == "and" and a.dtype is dtypes.bool_ and is_const(b, True):
            return a
        if name == "or" and a.dtype is dtypes.bool_ and is_const(b, True):
            return b
        if name == "min" and (a == b or a.facts.high <= b.facts.low):
            return a
        if name == "max" and (a == b or a.facts.low >= b.facts.high):
            return a
        if name == "mod" and a.facts.low >= 0 and a.facts.high < b.facts.low:
            return a
    return None


def is_positive_zero(x: Value) -> bool:
    """Of floats. Subtracting it changes nothing, while adding it, or subtracting -0, turns -0 into 0."""
    x = splat.operands[0] if (splat := x.made_by("broadcast")) else x
    return isinstance(x, Const) and x.dtype.is_float and x.value == 0 and math.copysign(1, x.value) > 0


def _facts(name: str, xs: list[Value], type: Type, attrs: dict[str, Any]) -> Facts:
    if type.kind != "tile" or type.dtype.is_float:
        return Facts.of_type(type.dtype)
    if name == "extent":
        return facts.extent(xs[0].facts, xs[1].facts, attrs["capacity"])
    if name == "iota":
        return Facts(0, type.shape[attrs["axis"]] - 1)
    if name in MOVES:
        return xs[0].facts
    if name == "of_step":
        return functools.reduce(Facts.union, (x.facts for x in xs[1:]))
    if name in ELEMENTWISE and xs and not xs[-1].dtype.is_float:
        if name == "cast" and type.dtype is dtypes.bool_:
            return Facts(0, 1)
        return facts.infer(name, [x.facts for x in xs], type.dtype)
    return Facts.of_type(type.dtype)


def collect_terms(value: Value, factor: int, terms: dict[Value, int]) -> None:
    """Adds `factor * value` to a sum, kept as a factor for each of its terms."""
    sums: dict[Value, dict[Value, int]] = {}  # each once, however many others use it

    def add(x: Value, scale: int, into: dict[Value, int]) -> None:
        x = as_value(x)
        for term, count in ({Const(1): x.value} if isinstance(x, Const) else sums.get(x, {x: 1})).items():
            into[term] = into.get(term, 0) + scale * count

    for x in sources_first(value, lambda x: x in sums or not _summands(x)):
        sums[x] = {}
        for summand, scale in _summands(x):
            add(summand, scale, sums[x])
    add(value, factor, terms)


def _summands(value: Value) -> list[tuple[Value, int]]:
    """The operands, each with its factor, of a sum, a difference or a constant multiple."""
    if (op := as_value(value).made_by("add", "sub", "mul")) is None:
        return []
    a, b = op.operands
    if op.name != "mul":
        return [(a, 1), (b, 1 if op.name == "add" else -1)]
    return [(a, b.value)] if isinstance(b, Const) else [(b, a.value)] if isinstance(a, Const) else []
