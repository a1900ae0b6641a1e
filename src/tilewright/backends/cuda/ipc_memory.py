"""GPU memory that processes share.

It is CUDA's virtual-memory form of IPC, since only that lets a process choose where its peers' memory lies.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from tilewright.backends.cuda.driver import Device, _call

# The driver's constants, from cuda.h.
_PINNED = _FILE_DESCRIPTOR = _ON_DEVICE = 1
_READ_AND_WRITE = 3
_MIN_GRANULARITY = 0
_NO_FLAGS = c_uint64(0)


def _properties(device: Device) -> bytes:
    """A CUmemAllocationProp."""
    return struct.pack("<4i16x", _PINNED, _FILE_DESCRIPTOR, _ON_DEVICE, device.index)


def granularity(device: Device) -> int:
    with device.current():
        _call(
            "cuMemGetAllocationGranularity",
            byref(size := c_size_t()),
            _properties(device),
            _MIN_GRANULARITY,
        )
    return size.value


class Mapping:
    """Each rank's `stride` bytes, side by side from `address`."""

    def __init__(self, device: Device, stride: int) -> None:
        self._device, self._stride, self._undo = device, stride, ExitStack()
        self._own, self.address = c_uint64(), 0
        with device.current():
            _call("cuMemCreate", byref(self._own), c_size_t(stride), _properties(device), _NO_FLAGS)
        self._undo.callback(_call, "cuMemRelease", self._own)

    def export(self) -> int:
        """A file descriptor for this rank's memory, which the caller closes."""
        descriptor = c_int(-1)
        with self._device.current():
            _call("cuMemExportToShareableHandle", byref(descriptor), self._own, _FILE_DESCRIPTOR, _NO_FLAGS)
        return descriptor.value

    def map(self, rank: int, descriptors: Sequence[int]) -> None:
        """Maps all the ranks' memory, and zeroes this one's."""
        base, stride, whole = c_uint64(), c_size_t(self._stride), c_size_t(self._stride * len(descriptors))
        later: Callable[..., object] = self._undo.callback
        with self._device.current():
            _call("cuMemAddressReserve", byref(base), whole, c_size_t(0), c_uint64(0), _NO_FLAGS)
            later(_call, "cuMemAddressFree", base, whole)
            access = struct.pack("<3i", _ON_DEVICE, self._device.index, _READ_AND_WRITE)
            for peer, descriptor in enumerate(descriptors):
                handle, at = self._own, c_uint64(base.value + peer * self._stride)
                if peer != rank:
                    handle = c_uint64()
                    _call(
                        "cuMemImportFromShareableHandle",
                        byref(handle),
                        c_void_p(descriptor),
                        _FILE_DESCRIPTOR,
                    )
                    later(_call, "cuMemRelease", handle)
                _call("cuMemMap", at, stride, c_size_t(0), handle, _NO_FLAGS)
                later(_call, "cuMemUnmap", at, stride)
                _call("cuMemSetAccess", at, stride, access, c_size_t(1))
            _call("cuMemsetD8_v2", c_uint64(base.value + rank * self._stride), 0, stride)
            _call("cuCtxSynchronize")
        later(_call, "cuCtxSynchronize")  # unmapping does not wait for kernels
        self.address = base.value

    def close(self) -> None:
        """The driver frees a rank's memory once no process maps it."""
        with self._device.current():
            self._undo.close()
