"""Tiles and tensors, with NumPy's operators and methods. The work is done in the modules that they call."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias

from tilewright import ir
from tilewright.language.context import LARGEST_CAPACITY, current, fail

Operand: TypeAlias = "Array | bool | int | float"
Axes: TypeAlias = int | tuple[int, ...] | None

_LARGEST_TILE = 1 << 24  # far more than any target holds; it keeps a slip from filling the simulator's memory


def _operator(name: str, reflected: bool = False) -> Callable[[Array, Operand], Tile]:
    def method(self: Array, other: Operand) -> Tile:
        return arithmetic.binary(name, *((other, self) if reflected else (self, other)))

    return method


class Array:
    """What tiles and tensors have in common."""

    __array_ufunc__ = None

    @property
    def dtype(self) -> ir.DType:
        raise NotImplementedError

    @property
    def extents(self) -> tuple[ir.Value, ...]:
        raise NotImplementedError

    def copy(self) -> Tile:
        """The elements as they are now."""
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis; a run-time value unless the compiler knows it."""
        return tuple(map(scalar, self.extents))

    @property
    def ndim(self) -> int:
        return len(self.extents)

    @property
    def size(self) -> int:
        total = 1
        for length in self.shape:
            total = total * length
        return total

    @property
    def T(self) -> Any:
        return self.transpose()

    def transpose(self, *axes: int | Sequence[int]) -> Any:
        return shapes.transpose(self, _unpacked(axes) or None)

    def reshape(self, *shape: Any) -> Any:
        return reshaping.reshape(self, _unpacked(shape))

    def astype(self, dtype: ir.DType) -> Tile:
        return arithmetic.astype(self, dtype)

    def view(self, dtype: ir.DType) -> Tile:
        """The same bits as another type of the same width."""
        return arithmetic.bitcast(self, dtype)

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        return reductions.sum(self, axis, keepdims=keepdims)

    def prod(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        return reductions.prod(self, axis, keepdims=keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        return reductions.mean(self, axis, keepdims=keepdims)

    def var(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        return reductions.var(self, axis, keepdims=keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        return reductions.max(self, axis, keepdims=keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        return reductions.min(self, axis, keepdims=keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        return reductions.any(self, axis, keepdims=keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        return reductions.all(self, axis, keepdims=keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tile:
        return reductions.argmax(self, axis, keepdims=keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Tile:
        return reductions.argmin(self, axis, keepdims=keepdims)

    def cumsum(self, axis: int | None = None, *, reverse: bool = False) -> Tile:
        return scans.cumsum(self, axis, reverse=reverse)

    def cumprod(self, axis: int | None = None, *, reverse: bool = False) -> Tile:
        return scans.cumprod(self, axis, reverse=reverse)

    def cummax(self, axis: int | None = None, *, reverse: bool = False) -> Tile:
        return scans.cummax(self, axis, reverse=reverse)

    def cummin(self, axis: int | None = None, *, reverse: bool = False) -> Tile:
        return scans.cummin(self, axis, reverse=reverse)

    def flip(self, axis: Axes = None) -> Any:
        return shapes.flip(self, axis)

    def __getitem__(self, key: Any) -> Any:
        return indexing.get(self, key)

    def __matmul__(self, other: Array) -> Tile:
        return dot.matmul(self, other)

    def __neg__(self) -> Tile:
        return arithmetic.unary("neg", self)

    def __pos__(self) -> Tile:
        return self.copy()

    def __abs__(self) -> Tile:
        return arithmetic.unary("abs", self)

    def __invert__(self) -> Tile:
        return arithmetic.unary("not", self)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]

    def __bool__(self) -> bool:
        self._not_constant()

    def __index__(self) -> int:
        self._not_constant()

    def __float__(self) -> float:
        self._not_constant()

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._not_constant()

    def __len__(self) -> int:
        return constant_int(self.shape[0], "the length of this array")

    def __iter__(self) -> Iterator[Any]:
        if not self.ndim:
            fail("a scalar cannot be iterated over")
        return (self[i] for i in range(len(self)))

    def _not_constant(self) -> NoReturn:
        fail(
            f"this needs a compile-time constant, but got {describe(self)} that is known only at run time",
            hint="Keyword-only parameters are constants, and so is the variable of a loop over "
            "tw.unroll(range(n)). For maths on run-time values use the functions in tw.",
        )


class Tile(Array):
    """Numbers that the kernel holds: the result of arithmetic, or a run-time scalar.

    Each axis has a capacity, fixed at compile time, and an extent that says how much of it is in use.
    """

    def __init__(self, value: ir.Value, extents: Sequence[ir.Value] = (), weak: bool = False) -> None:
        self.value = value
        self._extents = tuple(extents)
        self.weak = weak  # a Python number: it takes the type of what it is combined with
        self.origin: ir.View | None = None  # the elements that indexing read this from
        self.stands_for_view = False  # NumPy would have a view here, so writing to it must not pass quietly

    @property
    def dtype(self) -> ir.DType:
        return self.value.dtype

    @property
    def extents(self) -> tuple[ir.Value, ...]:
        return tuple(map(ir.as_value, self._extents))

    def copy(self) -> Tile:
        return Tile(self.value, self._extents, self.weak)

    def __setitem__(self, key: Any, value: Operand) -> None:
        fail("tiles are values: only a tile that a plain name holds can have part of it replaced")

    def __repr__(self) -> str:
        return describe(self)


@dataclass(frozen=True)
class Dimension:
    """An axis of a tensor. Until it is read, an axis that was never cut to a tile has no capacity."""

    axis: ir.Axis
    extent: ir.Value
    capacity: int | None
    cut_length: ir.Value | None = None  # that a slice asked for, if the host knows it and not the start


@dataclass(frozen=True, eq=False)
class Tensor(Array):
    """An array in memory, or a view of part of one. Arithmetic reads it; assigning to an index writes it."""

    base: ir.Value
    starts: tuple[ir.Value, ...]
    dimensions: tuple[Dimension, ...]
    is_indexed: bool = False  # the author picked it out, if only with colons
    remap: ir.Remap = field(default_factory=ir.Remap)

    @staticmethod
    def _of(base: ir.Value) -> Tensor:
        sizes = ir.sizes_of(base)
        dimensions = tuple(Dimension(ir.Axis(i), size, None) for i, size in enumerate(sizes))
        return Tensor(base, (ir.Const(0),) * len(sizes), dimensions)

    @property
    def dtype(self) -> ir.DType:
        return self.base.dtype

    @property
    def extents(self) -> tuple[ir.Value, ...]:
        return tuple(ir.as_value(d.extent) for d in self.dimensions)

    def copy(self) -> Tile:
        return indexing.read(view_of(self))

    def __setitem__(self, key: Any, value: Operand) -> None:
        indexing.write(indexing.locate(self, key), value)

    def __repr__(self) -> str:
        return describe(self)


def view_of(tensor: Tensor) -> ir.View:
    """The tensor as a view in which every axis has a capacity."""
    dimensions = tensor.dimensions
    shape = tuple(d.capacity or _capacity(d, tensor) for d in dimensions)
    check_size(shape)
    extents = tuple(  # clamped only so that the facts show the bound
        extent if extent.facts.high <= size else current().b.extent(0, extent, size)
        for extent, size in zip(tensor.extents, shape, strict=True)
    )
    return ir.View(
        tensor.base, tensor.starts, tuple(d.axis for d in dimensions), shape, extents, tensor.remap
    )


def _capacity(dimension: Dimension, tensor: Tensor) -> int:
    """Room for an axis that was never cut to a tile: its length, its slice's, or else the whole array's."""
    context, extent, (axis, step) = current(), ir.as_value(dimension.extent), dimension.axis
    if not extent.host and extent.facts.high > LARGEST_CAPACITY and axis is not None and not tensor.remap:
        b, size, length = context.b, ir.sizes_of(tensor.base)[axis], dimension.cut_length
        if length and context.decide(b.apply("and", b.apply("gt", length, 0), b.apply("le", length, size))):
            return context.specialise(length)
        if context.decide(b.apply("le", size, LARGEST_CAPACITY)):
            return max(-(-context.specialise(size) // abs(step)), 1)
    return context.capacity(extent)


def check_size(shape: ir.Shape) -> None:
    if math.prod(shape) > _LARGEST_TILE and not current().open_sizes.is_probing:
        fail(
            f"a tile of {' x '.join(f'{n:,}' for n in shape)} elements is too large",
            hint="Cut its axes with tw.parallel or tw.tiles.",
        )


def is_view(x: object) -> bool:
    """Whether NumPy would have a view of a tensor here."""
    return isinstance(x, Tensor) or (isinstance(x, Tile) and x.stands_for_view)


def scalar(value: ir.Value) -> Any:
    """A Python number for a constant, and its stand-in for a run-time value."""
    value = ir.as_value(value)
    return value.value if isinstance(value, ir.Const) else Tile(value, weak=True)


def as_tile(x: object) -> Tile:
    if isinstance(x, Array):
        return x.copy()
    if isinstance(x, bool):
        return Tile(ir.Const(x, ir.dtypes.bool_), weak=True)
    if isinstance(x, float):
        return Tile(ir.Const(float(x), ir.dtypes.float64), weak=True)
    if isinstance(x, int):
        if not -(1 << 63) <= x < 1 << 64:
            fail(f"{x} does not fit in 64 bits")
        return Tile(ir.Const(int(x), ir.dtypes.int64 if x < 1 << 63 else ir.dtypes.uint64), weak=True)
    is_span = type(x).__name__ == "Span"
    hint = "Use .indices() or .start. To shift a span m, slice: x[m.start + 1 : m.stop + 1]."
    fail(f"expected a tile or a number, not {describe(x)}", hint=hint * is_span)


def as_index(x: object, what: str) -> ir.Value:
    """An integer scalar, as int64."""
    is_integer = isinstance(x, int) or (isinstance(x, Array) and not x.ndim and not x.dtype.is_float)
    if not is_integer:
        is_float = isinstance(x, float) or (isinstance(x, Array) and not x.ndim)
        fail(f"{what} must be an integer, not {describe(x)}", hint="Divide with //, or use int()." * is_float)
    return current().b.cast(as_tile(x).value, ir.dtypes.int64)


def constant_int(x: object, what: str, least: int | None = None) -> int:
    """An integer that the compiler needs. The kernel is specialised on one that its arguments give."""
    value = ir.as_value(as_index(x, what))
    if not value.host:
        fail(f"{what} must be known before launch, but this one is computed by the kernel")
    number = current().specialise(value)
    if least is not None and number < least:
        fail(f"{what} must be at least {least}, not {number}")
    return number


def normal_axis(axis: object, rank: int) -> int:
    if isinstance(axis, Array) and axis.ndim:
        fail(
            f"an axis must be an integer, not {describe(axis)}",
            hint="tw.maximum and tw.minimum take two arrays; tw.concatenate and tw.stack take a list.",
        )
    number = constant_int(axis, "an axis")
    if not -rank <= number < rank:
        fail(f"axis {number} is out of bounds for an array of {rank} dimensions")
    return number % rank


def normal_axes(axis: Axes, rank: int) -> list[int]:
    given = range(rank) if axis is None else axis if isinstance(axis, tuple | list) else [axis]
    axes = [normal_axis(a, rank) for a in given]
    if len(set(axes)) < len(axes):
        fail(f"the axes {axis} name one twice")
    return sorted(axes, reverse=True)


def describe(x: object) -> str:
    if isinstance(x, Tile):
        shape = ir.format_shape(x.value.shape)
        return f"a {shape}{'-element' * (x.ndim == 1)} {x.dtype} tile" if shape else f"a scalar ({x.dtype})"
    if isinstance(x, Tensor):
        return f"a {x.ndim}-dimensional view of '{x.base.name}' ({x.dtype})"
    text = repr(x)
    is_readable = len(text) < 60 and "<" not in text and "\n" not in text
    return text if is_readable else f"a value of type {type(x).__name__}"


def _unpacked(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return (
        tuple(arguments[0]) if len(arguments) == 1 and isinstance(arguments[0], tuple | list) else arguments
    )


# Last, because these modules build tiles in their turn.
from tilewright.language import arithmetic, dot, indexing, reductions, reshaping, scans, shapes  # noqa: E402
