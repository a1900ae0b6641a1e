"""How a variable is carried where paths meet, as by a phi node: after a branch, and around a loop.

A form says which parts of a Python value are the same on every path, and which become IR values.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from tilewright import ir
from tilewright.frontend.messages import holds_run_time
from tilewright.ir import dtypes
from tilewright.language.arithmetic import result_type
from tilewright.language.arrays import Array, Dimension, Tensor, Tile, as_tile, describe, is_view, view_of
from tilewright.language.context import builder
from tilewright.language.extents import with_rank
from tilewright.language.loops import Span


@dataclass(frozen=True)
class Unusable:
    """What a name holds when reading it would be a mistake."""

    reason: str
    hint: str = ""


class _Absent:
    """What a name holds on a path that will never read it."""


ABSENT = _Absent()


def is_unset(value: Any) -> bool:
    return value is ABSENT or isinstance(value, Unusable)


class Form:
    def leaves(self, value: Any) -> list[ir.Value]:
        """The parts of `value` that are carried, converted to this form."""
        return []

    def rebuild(self, leaves: Iterator[ir.Value]) -> Any:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Fixed(Form):
    value: Any

    def rebuild(self, leaves: Iterator[ir.Value]) -> Any:
        return self.value

    def __eq__(self, other: object) -> bool:
        both_unusable = isinstance(other, Fixed) and {type(self.value), type(other.value)} == {Unusable}
        return both_unusable or (isinstance(other, Fixed) and _identical(self.value, other.value))


Indices = tuple[ir.Value | None, ...]  # None stands for one that differs between paths


def _common(columns: Sequence[Sequence[ir.Value]]) -> Indices:
    rows = zip(*columns, strict=True)
    return tuple(row[0] if len(set(row)) == 1 and builder().is_visible(row[0]) else None for row in rows)


def _varying(indices: Indices, actual: Sequence[ir.Value]) -> list[ir.Value]:
    return [value for fixed, value in zip(indices, actual, strict=True) if fixed is None]


def _filled(indices: Indices, leaves: Iterator[ir.Value], bounds: Sequence[int | None]) -> list[ir.Value]:
    values = []
    for fixed, bound in zip(indices, bounds, strict=True):
        values.append(fixed or next(leaves))
        if fixed is None and bound is not None:
            values[-1] = builder().extent(0, values[-1], bound)
    return values


@dataclass(frozen=True)
class TileForm(Form):
    type: ir.Type
    extents: Indices
    weak: bool
    stands_for_view: bool

    def leaves(self, value: Any) -> list[ir.Value]:
        b, shape = builder(), self.type.shape
        whole = [ir.Const(size) for size in shape]
        if value is ABSENT:
            zero = ir.constant(0, self.type.dtype)
            return [b.broadcast(zero, shape), *_varying(self.extents, whole)]
        tile = with_rank(as_tile(value), len(shape))
        extents = [
            e if n == m else ir.Const(m)
            for e, n, m in zip(tile.extents, tile.value.shape, shape, strict=False)
        ]
        converted = b.broadcast(b.cast(tile.value, self.type.dtype), shape)
        return [converted, *_varying(self.extents, extents or whole)]

    def rebuild(self, leaves: Iterator[ir.Value]) -> Tile:
        tile = Tile(next(leaves), _filled(self.extents, leaves, self.type.shape), self.weak)
        tile.stands_for_view = self.stands_for_view
        return tile


@dataclass(frozen=True)
class SpanForm(Form):
    capacity: int

    def leaves(self, value: Any) -> list[ir.Value]:
        return [ir.Const(0)] * 2 if value is ABSENT else [value.first, value.extent]

    def rebuild(self, leaves: Iterator[ir.Value]) -> Span:
        return Span(next(leaves), builder().extent(0, next(leaves), self.capacity), self.capacity)


@dataclass(frozen=True)
class ViewForm(Form):
    base: ir.Value
    axes: tuple[tuple[ir.Axis, int | None], ...]
    starts: Indices
    extents: Indices
    remap: ir.Remap

    def leaves(self, value: Any) -> list[ir.Value]:
        if value is ABSENT:
            return [ir.Const(0)] * (self.starts + self.extents).count(None)
        return _varying(self.starts + self.extents, value.starts + value.extents)

    def rebuild(self, leaves: Iterator[ir.Value]) -> Tensor:
        starts = _filled(self.starts, leaves, [None] * len(self.starts))
        extents = _filled(self.extents, leaves, [capacity for _, capacity in self.axes])
        pairs = zip(self.axes, extents, strict=True)
        dimensions = [Dimension(axis, e, n) for (axis, n), e in pairs]
        return Tensor(self.base, tuple(starts), tuple(dimensions), remap=self.remap)


@dataclass(frozen=True)
class SequenceForm(Form):
    kind: Any
    items: tuple[Form, ...]

    def leaves(self, value: Any) -> list[ir.Value]:
        values = [ABSENT] * len(self.items) if value is ABSENT else value
        return [leaf for form, item in zip(self.items, values, strict=True) for leaf in form.leaves(item)]

    def rebuild(self, leaves: Iterator[ir.Value]) -> Any:
        return getattr(self.kind, "_make", self.kind)([form.rebuild(leaves) for form in self.items])


def _identical(a: Any, b: Any) -> bool:
    plain = bool | int | float | str
    return a is b or (type(a) is type(b) and isinstance(a, plain) and repr(a) == repr(b))


def join(values: Sequence[Any], *, keep_constants: bool = True) -> Form:
    """The form that can hold each of `values`. Without `keep_constants`, numbers and tiles are carried."""
    present = [value for value in values if value is not ABSENT]
    if not present:
        return Fixed(ABSENT)
    first = present[0]
    if unusable := [value for value in present if isinstance(value, Unusable)]:
        return Fixed(unusable[0])
    has_gaps = len(present) < len(values)
    is_carried = has_gaps and holds_run_time(first)
    is_carried |= not keep_constants and isinstance(first, Array | Span | tuple | list | int | float)
    if not is_carried and all(_identical(first, value) for value in present):
        return Fixed(first)
    if isinstance(first, tuple | list) and all(
        type(x) is type(first) and len(x) == len(first) for x in present
    ):
        gaps = [ABSENT] * (len(values) - len(present))
        forms = [join([*items, *gaps], keep_constants=keep_constants) for items in zip(*present, strict=True)]
        broken = [form for form in forms if isinstance(form, Fixed) and isinstance(form.value, Unusable)]
        return broken[0] if broken else SequenceForm(type(first), tuple(forms))
    if all(isinstance(x, Span) and x.capacity == first.capacity for x in present):
        return SpanForm(first.capacity)
    if all(isinstance(x, Tensor) and _are_alike(x, first) for x in present):
        starts, extents = _common([x.starts for x in present]), _common([x.extents for x in present])
        return ViewForm(first.base, _axes(first), starts, extents, first.remap)
    if all(isinstance(x, Array | bool | int | float) for x in present) and (form := _tile_form(present)):
        return form
    kinds = " or ".join(dict.fromkeys(map(describe, present)))
    if len(present) == 1:
        return Fixed(Unusable(f"is {kinds}, which cannot leave a run-time branch or loop", "Use a tuple."))
    hint = "Read a tile of it on each path, as in x[m].copy()." * any(map(_is_whole, present))
    return Fixed(Unusable(f"may be {kinds}, depending on what happens at run time", hint))


def _axes(tensor: Tensor) -> tuple[tuple[ir.Axis, int | None], ...]:
    return tuple((d.axis, d.capacity) for d in tensor.dimensions)


def _are_alike(a: Tensor, b: Tensor) -> bool:
    """Whether two views differ at most in where they start and end."""
    is_same_remap = a.remap == b.remap and all(map(builder().is_visible, a.remap.operands))
    return a.base is b.base and _axes(a) == _axes(b) and is_same_remap


def _outline(x: Any) -> Tile:
    """A tile with the type and extents that `x` will have when it is read."""
    if not isinstance(x, Tensor):
        return as_tile(x)
    view = view_of(x)
    return Tile(ir.Value(ir.tile_type(x.dtype, view.shape)), view.extents)


def _is_whole(x: Any) -> bool:
    """Whether `x` is a tensor as it was given, which is more likely to be indexed later than to be read."""
    is_whole = isinstance(x, Tensor) and not x.is_indexed and x.dimensions == Tensor._of(x.base).dimensions
    return is_whole and not all(isinstance(extent, ir.Const) for extent in x.extents)


def _tile_form(values: Sequence[Any]) -> TileForm | None:
    if all(isinstance(x, Tensor) for x in values) and any(map(_is_whole, values)):
        return None
    try:
        tiles = list(map(_outline, values))
    except ir.CompileError:  # too large to read, which matters only if the name is used
        return None
    rank = max(tile.ndim for tile in tiles)
    shape, extents = [], list[ir.Value | None]()
    for axis in range(-rank, 0):
        lines = [(t.value.shape[axis], t.extents[axis]) for t in tiles if t.ndim >= -axis]
        shape.append(max(size for size, _ in lines))
        if any(size not in (1, shape[-1]) for size, _ in lines):
            return None
        extents += _common([[extent] for size, extent in lines if size == shape[-1]])
    # A typed scalar must not lose bits to a narrower tile, as it would in arithmetic.
    dtype = reduce(dtypes.promote, [tile.dtype for tile in tiles if not tile.weak], result_type(tiles))
    if dtype.is_integer and not all(tile.value.facts.fits(dtype) for tile in tiles if tile.weak):
        dtype = dtype if dtype.itemsize == 8 else dtypes.int64
    stands_for_view = any(map(is_view, values))
    return TileForm(
        ir.tile_type(dtype, tuple(shape)), tuple(extents), all(t.weak for t in tiles), stands_for_view
    )
