"""How a GPU window is mapped and released, against a stand-in for the driver."""

import contextlib
import ctypes
import gc
import struct
from types import SimpleNamespace

import pytest
import torch

import tilewright as tw
from tilewright.backends.cuda import ipc_memory
from tilewright.ranks import memory

BASE, STRIDE = 1 << 45, 2 << 20


class Driver:
    """Keeps what is held, and refuses the call named `broken`. An imported handle is its descriptor + 100."""

    def __init__(self, broken):
        self.broken, self.handles, self.reserved, self.mapped = broken, set(), {}, {}
        self.accessible, self.zeroed = set(), []

    def __call__(self, name, *args):
        if name == self.broken:
            raise tw.DeviceError(f"{name} failed")
        # ctypes would pass a bare integer as 32 bits.
        assert all(not isinstance(x, int) or 0 <= x < 4 for x in args)
        match name, *(x.value if isinstance(x, ctypes._SimpleCData) else getattr(x, "_obj", x) for x in args):
            case "cuMemCreate", handle, size, properties, 0:
                assert size == STRIDE and struct.unpack("8i", properties) == (1, 1, 1, 3, 0, 0, 0, 0)
                handle.value = 111
                self.handles.add(111)
            case "cuMemExportToShareableHandle", descriptor, 111, 1, 0:
                descriptor.value = 11
            case "cuMemImportFromShareableHandle", handle, descriptor, 1:
                handle.value = descriptor + 100
                self.handles.add(handle.value)
            case "cuMemAddressReserve", base, size, 0, 0, 0:
                base.value, self.reserved[BASE] = BASE, size
            case "cuMemMap", at, size, 0, handle, 0:
                assert handle in self.handles and at + size <= BASE + self.reserved[BASE]
                self.mapped[at] = handle
            case "cuMemSetAccess", at, _, access, 1:
                assert at in self.mapped and struct.unpack("3i", access) == (1, 3, 3)
                self.accessible.add(at)
            case "cuMemsetD8_v2", at, 0, size:
                self.zeroed.append((at, size))
            case "cuMemUnmap", at, _:
                del self.mapped[at]
            case "cuMemRelease", handle:
                self.handles.remove(handle)
            case "cuMemAddressFree", base, size:
                assert not self.mapped and self.reserved.pop(base) == size
            case call:
                assert call == ("cuCtxSynchronize",)


@pytest.mark.parametrize("broken", [None, "cuMemExportToShareableHandle", "cuMemSetAccess"])
def test_parts_lie_at_one_stride_and_all_is_released(broken, monkeypatch):
    monkeypatch.setattr(ipc_memory, "_call", driver := Driver(broken))
    monkeypatch.setattr(
        memory.cuda, "device", lambda i: SimpleNamespace(index=i, current=contextlib.nullcontext)
    )
    monkeypatch.setattr(memory, "_capacity", lambda *_: 1 << 40)
    with pytest.raises(tw.DeviceError, match=broken) if broken else contextlib.nullcontext():
        gpu = torch.device("cuda", 3)
        storage = memory.share(gpu, 1, 3, STRIDE, lambda own: contextlib.nullcontext([10, own, 12]))
        assert (storage.data_ptr(), storage.nbytes(), storage.device) == (BASE, 3 * STRIDE, gpu)
        assert driver.mapped == {BASE + rank * STRIDE: 110 + rank for rank in range(3)}
        assert driver.accessible == set(driver.mapped) and driver.zeroed == [(BASE + STRIDE, STRIDE)]
        del storage
        gc.collect()
    assert not (driver.handles or driver.mapped or driver.reserved)
