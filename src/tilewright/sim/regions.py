"""Finds the elements that a view names, and checks that they lie inside its array."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright import ir
from tilewright.sim.arrays import Array
from tilewright.sim.program import THREAD, Frame, Program, Tile
from tilewright.sim.verdicts import OutOfBounds, Remark, subscript


@dataclass(slots=True)
class Region:
    """Some elements of an array, of which there is at least one.

    `array.data[key]`, with its axes put in `order`, has the shape `extents`. The key holds slices
    where it can, and index arrays otherwise.
    """

    array: Array
    key: tuple[Any, ...]
    order: tuple[int, ...] | None
    extents: tuple[int, ...]
    places: tuple[Any, ...] | None = None  # in the tile, where padding leaves no box of it

    @property
    def is_gather(self) -> bool:
        return isinstance(self.key[0], np.ndarray)

    @property
    def box(self) -> tuple[Any, ...]:
        """The part of a tile that lies within the extents."""
        return self.places or (*map(slice, self.extents), ...)

    def read(self) -> Tile:
        """The elements, not necessarily copied."""
        elements: Tile = self.array.data[self.key]
        return elements if self.order is None else elements.transpose(self.order)

    def write(self, elements: Tile) -> None:
        if self.order is None:
            self.array.data[self.key] = elements
        else:
            self.read()[...] = elements
        if self.array.written is not None:
            self.array.written[self.key] = True

    def indices(self) -> list[Tile]:
        """For each axis of the array, the index of each element of `array.data[key]`."""
        shape = self.array.data.shape
        lines: Sequence[Tile] = np.indices(shape, sparse=True)
        return [np.broadcast_to(line, shape)[self.key] for line in lines]

    def name_first(self, chosen: Tile) -> str:
        """Names the first element that is chosen in a mask shaped like `array.data[key]`."""
        position = np.unravel_index(np.argmax(chosen), chosen.shape)
        return self._name([index[position[: index.ndim]] for index in self.indices()])

    def __str__(self) -> str:
        spans = [(index.min(), index.max()) for index in self.indices()]
        return self._name([low if low == high else f"{low}:{high + 1}" for low, high in spans])

    def _name(self, index: Sequence[object]) -> str:
        place = self.array.place
        return subscript(self.array.name, index) + (f" of {place}" if place else "")


class Window:
    """A view, as one operation uses it. Bounds are checked here, since an unused view may lie anywhere."""

    def __init__(self, program: Program, op: ir.Op, value: ir.Value) -> None:
        view = ir.View.of(value)
        self.shape, self.dtype = view.shape, value.dtype.numpy
        self._op, self._axes = op, view.axes
        self._base = program.slot(view.base)
        self._starts, self._extents = program.reader(view.starts), program.reader(view.extents)
        self._remap, self._remapping = view.remap, program.reader(view.remap.operands)
        along = [[j for j, axis in enumerate(view.axes) if axis.base == d] for d in range(len(view.starts))]
        spare = [j for j, axis in enumerate(view.axes) if axis.base is None]
        self._is_sliced = (
            not (view.is_gather or view.remap)
            and all(len(js) <= 1 and all(view.axes[j].step for j in js) for js in along)
            and all(view.shape[j] == 1 for j in spare)
        )
        self._moves = [(js[0], view.axes[js[0]].step) if js else (None, 0) for js in along]
        self._tail = (*[None] * len(spare), ...)
        natural = [j for js in along for j in js] + spare
        self._order = None if natural == sorted(natural) else tuple(np.argsort(natural).tolist())

    def locate(self, frame: Frame, limits: Sequence[int] | None = None) -> Region | None:
        """The elements within the view's extents and `limits`, or None if there are none."""
        extents = tuple(self._extents(frame))
        if limits is not None:
            extents = tuple(map(min, extents, limits))
        if extents and min(extents) <= 0:
            return None
        array, starts = frame[self._base], self._starts(frame)
        if not self._is_sliced:
            return self._gather(frame, array, starts, extents)
        key: list[Any] = []
        for start, (axis, step), size in zip(starts, self._moves, array.data.shape, strict=True):
            last = start if axis is None else start + (extents[axis] - 1) * step
            if not (0 <= start < size and 0 <= last < size):
                return self._gather(frame, array, starts, extents)  # which names the first element outside
            if axis is None:
                key.append(start)
            else:
                key.append(slice(start, last + 1 if step > 0 else last - 1 if last else None, step))
        return Region(array, (*key, *self._tail), self._order, extents)

    def pad(self, region: Region | None) -> Tile:
        """A new tile of the region's elements, with zeros past them."""
        if region is not None and region.extents == self.shape:
            return region.read().copy()
        tile = np.zeros(self.shape, self.dtype)
        if region is not None:
            tile[region.box] = region.read()
        return tile

    def _gather(self, frame: Frame, array: Array, starts: Sequence[Any], extents: ir.Shape) -> Region | None:
        if not starts:  # an array without axes needs one, for its element to be repeated along
            written = None if array.written is None else array.written[None]
            array, starts = replace(array, data=array.data[None], written=written), [0]
        box = tuple(map(slice, extents))
        indices = [start[box] if isinstance(start, np.ndarray) else np.int64(start) for start in starts]
        for line, axis in zip(np.indices(extents, sparse=True), self._axes, strict=True):
            if axis.base is not None:
                indices[axis.base] = indices[axis.base] + line * axis.step
        shape, places = array.data.shape, None
        if self._remap:
            is_real = np.broadcast_to(self._resolve(frame, indices), extents)
            indices = indices[: len(shape)]
            if not is_real.any():
                return None
            if not is_real.all():
                places = np.nonzero(is_real)
                indices = [np.broadcast_to(index, extents)[places] for index in indices]
                extents = places[0].shape
        key = [np.broadcast_to(index, extents) for index in indices]
        if any(index.min() < 0 or index.max() >= size for index, size in zip(indices, shape, strict=True)):
            outside = np.any([(i < 0) | (i >= size) for i, size in zip(key, shape, strict=True)], axis=0)
            element = subscript(array.name, [index.flat[np.argmax(outside)] for index in key])
            text = f"out of bounds: {frame[THREAD]} reaches {element}, but its shape is {shape}"
            raise OutOfBounds(Remark(text, self._op.location))
        return Region(array, (*key, ...), None, extents, places)

    def _resolve(self, frame: Frame, indices: list[Any]) -> Any:
        """Adds the digits of merged axes to `indices`, and says which elements are not padding."""
        numbers = dict(zip(self._remap.operands, self._remapping(frame), strict=True))
        rank = len(indices) - len(self._remap.merges)
        for axis, merge in reversed([x for x in enumerate(self._remap.merges, rank) if x[1].digits]):
            rest, (highest, *lower) = indices[axis], merge.digits
            for digit in reversed(lower):
                rest, place = np.divmod(rest, numbers[digit.places])
                indices[digit.axis] = indices[digit.axis] + place * digit.step
            indices[highest.axis] = indices[highest.axis] + rest * highest.step
        is_real = np.True_
        for axis, low, high in self._remap.fences:
            is_real = is_real & (indices[axis] >= numbers[low]) & (indices[axis] < numbers[high])
        return is_real
