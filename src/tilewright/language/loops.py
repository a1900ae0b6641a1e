"""Spans, and the loops that yield them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, TypeVar, overload

from tilewright import ir
from tilewright.ir.auto import Covering
from tilewright.language.arrays import Tile, as_index, constant_int, describe, scalar
from tilewright.language.auto import Auto, auto
from tilewright.language.context import builder, current, fail
from tilewright.language.sizes import loop_limit

Item = TypeVar("Item")
MAX_UNROLLED = 4096


@dataclass(frozen=True, eq=False)
class Span:
    """A run of indices, clipped at the edge. It indexes as the slice `start:stop` would."""

    first: ir.Value
    extent: ir.Value
    capacity: int

    @property
    def start(self) -> int:
        return scalar(self.first)  # type: ignore[no-any-return]

    @property
    def stop(self) -> int:
        return scalar(builder().apply("add", self.first, self.extent))  # type: ignore[no-any-return]

    def indices(self) -> Tile:
        """The int64 tile `arange(start, stop)`."""
        b = builder()
        return Tile(b.apply("add", b.iota((self.capacity,), 0), self.first), [self.extent])

    def __len__(self) -> int:
        return constant_int(scalar(self.extent), "the length of this span")

    def __repr__(self) -> str:
        return f"a span of {self.capacity}"


class Loop(Generic[Item]):
    """Something for a kernel's `for` statement to run over."""

    def __iter__(self) -> Iterator[Item]:
        fail(
            "this loop runs inside the kernel, so only a for statement can take it",
            hint="tw.unroll(...) turns a loop whose length is known before launch into a tuple.",
        )


@dataclass(frozen=True)
class SerialLoop(Loop[Item]):
    """`item(i) for i in range(start, stop, step)`."""

    start: ir.Value
    stop: ir.Value
    step: ir.Value
    item: Callable[[ir.Value], Item]

    def __reversed__(self) -> SerialLoop[Item]:
        b = builder()
        sign = b.apply("select", b.apply("gt", self.step, 0), 1, -1)
        steps = b.apply("floordiv", b.apply("sub", b.difference(self.stop, self.start), sign), self.step)
        last = b.apply("add", self.start, b.apply("mul", steps, self.step))
        return SerialLoop(last, b.apply("sub", self.start, sign), b.apply("neg", self.step), self.item)

    def numbered(self, start: int = 0) -> SerialLoop[tuple[int, Item]]:
        """Python's `enumerate`."""

        def item(at: ir.Value) -> tuple[int, Item]:
            turn = builder().apply("floordiv", builder().difference(at, self.start), self.step)
            return scalar(turn) + start, self.item(at)

        return SerialLoop(self.start, self.stop, self.step, item)


@dataclass(frozen=True)
class Grid(Loop[Any]):
    """A grid of tiles. An axis whose tile is None yields integers."""

    sizes: tuple[ir.Value, ...]
    tiles: tuple[int | None, ...]
    steps: tuple[int, ...]
    is_single: bool

    def item(self, starts: Sequence[ir.Value], may_be_empty: bool = False) -> Any:
        items = [
            scalar(start) if tile is None else _span(start, size, tile, may_be_empty)
            for start, size, tile in zip(starts, self.sizes, self.tiles, strict=True)
        ]
        return items[0] if self.is_single else tuple(items)


def _span(start: ir.Value, limit: ir.Value, capacity: int, may_be_empty: bool = False) -> Span:
    whole = capacity == 1 and not may_be_empty
    return Span(start, ir.Const(1) if whole else builder().extent(start, limit, capacity), capacity)


def _tile_size(size: Any, step: Any, axis: int = 0) -> int:
    if size is not auto:
        return constant_int(size, "a tile size", 1)
    if current().launch:
        fail("inside tw.launch the tile sizes are the author's", hint="Give a number in place of tw.auto.")
    if step is not None:
        fail(
            "a tile of tw.auto cannot have a step, since that depends on its size", hint="Give both numbers."
        )
    return current().open_sizes.size_at((builder().location, axis))


def grid(sizes: Any, tiles: Any, steps: Any = None) -> Grid:
    is_single = not isinstance(sizes, tuple | list)
    sizes = [sizes] if is_single else sizes

    def per_axis(given: Any, what: str) -> Sequence[Any]:
        given = given if isinstance(given, tuple | list) else [given] * len(sizes)
        if len(given) != len(sizes) or not sizes:
            fail(f"this loop has {len(sizes)} sizes but {len(given)} {what}s", hint="Give one for each axis.")
        return list(given)

    pairs = list(zip(per_axis(tiles, "tile size"), per_axis(steps, "step"), strict=True))
    widths = [None if tile is None else _tile_size(tile, step, i) for i, (tile, step) in enumerate(pairs)]
    strides = [
        width or 1 if step is None else constant_int(step, "a step", 1)
        for width, (_, step) in zip(widths, pairs, strict=True)
    ]
    return Grid(
        tuple(loop_limit(as_index(n, "a size")) for n in sizes), tuple(widths), tuple(strides), is_single
    )


