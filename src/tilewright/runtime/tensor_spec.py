"""How an array lies in memory, and what a kernel may assume of that."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright import ir
from tilewright.frontend import TensorKind
from tilewright.ir.facts import SMALL

VECTOR_BYTES = 16  # the widest access, and the alignment that TMA needs
_LARGE = 1 << 46
MAX_ENUMERATED = 1 << 22
LONG, UNIT, ALIGNED, FORWARD = 1, 2, 4, 8  # what is known of an axis


class TensorSpec:
    """An element type, sizes and strides. Strides count elements.

    `traits` is all that a kernel is specialised on. Only alignment counts, so sizes that agree in it compile
    nothing new. `slots` are the sizes and strides that the kernel is given. `reach` is the first byte that
    the array covers and the one after its last, counted from its address.
    """

    __slots__ = ("dtype", "reach", "shape", "slots", "strides", "traits")

    def __init__(self, dtype: ir.DType, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
        # `call_cache.kernel_entry` writes these rules out again, and a test holds the two together.
        itemsize = dtype.itemsize
        vector, unit = VECTOR_BYTES // itemsize, -1
        for axis, stride in enumerate(strides):
            if stride == 1 and (unit < 0 or shape[axis] > 1 or shape[unit] <= 1):
                unit = axis
        is_empty = 0 in shape
        traits: list[Any] = [dtype, is_empty]
        slots, low, high = list(shape), 0, 1
        for axis, n in enumerate(shape):
            # The stride of an axis of one element is never used, so it may as well be an aligned one.
            stride = strides[axis] if n > 1 or axis == unit else vector
            if axis == unit:
                known = UNIT if n % vector else UNIT | ALIGNED
            else:
                known = (0 if stride % vector else ALIGNED) | (FORWARD if stride >= 0 else 0)
            traits.append(known | LONG if n > SMALL else known)
            slots.append(stride)
            if stride > 0:
                high += (n - 1) * stride
            else:
                low += (n - 1) * stride
        self.dtype, self.shape, self.strides = dtype, shape, strides
        self.traits, self.slots = tuple(traits), slots
        self.reach = (0, 0) if is_empty else (low * itemsize, high * itemsize)

    def kind(self, is_aligned: bool, group: int) -> TensorKind:
        _, is_empty, *axes = self.traits
        vector, sizes, strides = VECTOR_BYTES // self.dtype.itemsize, [], []
        for known in axes:
            multiple = vector if known & ALIGNED else 1
            most = _LARGE if known & LONG else SMALL
            sizes.append(ir.Facts(int(not is_empty), most, multiple if known & UNIT else 1))
            least = 0 if known & FORWARD else -_LARGE
            strides.append(ir.Facts.exactly(1) if known & UNIT else ir.Facts(least, _LARGE, multiple))
        alignment = VECTOR_BYTES if is_aligned else self.dtype.itemsize
        return TensorKind(self.dtype, tuple(sizes), tuple(strides), alignment, group)

    def repeats_elements(self) -> bool:
        """Whether two indices name one element. A large array that is no slice of a dense one counts too."""
        count = math.prod(self.shape)
        if count * self.dtype.itemsize > self.reach[1] - self.reach[0]:
            return True
        if not count or len(self.shape) < 2:
            return False
        axes = sorted([(abs(stride), n) for n, stride in zip(self.shape, self.strides, strict=True) if n > 1])
        covered = 0
        for stride, n in axes:
            if stride <= covered:
                return count > MAX_ENUMERATED or _count_distinct(axes) < count
            covered += (n - 1) * stride
        return False


def _count_distinct(axes: Sequence[tuple[int, int]]) -> int:
    return len(np.unique(functools.reduce(np.add.outer, [np.arange(n) * stride for stride, n in axes])))


spec_of = functools.lru_cache(maxsize=256)(TensorSpec)
