"""Runs emitted MSL on the CPU, through the real launcher.

Inside `running()`, `torch.mps.compile_shader` is a stand-in, and `to_mps` makes tensors that it takes.
g++ compiles the source against `metal.h`. The CUDA shim's runtime runs the threads and checks each access.

It does not model Apple's compiler, timing, memory ordering, flushed subnormals, or its functions' rounding.
"""

from contextlib import contextmanager
from unittest import mock

import torch

import tilewright as tw
from metal_shim.shaders import Library, MpsTensor
from tilewright.language.nesting import is_nested, mapped

_ABSENT = (
    "is an explicit kernel",
    "has no float64",
    "has no atomics on",
    "cannot print",
    "has no metal body",
)


@contextmanager
def running():
    with mock.patch.object(torch.mps, "compile_shader", Library):
        yield


class allocating(torch.overrides.TorchFunctionMode):
    """Inside it, `torch.empty(..., device="mps")` and its kin give what `to_mps` does."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if str(kwargs.get("device")).startswith("mps"):
            return to_mps(func(*args, **{**kwargs, "device": "cpu"}))
        return func(*args, **kwargs)


def to_mps(x):
    """The same memory. Its storage must start on a 16-byte boundary, as a Metal buffer does."""
    if is_nested(x):
        return mapped(lambda _, item: to_mps(item), "", x)
    if not isinstance(x, torch.Tensor):
        return x
    assert x.untyped_storage().data_ptr() % 16 == 0
    return x.as_subclass(MpsTensor)


def call(kernel, /, *args, **constants):
    with running():
        kernel(*map(to_mps, args), **{name: to_mps(x) for name, x in constants.items()})


def is_absent_feature(error):
    """Whether the error refuses one of the things that docs/metal.md says Metal does not have."""
    return isinstance(error, tw.CompileError) and any(text in error.message for text in _ABSENT)