@overload
def parallel(sizes: int, tiles: None = None) -> Loop[int]: ...
@overload
def parallel(sizes: int, tiles: int | Auto, *, step: int | None = None) -> Loop[Span]: ...
@overload
def parallel(sizes: Sequence[int], tiles: Any = None, *, step: Any = None) -> Loop[tuple[Any, ...]]: ...
def parallel(sizes: Any, tiles: Any = None, *, step: Any = None) -> Loop[Any]:
    """Cuts `sizes` into tiles and yields each one's spans, in any order and all at once.

    The iterations must be independent, atomics aside. An axis whose tile size is None yields integers.
    The compiler chooses a size of `tw.auto`. A `step` smaller than the tile gives overlapping windows.

        for head, m in tw.parallel((heads, M), (None, 128)): ...
    """
    return grid(sizes, tiles, step)


def tiles(stop: int | Span, size: int | Auto, *, start: int = 0, step: int | None = None) -> SerialLoop[Span]:
    """Yields spans of `size` indices from `start` to `stop`, in order; or those that make up a span."""
    capacity = int(chosen := _tile_size(size, step))
    stride = _positive_step(capacity if step is None else step)
    first = as_index(start, "a start")
    if isinstance(stop, Span):
        first = builder().apply("add", first, stop.first)
        limit = end = as_index(stop.stop, "a stop")
        clipped = stop.extent.made_by("extent")
        divides = first is stop.first and ir.is_const(stride, capacity) and stop.capacity % capacity == 0
        if divides and clipped and clipped.operands[0] is first:
            limit = clipped.operands[1]
    else:
        limit = end = loop_limit(as_index(stop, "a stop"))

    def span(at: ir.Value) -> Span:
        if not limit.host or math.gcd(*(x.facts.multiple for x in (first, stride, limit))) % capacity:
            return _span(at, limit, capacity)
        if not at.host:
            current().ceilings[at] = builder().apply("sub", limit, capacity)
        return Span(at, ir.Const(capacity), capacity)

    if isinstance(chosen, Covering) and ir.is_const(first, 0) and end.host:
        b = builder()
        if current().decide(b.apply("and", b.apply("gt", end, 0), b.apply("le", end, capacity))):
            end = ir.Const(1)
    return SerialLoop(first, end, stride, span)


def _positive_step(step: Any) -> ir.Value:
    """Unlike a tile's size it need not be a constant, so a step that follows a size compiles only once."""
    stride = as_index(step, "a step")
    if isinstance(stride, ir.Const):
        return ir.Const(constant_int(step, "a step", 1))
    current().demand(builder().apply("gt", stride, 0), "the step of tw.tiles must be positive")
    return builder().apply("max", stride, 1)


def serial_range(*bounds: Any) -> SerialLoop[Any]:
    """Python's `range`, as a loop inside the kernel."""
    if not 1 <= len(bounds) <= 3:
        fail(f"range takes 1 to 3 arguments, not {len(bounds)}")
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    first, limit, stride = (as_index(x, "an argument of range") for x in (start, stop, step))
    current().demand(builder().apply("ne", stride, 0), "the step of a range must not be zero")
    return SerialLoop(first, limit, stride, scalar)


def unroll(loop: Iterable[Item]) -> tuple[Item, ...]:
    """The items of a loop as a tuple, so that a `for` over it is unrolled and its variable is a constant."""
    if isinstance(loop, SerialLoop):
        bounds = [
            constant_int(scalar(x), "an unrolled loop's bound") for x in (loop.start, loop.stop, loop.step)
        ]
        return tuple(loop.item(ir.Const(i)) for i in unroll(range(*bounds)))
    if not isinstance(loop, Iterable):
        hint = "Use range(n), or for a span tw.tiles(span, size) or range(span.start, span.stop)."
        fail(f"cannot loop over {describe(loop)}", hint=hint)
    items = tuple(islice(loop, MAX_UNROLLED + 1))
    if len(items) > MAX_UNROLLED:
        fail(
            f"more than {MAX_UNROLLED:,} items are too many to unroll",
            hint="A loop over range(...) stays a loop.",
        )
    return items
