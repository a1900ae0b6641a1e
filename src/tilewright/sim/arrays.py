"""Tensors, workspace and shared arrays, and where their elements lie in shadow memory."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from tilewright import ir
from tilewright.sim.elementwise import poison
from tilewright.sim.program import Tile
from tilewright.sim.vector_clocks import Clock

_STAMP_BYTES = 8


@dataclass(slots=True)
class History:
    """What one `parallel` or `launch` has done to the cells of a shadow. See `races` and `ordering`."""

    section: object
    planes: dict[tuple[str, int | None], Tile] = field(default_factory=dict)
    displaced: dict[tuple[str, int], Tile] = field(default_factory=dict)  # the cells of a kind and a stamp
    released: dict[int, Clock] = field(default_factory=dict)  # what an acquire learns from a cell


class Shadow:
    """Planes of stamps, which record who last touched each cell of some memory.

    Tensors that overlap share a shadow that follows their addresses: it starts at `address`, and each
    cell covers `cell_bytes`. With address None it has one cell for each element of its only array.
    """

    def __init__(self, cells: int, address: int | None = None, cell_bytes: int = 1) -> None:
        self.cells, self.address, self.cell_bytes = cells, address, cell_bytes
        self.history = History(None)

    @functools.cached_property
    def numbers(self) -> Tile:
        """A plane in which each cell holds its own number."""
        return np.arange(self.cells, dtype=np.int64)

    def lay_over(self, plane: Tile, data: Tile) -> Tile:
        """`plane`, indexed as `data` is. An element of several cells gets one more axis."""
        if self.address is None:
            return plane.reshape(data.shape)
        shape, strides = list(data.shape), [stride // self.cell_bytes for stride in data.strides]
        if data.itemsize > self.cell_bytes:
            shape, strides = [*shape, data.itemsize // self.cell_bytes], [*strides, 1]
        first = (_address(data) - self.address) // self.cell_bytes
        return np.ndarray(shape, np.int64, plane, first * _STAMP_BYTES, [s * _STAMP_BYTES for s in strides])


@dataclass(eq=False, slots=True)
class Array:
    """A tensor or shared array. One that the kernel never writes cannot race, and has no shadow."""

    value: ir.Value
    data: Tile
    shadow: Shadow | None
    written: Tile | None = None  # None for arguments, which start out written
    place: str = ""  # the block that it belongs to

    @staticmethod
    def unwritten(value: ir.Value, shape: ir.Shape, place: str = "") -> Array:
        data = poison(value.dtype, shape)
        return Array(value, data, Shadow(data.size), np.zeros(shape, bool), place)

    @property
    def name(self) -> str:
        return self.value.name or self.value.type.kind


class Arguments:
    """Makes the array of each `tensor` operation, once for a run."""

    def __init__(self, kernel: ir.Kernel, tensors: Sequence[Tile]) -> None:
        self._tensors = tensors
        self._arrays: dict[tuple[ir.Op, int | None], Array] = {}
        self._shadows: dict[int, Shadow] = {}
        uses = Counter(
            i for op in kernel.body.walk() if op.name == "tensor" for i in ir.arguments_behind(op.results)
        )
        written = ir.arguments_behind(ir.tensors_touched(kernel.body.ops, written=True))
        for group in _overlapping(tensors):
            if not written.isdisjoint(group):
                first = tensors[group[0]]
                is_alone = len(group) == 1 and uses[group[0]] == 1 and not may_repeat(first)
                shadow = Shadow(first.size) if is_alone else _shadow_by_address([tensors[i] for i in group])
                self._shadows.update(dict.fromkeys(group, shadow))

    def array(self, op: ir.Op, layout: Sequence[int]) -> Array:
        """`layout` holds the operation's sizes, then its strides, and then its step if it has one."""
        index, rank = op.attrs["index"], len(layout) // 2
        key = op, layout[-1] if isinstance(index, tuple) else None
        if key not in self._arrays:
            index = index if key[1] is None else index[key[1]]
            shape = tuple(max(size, 0) for size in layout[:rank])
            if index is None:
                self._arrays[key] = Array.unwritten(op.result, shape)
            else:
                tensor = self._tensors[index]
                strides = [stride * tensor.itemsize for stride in layout[rank : 2 * rank]]
                bits = as_strided(tensor.view(f"u{tensor.itemsize}"), shape, strides)
                self._arrays[key] = Array(
                    op.result, bits.view(op.result.dtype.numpy), self._shadows.get(index)
                )
        return self._arrays[key]


def may_repeat(data: Tile) -> bool:
    """Whether two indices may name the same memory."""
    reach = data.itemsize
    for stride, size in sorted((abs(s), n) for s, n in zip(data.strides, data.shape, strict=True) if n > 1):
        if stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _address(data: Tile) -> Any:
    return data.__array_interface__["data"][0]


def _overlapping(tensors: Sequence[Tile]) -> list[list[int]]:
    """The numbers of the tensors that have elements, in groups whose address ranges touch."""
    groups: list[list[int]] = []
    end = 0
    for (low, high), index in sorted((byte_bounds(t), i) for i, t in enumerate(tensors) if t.size):
        if low >= end:
            groups.append([])
        groups[-1].append(index)
        end = max(end, high)
    return groups


def _shadow_by_address(tensors: Sequence[Tile]) -> Shadow:
    lows, highs = zip(*map(byte_bounds, tensors), strict=True)
    start = min(lows)
    cell = math.gcd(*(n for t in tensors for n in (t.itemsize, _address(t) - start, *t.strides)))
    return Shadow((max(highs) - start) // cell, start, cell)
