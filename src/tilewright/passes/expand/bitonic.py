"""A bitonic network that keeps the greatest of the keys which a group of threads holds, in order.

Keys are all different and say where they came from, so it does not matter which thread starts with which.
The network uses that freedom to do most of its steps between the registers of one thread.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from tilewright import ir
from tilewright.ir import dtypes
from tilewright.passes.target import WARP

ROWS, REGISTERS, THREADS = range(3)  # the axes of the keys: a thread may work on several rows

Keys = tuple[ir.Value, ...]  # unsigned words, the most significant first


class Bit(NamedTuple):
    """One bit of a thread's number or of a register's."""

    axis: int
    mask: int


def has_bit(b: ir.Builder, shape: ir.Shape, axis: int, mask: int) -> ir.Value:
    return b.apply("ne", b.apply("and", b.iota(shape, axis), mask), 0)


def exchange(b: ir.Builder, x: ir.Value, axis: int, mask: int) -> ir.Value:
    return b.emit("exchange", [x], x.type, axis=axis, bit=mask)


class Network:
    """Sorts runs of `kept` keys. Then it merges pairs of runs, and each time drops the lesser half.

    Each `threads` neighbouring threads work together. Afterwards `keys` holds the winners.
    """

    def __init__(self, b: ir.Builder, keys: Keys, threads: int, kept: int) -> None:
        self._b, self.keys, self._is_short = b, keys, keys[0].dtype is dtypes.uint32
        counts = ((REGISTERS, keys[0].shape[REGISTERS]), (THREADS, threads))
        bits = [Bit(axis, 1 << i) for axis, count in counts for i in range(count.bit_length() - 1)]
        levels = kept.bit_length() - 1
        self._rank_bits = bits[:levels]  # of a key's place in its run, lowest first
        # A slice takes half of the registers, so their bits go from the top.
        merges = sorted(bits[levels:], key=lambda bit: -bit.mask if bit.axis == REGISTERS else bit.mask)
        # Runs that meet in the next step must be in opposite orders.
        for level, turned in enumerate([*self._rank_bits, *merges, None][1 : levels + 1], 1):
            self._sort_bitonic(level, turned)
        for bit, turned in zip(merges, [*merges[1:], None], strict=False):
            self._merge(bit)
            self._sort_bitonic(levels, turned)

    def place_of(self, rank: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The thread of its group, and the register, that hold the winner of each rank."""
        b, moves = self._b, defaultdict[tuple[int, int], int](int)
        for level, bit in enumerate(self._rank_bits):
            moves[bit.axis, bit.mask.bit_length() - 1 - level] |= 1 << level
        place: dict[int, ir.Value] = {THREADS: ir.Const(0), REGISTERS: ir.Const(0)}
        for (axis, shift), mask in moves.items():
            field = b.apply("and", rank, mask)
            field = b.apply("mul", field, 1 << shift) if shift >= 0 else b.apply("shr", field, -shift)
            place[axis] = b.apply("add", place[axis], field)
        return place[THREADS], place[REGISTERS]

    def _has(self, bit: Bit | None) -> ir.Value:
        return has_bit(self._b, self.keys[0].shape, *bit) if bit else ir.Const(False, dtypes.bool_)

    def _across(self, keys: Keys, bit: Bit) -> Keys:
        return tuple(exchange(self._b, word, *bit) for word in keys)

    def _select(self, condition: ir.Value, these: Keys, those: Keys) -> Keys:
        return tuple(self._b.apply("select", condition, *pair) for pair in zip(these, those, strict=True))

    def _is_less(self, these: Keys, those: Keys) -> ir.Value:
        b, less = self._b, self._b.apply("lt", these[0], those[0])
        if not these[1:]:
            return less
        tie = b.apply("eq", these[0], those[0])
        return b.apply("or", less, b.apply("and", tie, self._is_less(these[1:], those[1:])))

    def _greater(self, these: Keys, those: Keys) -> Keys:
        return self._select(self._is_less(these, those), those, these)

    def _sort_bitonic(self, levels: int, turned: Bit | None) -> None:
        """Puts bitonic runs of `2 ** levels` in descending order, or ascending where `turned` is set."""
        inverted = None
        if self._is_short and turned and turned.axis == THREADS:
            # Sorting complements instead leaves a step between registers with a bare `min` and `max`.
            inverted, turned = turned, None
        self._invert(inverted)
        for bit in reversed(self._rank_bits[:levels]):
            self._step(bit, turned)
        self._invert(inverted)

    def _invert(self, bit: Bit | None) -> None:
        b, has = self._b, self._has(bit)
        self.keys = tuple(b.apply("xor", x, b.apply("neg", b.cast(has, x.dtype))) for x in self.keys)

    def _step(self, bit: Bit, turned: Bit | None) -> None:
        b, mine, theirs, is_upper = self._b, self.keys, self._across(self.keys, bit), self._has(bit)
        wants_less = b.apply("xor", is_upper, self._has(turned))
        if self._is_short:
            least, most = ((b.apply(name, mine[0], theirs[0]),) for name in ("min", "max"))
            self.keys = self._select(wants_less, least, most)
        elif bit.axis == REGISTERS:
            # Both registers of a pair ask the same question, so it is computed once.
            rises = b.apply("select", is_upper, self._is_less(theirs, mine), self._is_less(mine, theirs))
            self.keys = self._select(b.apply("xor", rises, self._has(turned)), theirs, mine)
        else:
            self.keys = self._select(b.apply("xor", self._is_less(mine, theirs), wants_less), theirs, mine)

    def _halves(self) -> tuple[Keys, Keys]:
        rows, registers, threads = self.keys[0].shape
        box = (rows, registers // 2, threads)
        low, high = (
            tuple(self._b.emit("slice", [x], ir.tile_type(x.dtype, box), starts=starts) for x in self.keys)
            for starts in ((0, 0, 0), (0, registers // 2, 0))
        )
        return low, high

    def _merge(self, bit: Bit) -> None:
        """Of two runs in opposite orders, the greater at each place are the better half, and bitonic."""
        registers = self.keys[0].shape[REGISTERS]
        if bit.axis == REGISTERS:
            self.keys = self._greater(*self._halves())
        elif registers > 1 and bit.mask < WARP:
            # Two lanes share the merged run. Two warps do not, since later steps would need barriers.
            (low, high), is_upper = self._halves(), self._has(bit)
            sent = self._across(self._select(is_upper, low, high), bit)
            self.keys = self._greater(self._select(is_upper, high, low), sent)
            self._rank_bits[self._rank_bits.index(Bit(REGISTERS, registers // 2))] = bit
        else:
            self.keys = self._greater(self.keys, self._across(self.keys, bit))
