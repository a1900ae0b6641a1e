"""The memory behind a window. It has no name, so it goes when the last process that maps it does."""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref
from collections.abc import Callable, Sequence

import torch

from tilewright import ir
from tilewright.backends import cuda
from tilewright.backends.cuda import ipc_memory
from tilewright.torch_internals import storage_at

Swap = Callable[[int], contextlib.AbstractContextManager[Sequence[int]]]  # one descriptor for each rank's


def granularity(device: torch.device) -> int:
    return ipc_memory.granularity(cuda.device(device.index)) if device.type == "cuda" else mmap.PAGESIZE


def share(device: torch.device, rank: int, size: int, stride: int, swap: Swap) -> torch.UntypedStorage:
    """`stride` zeroed bytes of each of `size` ranks, side by side."""
    if size * stride > _capacity(device, size):
        raise ir.DeviceError(f"{size} parts of {stride:,} bytes are more than all the memory that there is")
    if device.type == "cpu":
        descriptor = os.memfd_create("tilewright-window")
        with swap(descriptor) as descriptors:
            if rank == 0:  # running out of memory later would be a bus error
                os.posix_fallocate(descriptor, 0, size * stride)
            else:
                os.ftruncate(descriptors[0], size * stride)
            return torch.frombuffer(
                mmap.mmap(descriptors[0], size * stride), dtype=torch.uint8
            ).untyped_storage()
    mapping = ipc_memory.Mapping(cuda.device(device.index), stride)
    try:
        with swap(mapping.export()) as descriptors:
            mapping.map(rank, descriptors)
    except BaseException:
        _close(mapping)
        raise
    storage: torch.UntypedStorage = storage_at(mapping.address, device, size * stride)
    storage.__dict__["owner"] = owner = _Owner()
    weakref.finalize(owner, _close, mapping).atexit = False
    return storage


def _capacity(device: torch.device, size: int) -> int:
    if device.type == "cuda":
        return size * int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


class _Owner:
    """Lives as long as a storage, whose attributes torch keeps while any tensor uses it."""


def _close(mapping: ipc_memory.Mapping) -> None:
    with contextlib.suppress(ir.DeviceError):  # after a fault, the driver refuses every call
        mapping.close()
