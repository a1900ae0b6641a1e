"""Register layouts: which thread holds which element of a tile, and in which register."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright import ir

WARP = 32
WARPGROUP = 4  # warps that issue one wgmma together
_MAX_GROWTH = 4  # of an axis, for a layout to be worth keeping


class Mode(NamedTuple):
    """One digit of a thread's or register's number. It moves `stride` elements along `axis`."""

    size: int
    axis: int | None  # None: the threads that differ in this digit hold the same elements
    stride: int = 0


def _normal(modes: Iterable[Mode]) -> tuple[Mode, ...]:
    merged: list[Mode] = []
    for mode in (m if m.axis is not None else Mode(m.size, None) for m in modes if m.size > 1):
        if merged and (last := merged[-1]).axis == mode.axis and last.size * last.stride == mode.stride:
            merged[-1] = last._replace(size=last.size * mode.size)
        else:
            merged.append(mode)
    return tuple(merged)


def weighted(modes: Sequence[Mode]) -> list[tuple[int, Mode]]:
    """Each mode, with what one step of its digit adds to the thread's or register's number."""
    return [(math.prod(m.size for m in modes[:i]), mode) for i, mode in enumerate(modes)]


@dataclass(frozen=True)
class Layout:
    """A thread's number and a register's number, each split into mixed-radix digits, lowest first.

    An element's index along an axis is the sum of `digit * stride` over the modes on that axis. A layout
    may cover more than the tile's capacity; an axis of capacity 1 has no modes.

    For example, 32 threads that each hold two neighbours in two rows of a 16 x 8 tile:
    threads (4, axis 1, 2), (8, axis 0, 1) and registers (2, axis 1, 1), (2, axis 0, 8).
    """

    threads: tuple[Mode, ...]
    registers: tuple[Mode, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "threads", _normal(self.threads))
        object.__setattr__(self, "registers", _normal(self.registers))
        for axis in {mode.axis for mode in self.modes} - {None}:
            reach = 1
            for mode in self.along(axis):
                assert mode.stride == reach, f"{self} leaves gaps in axis {axis}, or covers it twice"
                reach *= mode.size

    def __str__(self) -> str:
        """The example above is `threads(4:1*2 8:0*1) registers(2:1*1 2:0*8)`; `4:-` would replicate."""
        threads, registers = (
            " ".join(f"{m.size}:-" if m.axis is None else f"{m.size}:{m.axis}*{m.stride}" for m in modes)
            for modes in (self.threads, self.registers)
        )
        return f"threads({threads}) registers({registers})"

    @property
    def modes(self) -> tuple[Mode, ...]:
        return self.threads + self.registers

    @property
    def count(self) -> int:
        """Elements that each thread holds."""
        return math.prod(mode.size for mode in self.registers)

    @property
    def thread_count(self) -> int:
        return math.prod(mode.size for mode in self.threads)

    @property
    def is_replicated(self) -> bool:
        return any(mode.axis is None for mode in self.threads)

    def along(self, axis: int | None) -> list[Mode]:
        return sorted((mode for mode in self.modes if mode.axis == axis), key=lambda mode: mode.stride)

    def covered(self, axis: int) -> int:
        return math.prod(mode.size for mode in self.along(axis))

    def run(self, axis: int) -> int:
        """How many neighbours along `axis` lie in consecutive registers."""
        first = self.registers[0] if self.registers else Mode(1, None)
        return first.size if (first.axis, first.stride) == (axis, 1) else 1

    def offset(self, register: int, rank: int) -> tuple[int, ...]:
        """How far a register's element lies from the one in the thread's first register."""
        index = [0] * rank
        for weight, mode in weighted(self.registers):
            index[mode.axis or 0] += register // weight % mode.size * mode.stride
        return tuple(index)

    def project(self, shape: ir.Shape) -> Layout:
        """The layout of a tile that broadcasts to this one, or that a reduction leaves of it."""
        threads = [m if m.axis is None or shape[m.axis] > 1 else Mode(m.size, None) for m in self.threads]
        return Layout(tuple(threads), tuple(m for m in self.registers if shape[m.axis or 0] > 1))

    def renumber(self, axes: dict[int, int]) -> Layout:
        threads, registers = (
            tuple(m if m.axis is None else m._replace(axis=axes[m.axis]) for m in modes)
            for modes in (self.threads, self.registers)
        )
        return Layout(threads, registers)

    def reshape(self, old: ir.Shape, new: ir.Shape) -> Layout | None:
        """The same registers seen as another shape, if a layout can say that."""
        before, after = ([axis for axis, size in enumerate(shape) if size > 1] for shape in (old, new))
        if [old[axis] for axis in before] == [new[axis] for axis in after]:
            return self.renumber(dict(zip(before, after, strict=True)))
        if any(self.covered(axis) != size for axis, size in enumerate(old)):
            return None
        groups = [[_recut(mode, old, new) for mode in modes] for modes in (self.threads, self.registers)]
        if any(pieces is None for group in groups for pieces in group):
            return None
        threads, registers = (tuple(piece for pieces in group for piece in pieces or ()) for group in groups)
        return Layout(threads, registers)

    def slice(self, starts: Sequence[int], old: ir.Shape, new: ir.Shape) -> Layout | None:
        """The layout of a box of the tile, if taking it moves nothing between threads."""
        registers = list(self.registers)
        for axis, start in enumerate(starts):
            if new[axis] == old[axis]:
                continue
            outer = self.along(axis)[-1]
            if new[axis] == 1 and any(mode.axis == axis for mode in self.threads):
                return None
            if new[axis] == 1:
                registers = [mode for mode in registers if mode.axis != axis]
            elif outer in registers and start % outer.stride == 0:
                registers[registers.index(outer)] = outer._replace(size=-(-new[axis] // outer.stride))
            elif start:
                return None
        return Layout(self.threads, tuple(registers))

    def one_register_along(self, axis: int) -> Layout:
        """The layout of what is left if each thread keeps one of its elements along `axis`."""
        line = [m for m in self.threads if m.axis == axis]
        strides = {m: math.prod(x.size for x in line if x.stride < m.stride) for m in line}
        threads = tuple(m._replace(stride=strides.get(m, m.stride)) for m in self.threads)
        return Layout(threads, tuple(m for m in self.registers if m.axis != axis))

    def fitted(self, axes: dict[int, tuple[int, int]], shape: ir.Shape) -> Layout | None:
        """A layout in which a shifted, strided or longer tile keeps its elements near where this has them.

        `axes` gives, for this layout's axes, the one of `shape` that runs along it and with what step.
        None if the threads would share the tile badly.
        """

        def moved(mode: Mode, is_register: bool) -> list[Mode]:
            axis, step = axes.get(mode.axis, (None, 1)) if mode.axis is not None else (None, 1)
            skipped = math.gcd(max(step // max(mode.stride, 1), 1), mode.size)
            size, stride = mode.size // skipped, mode.stride * skipped // step
            if axis is None or stride >= shape[axis]:
                return [] if is_register else [Mode(mode.size, None)]
            if is_register:
                return [Mode(min(size, -(-shape[axis] // max(stride, 1))), axis, stride)]
            return [Mode(skipped, None), Mode(size, axis, stride)]

        threads = [new for mode in self.threads for new in moved(mode, False)]
        registers = [new for mode in self.registers for new in moved(mode, True)]
        for axis, size in enumerate(shape):
            reach = 1
            for mode in sorted((m for m in threads + registers if m.axis == axis), key=lambda m: m.stride):
                if mode.size > 1 and mode.stride != reach:
                    return None
                reach *= mode.size
            if size > _MAX_GROWTH * reach:
                return None
            registers.append(Mode(-(-size // reach), axis, reach))
        layout = Layout(tuple(threads), tuple(registers))
        return layout if layout.count <= max(self.count, 2 * math.prod(shape) / self.thread_count) else None

    def source_registers(
        self, source: Layout, shape: ir.Shape, starts: Sequence[int] = ()
    ) -> list[int] | None:
        """For each register, the one of `source` that holds the element `starts` further on.

        `source` lays out a tile of `shape`, which may broadcast. None if another thread holds it.
        """
        if self.project(shape).threads != source.threads:
            return None
        rank, starts = len(shape), starts or [0] * len(shape)
        places = {source.offset(register, rank): register for register in range(source.count)}
        wanted = [
            tuple(i + s if n > 1 else 0 for i, s, n in zip(self.offset(r, rank), starts, shape, strict=True))
            for r in range(self.count)
        ]
        if not all(index in places for index in wanted):
            return None
        table = [places[index] for index in wanted]
        steps = [(weight, mode.size, table[weight] - table[0]) for weight, mode in weighted(self.registers)]
        linear = [table[0] + sum(r // w % size * step for w, size, step in steps) for r in range(self.count)]
        return table if table == linear else None


def _recut(mode: Mode, old: ir.Shape, new: ir.Shape) -> list[Mode] | None:
    """A mode of one shape as modes of another, cut where it crosses from one axis to the next."""
    if mode.axis is None:
        return [mode]
    pieces, size, flat = [], mode.size, mode.stride * math.prod(old[mode.axis + 1 :])
    for axis in reversed(range(len(new))):
        unit, end = math.prod(new[axis + 1 :]), math.prod(new[axis:])
        if size > 1 and flat < end:
            taken = min(size, end // flat)
            if flat % unit or end % (flat * taken) or size % taken:
                return None
            pieces.append(Mode(taken, axis, flat // unit))
            size, flat = size // taken, flat * taken
    return pieces


def split_at_warps(layout: Layout) -> tuple[list[Mode], list[Mode]]:
    """A layout's thread modes as those of the lane's number, and those of the warp's."""
    lanes, warps = [], []
    for weight, mode in weighted(layout.threads):
        within = min(max(WARP // weight, 1), mode.size)
        lanes += [mode._replace(size=within)] * (within > 1)
        warps += [Mode(mode.size // within, mode.axis, mode.stride * within)] * (within < mode.size)
    return lanes, warps


def by_thread(shape: ir.Shape, axis: int) -> Layout:
    """The layout in which `axis` numbers the threads, and the other axes the registers."""
    modes = [Mode(size, i, 1) for i, size in enumerate(shape)]
    return Layout((modes.pop(axis),), tuple(reversed(modes)))


def _prime_factors(number: int) -> list[int]:
    factor = next((f for f in range(2, number + 1) if number % f == 0), None)
    return [factor, *_prime_factors(number // factor)] if factor else []


def blocked(shape: ir.Shape, order: Sequence[int], vector: int, warps: int, least: int = 1) -> Layout:
    """A layout for coalesced access. `order` lists the axes from the contiguous one outwards.

    Lanes go along the contiguous axis, and warps across the others first, so that a row's reduction
    stays inside a warp where it can. A small tile gets shorter vectors, down to `least`, to use all threads.
    """
    order = [axis for axis in order if shape[axis] > 1]
    if not order:
        return Layout((Mode(WARP * warps, None),), ())
    while vector > shape[order[0]] or (vector > least and vector * WARP * warps > math.prod(shape)):
        vector //= 2
    reach = dict.fromkeys(order, 1) | {order[0]: vector}

    def repeats(axis: int, factor: int = 1) -> int:
        return -(-shape[axis] // (reach[axis] * factor))

    def spread(factor: int, axes: Sequence[int]) -> Mode:
        tidy = [a for a in axes if repeats(a, factor) * factor * reach[a] <= 1.13 * shape[a]]
        axis = tidy[0] if tidy else min(axes, key=lambda a: repeats(a, factor) / repeats(a))
        if repeats(axis) == 1:
            return Mode(factor, None)
        reach[axis] *= factor
        return Mode(factor, axis, reach[axis] // factor)

    threads = [spread(factor, order) for factor in _prime_factors(WARP)]
    threads += [spread(factor, [*order[1:], order[0]]) for factor in _prime_factors(warps)]
    registers = [Mode(vector, order[0], 1), *(Mode(repeats(axis), axis, reach[axis]) for axis in order)]
    return Layout(tuple(threads), tuple(registers))


def in_lines(
    shape: ir.Shape, axis: int, warps: int, inner: int | None = None, vector: int = 1, width: int = 1
) -> Layout:
    """A layout that spreads each line along `axis` over few threads, and gives each a run of neighbours.

    `inner` is the contiguous axis, if the tile goes to memory. `width` lanes lie along it first.
    """
    others = sorted(
        (a for a, size in enumerate(shape) if size > 1 and a != axis), key=lambda a: (a != inner, -a)
    )
    while vector > 1 and (inner is None or vector > shape[inner] or vector * WARP * warps > math.prod(shape)):
        vector //= 2
    left = [-(-size // vector) if a == inner else size for a, size in enumerate(shape)]

    def place(factor: int, axes: Sequence[int]) -> tuple[int, int | None]:
        tidy = (a for a in axes if -(-left[a] // factor) * factor <= 1.13 * left[a])
        chosen = next(tidy, next((a for a in axes[::-1] if left[a] > 1), None))
        if chosen is not None:
            left[chosen] = -(-left[chosen] // factor)
        return factor, chosen

    lanes = [
        place(2, [inner]) for _ in range(width.bit_length() - 1) if inner is not None and left[inner] > 1
    ]
    across = [place(factor, [*others[::-1], axis]) for factor in _prime_factors(warps)]
    lanes += [place(2, [*others, axis]) for _ in range(5 - len(lanes))]
    lanes.sort(key=lambda lane: (lane[1] != inner, lane[1] == axis))

    reach = [vector if a == inner else 1 for a in range(len(shape))]

    def modes(parts: Iterable[tuple[int, int | None]]) -> Iterator[Mode]:
        for size, a in parts:
            yield Mode(size, a, 0 if a is None else reach[a])
            if a is not None:
                reach[a] *= size

    runs = list(modes([(left[axis], axis)] * (axis != inner)))
    threads = list(modes(lanes))
    runs += modes([(left[axis], axis)] * (axis == inner))
    threads += modes(across)
    return Layout(tuple(threads), (Mode(vector, inner, 1), *runs, *modes((left[a], a) for a in others)))
