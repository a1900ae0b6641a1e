"""A copy of a call's memory in which strides, alignment and overlaps are as they were."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch

from tilewright.harness.guard_bands import BAND_BYTES, BITS
from tilewright.ir.integers import merge_overlaps, round_up
from tilewright.runtime import executors
from tilewright.runtime.arguments import Array
from tilewright.runtime.executors.cuda import Cuda

_BAND = 0xFF  # NaN in every float type, so a stray read shows as well
_INTEGER_POISON = 0xA5


def take(arrays: Sequence[Array], executor: executors.Executor) -> tuple[torch.Tensor, list[Array]]:
    """The bytes, on the CPU and between guard bands, and the arrays with offsets for addresses."""
    blocks = merge_overlaps(span(x) for x in arrays if x.reach[1])
    starts, end = [], 0
    for low, high in blocks:
        starts.append(round_up(end, BAND_BYTES) + BAND_BYTES + low % BAND_BYTES)
        end = starts[-1] + high - low
    memory = torch.full(((end // BAND_BYTES + 2) * BAND_BYTES,), _BAND, dtype=torch.uint8, device="cpu")
    gpu = executor.gpu if isinstance(executor, Cuda) else None
    for (low, high), start in zip(blocks, starts, strict=True):
        with gpu.mirrored([(low, high)], ()) if gpu else contextlib.nullcontext([0]) as (shift,):
            ctypes.memmove(memory.data_ptr() + start, low + shift, high - low)

    def offset(x: Array) -> int:
        moves = (
            start - low for (low, high), start in zip(blocks, starts, strict=True) if low <= x.pointer < high
        )
        return x.pointer + next(moves) if x.reach[1] else x.pointer % BAND_BYTES

    return memory, [replace(x, pointer=offset(x), loan=None) for x in arrays]


def span(x: Array) -> tuple[int, int]:
    return x.pointer + x.reach[0], x.pointer + x.reach[1]


def is_read(x: Array, arrays: Sequence[Array], read: Collection[int]) -> bool:
    """Whether its memory meets that of an array which the kernel reads."""
    low, high = span(x)
    return any(span(arrays[i])[0] < high and low < span(arrays[i])[1] for i in read)


def view(memory: torch.Tensor, x: Array, dtype: torch.dtype | None = None) -> torch.Tensor:
    """An array in a snapshot. Torch has no negative strides, so such an axis comes reversed."""
    elements = memory.view(dtype or getattr(torch, x.dtype.name))
    return elements.as_strided(x.shape, [abs(n) for n in x.strides], span(x)[0] // x.dtype.itemsize)


def bits(memory: torch.Tensor, x: Array) -> torch.Tensor:
    return view(memory, x, BITS[x.dtype.itemsize])


def as_numpy(memory: torch.Tensor, x: Array) -> np.ndarray:
    strides = [n * x.dtype.itemsize for n in x.strides]
    return np.ndarray(x.shape, x.dtype.numpy, memory.numpy(), x.pointer, strides)


def poison(memory: torch.Tensor, x: Array) -> None:
    """So that an element which a candidate skips cannot pass because it was right already."""
    byte = _BAND if x.dtype.is_float else _INTEGER_POISON
    target = bits(memory, x)
    target.copy_(
        torch.full((x.dtype.itemsize,), byte, dtype=torch.uint8, device=memory.device).view(target.dtype)[0]
    )
