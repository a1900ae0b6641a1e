"""Expands a sort, of which only the first few elements may be wanted.

The best k elements lie in the k groups of neighbours whose own best are best. So a row is narrowed in
rounds: each ranks groups by their best element, and cuts the winners into smaller groups for the next. A
group costs one instruction an element, and a place in the network dozens. No step depends on the data.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from tilewright import ir
from tilewright.ir import dtypes
from tilewright.ir.integers import power_of_two
from tilewright.passes.expand.bitonic import REGISTERS, ROWS, THREADS, Keys, Network
from tilewright.passes.target import WARP

_VECTORS, _ELEMENTS = 3, 4  # the axes along a group, after those of the network's keys
_VECTOR_BYTES = 16
_VECTORS_ACROSS_BANKS = 8
_MAX_ROUNDS = 4

Winners = Callable[[ir.Value, ir.Value], ir.Value]  # from rows and ranks to the first columns of groups


def group_sizes(width: int, kept: int, threads: int) -> list[int]:
    """The size of the groups in each round, for the fewest instructions. All numbers are powers of two."""
    levels, spare = kept.bit_length() - 1, (width // kept).bit_length() - 1

    def cost(fan: int) -> int:
        """Steps of a thread, in a round that keeps one key in `2 ** fan`."""
        each = max((kept << fan) // threads, 1)
        return each * (levels * (levels + 1) // 2 + levels + 4) + fan * (levels + 1) + 12

    plans = [[(spare + i) // n for i in reversed(range(n))] for n in range(1, _MAX_ROUNDS + 1)]
    fans = min(plans, key=lambda plan: sum(map(cost, plan)))
    return [1 << sum(fans[i + 1 :]) for i in range(len(fans))]


@dataclass(frozen=True)
class _Order:
    """Turns elements into unsigned numbers of `bits` bits, of which the greatest come first."""

    bits: int
    least: int  # of integers
    descending: bool

    @property
    def dtype(self) -> ir.DType:
        return dtypes.uint32 if self.bits <= 32 else dtypes.uint64

    def of(self, b: ir.Builder, x: ir.Value) -> ir.Value:
        def word(number: int) -> ir.Const:
            return ir.Const(number % (1 << 8 * self.dtype.itemsize), self.dtype)

        most = word((1 << self.bits) - 1)
        if x.dtype.is_float:
            raw = b.emit("bitcast", [x], ir.tile_type(dtypes.DTYPES[f"uint{self.bits}"], x.shape))
            raw, sign = b.cast(raw, self.dtype), word(1 << self.bits - 1)
            # A negative number counts down from where zero is, which makes the two zeros equal.
            below, above = b.apply("sub", word(1 << self.bits), raw), b.apply("add", raw, sign)
            order, wide = b.apply("select", b.apply("ge", raw, sign), below, above), _widened(b, x)
            order = b.apply("select", b.apply("ne", wide, wide), most, order)
        else:
            order = b.apply("sub", b.cast(x, self.dtype), word(self.least))
        return order if self.descending else b.apply("xor", order, most)


def _widened(b: ir.Builder, x: ir.Value) -> ir.Value:
    return b.cast(x, dtypes.float32) if x.dtype.is_narrow_float else x


def _greatest(b: ir.Builder, x: ir.Value, axis: int) -> ir.Value:
    type = ir.tile_type(x.dtype, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    return x if type == x.type else b.emit("reduce", [x, x.shape[axis]], type, kind="max", axis=axis)


def _narrowest(b: ir.Builder, x: ir.Value) -> ir.Value:
    """The same numbers in a smaller type, if one is known to hold them."""
    cast = x.made_by("cast")
    if x.dtype.is_float and cast and cast.operands[0].dtype in (dtypes.float16, dtypes.bfloat16):
        return cast.operands[0]
    return b.cast(x, dtypes.int32) if x.dtype is dtypes.int64 and x.facts.fits(dtypes.int32) else x


class Selection:
    """Rows are the lines along the axis. They wait in shared memory, where any thread can read any column."""

    def __init__(self, b: ir.Builder, op: ir.Op, x: ir.Value, extent: ir.Value, warps: int) -> None:
        self._b, self._op, self._extent, self._x = b, op, extent, _narrowest(b, x)
        self._axis, dtype = op.attrs["axis"], self._x.dtype
        bits = 8 * dtype.itemsize if dtype.is_float else max((x.facts.high - x.facts.low).bit_length(), 1)
        self._order = _Order(bits, x.facts.low, op.attrs["descending"])
        self._columns = x.shape[self._axis]
        self._rows, self._width = x.type.size // self._columns, power_of_two(self._columns)
        self._kept = power_of_two(op.results[0].shape[self._axis])
        self._threads = WARP * warps
        self._team = min(self._threads & -self._threads, self._width)  # the threads of one row
        while self._team > 1 and self._team * self._rows > self._threads:
            self._team //= 2
        self._teams = self._threads // self._team
        self._sizes = group_sizes(self._width, self._kept, self._team)
        self._stored = math.ceil(self._columns / self._sizes[0]) * self._sizes[0]
        # Rows that share a warp start in different banks.
        vector = _VECTOR_BYTES // dtype.itemsize
        padding = vector * min(self._team, 2) * (self._team < WARP and self._stored > vector)
        self._array = b.shared(dtype, (self._rows, self._stored + padding), "sorted")

    def expand(self) -> list[ir.Value]:
        """The values and their indices."""
        b, shape = self._b, self._op.results[0].shape
        others = [1 if axis == self._axis else size for axis, size in enumerate(shape)]
        steps = [math.prod(others[axis + 1 :]) for axis in range(len(shape))]
        axes = tuple(ir.Axis(1) if i == self._axis else ir.Axis(0, step) for i, step in enumerate(steps))
        b.store(replace(_box(self._array, (ir.Const(0),) * 2, self._x.shape), axes=axes), self._x)
        winners: Winners | None = None
        for outer, size in itertools.pairwise([self._width, *self._sizes]):
            winners = self._round(winners, outer // size, size)
        assert winners is not None
        row: ir.Value = ir.Const(0)
        for axis in (axis for axis, size in enumerate(others) if size > 1):
            row = b.apply("add", row, b.apply("mul", b.iota(shape, axis), steps[axis]))
        columns = b.apply(
            "min", winners(row, b.broadcast(b.iota(shape, self._axis), shape)), self._columns - 1
        )
        # Keys have lost the sign of zero and the payload of NaN, so values are fetched by their indices.
        values = b.load(_box(self._array, (row, columns), shape))
        if values.dtype is dtypes.int32:
            values.facts = self._x.facts  # so that indices made from sorted indices stay in 32 bits
        return [b.cast(values, self._op.results[0].dtype), columns]

    def _round(self, parents: Winners | None, fan: int, size: int) -> Winners:
        """Cuts the row, or each of the last round's winners, into `fan` groups of `size`, to rank."""
        b, count = self._b, fan * (self._kept if parents else 1)
        team = min(self._team, count)  # any other threads repeat the work of these
        shape = (math.ceil(self._rows / self._teams), count // team, self._threads, 1, 1)
        thread = b.iota(shape, THREADS)
        row = b.apply("mul", b.iota(shape, ROWS), self._teams)
        row = b.apply("min", b.apply("add", row, b.apply("floordiv", thread, self._team)), self._rows - 1)
        slot = b.apply("add", b.apply("mod", thread, team), b.apply("mul", b.iota(shape, REGISTERS), team))
        first = b.apply("mul", b.apply("mod", slot, fan), size)
        if parents:
            first = b.apply("add", first, parents(row, b.apply("floordiv", slot, fan)))
        keys = self._keys(self._best_of_groups(row, first, size), first)
        network = Network(b, tuple(b.reshape(word, shape[:_VECTORS]) for word in keys), team, self._kept)
        # An index is the low bits of a key's last word.
        found = b.cast(b.apply("not", network.keys[-1]), dtypes.int32)
        board = b.shared(dtypes.int32, found.shape, "winners")
        b.store(ir.View.whole(board), found)

        def winners(row: ir.Value, rank: ir.Value) -> ir.Value:
            member, register = network.place_of(rank)
            holder = b.apply("add", b.apply("mul", b.apply("mod", row, self._teams), self._team), member)
            starts = (b.apply("floordiv", row, self._teams), register, holder)
            read = b.load(_box(board, starts, b.apply("add", row, rank).shape))
            return b.apply("and", b.cast(read, dtypes.int64), self._width - 1)

        return winners

    def _best_of_groups(self, row: ir.Value, first: ir.Value, size: int) -> ir.Value:
        """The order of the best element among the `size` that start at each `first`."""
        b, order, dtype = self._b, self._order, self._x.dtype
        vector = min(size, _VECTOR_BYTES // dtype.itemsize)
        vectors = size // vector
        shape = (*b.apply("add", row, first).shape[:_VECTORS], vectors, vector)
        start = b.apply("min", first, self._stored - size)
        if vectors > 1:
            # Neighbouring threads take their vectors in different orders, and so from different banks.
            rotation = b.apply("floordiv", b.iota(shape, THREADS), max(_VECTORS_ACROSS_BANKS // vectors, 1))
            rotation = b.apply("mod", b.apply("add", rotation, b.iota(shape, _VECTORS)), vectors)
            start = b.apply("add", start, b.apply("mul", rotation, vector))
        start = b.apply("mul", b.apply("floordiv", start, vector), vector)  # states the alignment
        view = replace(_box(self._array, (row, start), shape), axes=(*[ir.Axis(None)] * 4, ir.Axis(1)))
        x = b.emit("load", [b.view(view)], ir.tile_type(dtype, shape), thread_axis=THREADS)
        # A float's `max` agrees with the order, in which NaN is the greatest. Its `min` does not.
        is_direct = dtype.is_float and order.descending and size > 1
        best = _widened(b, x) if is_direct else order.of(b, x)
        worst, multiple = ir.Const(-math.inf if is_direct else 0, best.dtype), self._extent.facts.multiple
        if multiple % vector:
            inside = b.apply("lt", b.iota(shape, _ELEMENTS), b.apply("sub", self._extent, start))
            best = b.apply("select", inside, best, worst)
        best = _greatest(b, best, _ELEMENTS)
        if multiple % size and not multiple % vector:
            best = b.apply("select", b.apply("lt", start, self._extent), best, worst)
        best = _greatest(b, best, _VECTORS)
        return order.of(b, b.cast(best, dtype)) if is_direct else best

    def _keys(self, order: ir.Value, first: ir.Value) -> Keys:
        """Orders, with indices that break ties: the lowest wins. Padding comes last on both counts."""
        b, index_bits = self._b, self._width.bit_length() - 1
        order = b.apply("select", b.apply("lt", first, self._extent), order, ir.Const(0, order.dtype))
        index = b.cast(b.apply("sub", self._width - 1, first), dtypes.uint32)
        if self._order.bits > 32:
            return order, b.broadcast(index, order.shape)
        dtype, shift = (
            (dtypes.uint32, index_bits) if self._order.bits + index_bits <= 32 else (dtypes.uint64, 32)
        )
        high = b.apply("shl", b.cast(order, dtype), ir.Const(shift, dtype))
        return (b.apply("or", high, b.cast(index, dtype)),)


def _box(array: ir.Value, starts: tuple[ir.Value, ...], shape: ir.Shape) -> ir.View:
    """A gather."""
    return ir.View(array, starts, (ir.Axis(None),) * len(shape), shape, tuple(map(ir.Const, shape)))
