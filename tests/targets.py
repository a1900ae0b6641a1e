"""The places where the tests run a kernel, behind one call that takes and fills CPU tensors."""

import ctypes
import functools
import re
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch

import metal_shim
import tilewright as tw
from tilewright.language.nesting import flattened, is_nested, mapped

NAMES = ("sim", "sim:sm_90a", "sim:sm_80", "shim", "shim:sm_80", "cpu", "metal-shim", "cuda", "cuda:sm_80")
_KEPT_ALIGNMENT = 256
# Features that sm_80 lacks. Too little shared memory is none, since a fault of the allocator looks the same.
NOT_ON_SM_80 = re.compile(
    r"(a cluster|a register budget above the block's even share) needs sm_90a, and this is compiled for sm_80"
    r"|the tensor cores of sm_80 do not take float8_\w+; they need sm_89 or later"
)


@functools.cache
def has_hopper():
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


@dataclass(frozen=True)
class Target:
    name: str

    @property
    def device(self):
        return "cuda" if self.name.startswith("cuda") else "cpu"

    def run(self, kernel, *args, **constants):
        """Runs `kernel` here on CPU tensors, and leaves the results in them."""
        try:
            return self.run_without_skipping(kernel, *args, **constants)
        except tw.CompileError as error:
            if NOT_ON_SM_80.fullmatch(error.message):
                pytest.skip(error.message)
            raise

    def run_without_skipping(self, kernel, /, *args, **constants):
        if self.name.startswith("shim"):
            _install_shim()
        if self.name == "cpu":
            return _unless_explicit(kernel.on(self.name), *args, **constants)
        if self.name == "metal-shim":
            with skipping_what_metal_lacks(), mirrored([*args, *constants.values()], "cpu") as move:
                return metal_shim.call(
                    kernel, *map(move, args), **{name: move(x) for name, x in constants.items()}
                )
        if self.device == "cpu":
            return kernel.on(self.name)(*args, **constants)
        with mirrored([*args, *constants.values()], self.device) as move:
            kernel.on(self.name)(*map(move, args), **{name: move(x) for name, x in constants.items()})


def _unless_explicit(kernel, /, *args, **constants):
    try:
        kernel(*args, **constants)
    except tw.CompileError as error:
        if "is an explicit kernel" in error.message:
            pytest.skip("explicit kernels do not run here")
        raise


@contextmanager
def skipping_what_metal_lacks():
    try:
        yield
    except tw.CompileError as error:
        if metal_shim.is_absent_feature(error):
            pytest.skip(error.message)
        raise


@functools.cache
def _install_shim():
    import shim

    shim.install()


@contextmanager
def mirrored(values, device):
    """Copies the tensors' whole storages to `device`, and back at the end.

    Yields a function from a value to its twin, which keeps strides, alignment and overlaps. What lies
    around a view travels too, so a stray write shows.
    """
    storages = [
        x.untyped_storage() for x in flattened([("", values)]).values() if isinstance(x, torch.Tensor)
    ]
    ranges = []
    for low, high in sorted((s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages if s.nbytes()):
        if ranges and low < ranges[-1][1]:
            ranges[-1][1] = max(ranges[-1][1], high)
        else:
            ranges.append([low, high])
    pairs = []
    for low, high in ranges:
        here = torch.frombuffer((ctypes.c_char * (high - low)).from_address(low), dtype=torch.uint8)
        room = torch.empty(high - low + _KEPT_ALIGNMENT, dtype=torch.uint8, device=device)
        there = room[(low - room.data_ptr()) % _KEPT_ALIGNMENT :][: high - low]
        pairs.append((here, there.copy_(here)))

    def move(x):
        if is_nested(x):
            return mapped(lambda _, item: move(item), "", x)
        if not isinstance(x, torch.Tensor):
            return x
        if not x.numel():
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
        here, there = next(pair for pair in pairs if 0 <= x.data_ptr() - pair[0].data_ptr() < len(pair[0]))
        offset = (there.storage_offset() + x.data_ptr() - here.data_ptr()) // x.itemsize
        twin = torch.empty(0, dtype=x.dtype, device=device)
        return twin.set_(there.untyped_storage(), offset, x.shape, x.stride())

    def copy_back():
        for here, there in pairs:
            here.copy_(there)

    try:
        yield move
    except (tw.ArgumentError, tw.CompileError, tw.ExecutionError):
        copy_back()  # so that a test can see what a refused or failed call wrote
        raise
    copy_back()
