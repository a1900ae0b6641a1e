"""A stand-in for `torch.mps.compile_shader`, which takes what PyTorch's takes and launches on the host."""

import ctypes
from pathlib import Path

import numpy as np
import torch

from metal_shim import translate
from shim import Fault, build, device

_HEADER = Path(__file__).with_name("metal.h")
_handles = {}


class MpsTensor(torch.Tensor):
    """A CPU tensor that answers as one on mps does."""

    @property
    def device(self):
        return torch.device("mps", 0)

    is_mps, is_cpu = True, False

    def data_ptr(self):
        """The address of a small Metal object, plus the offset in its buffer."""
        handle = _handles.setdefault(self.untyped_storage().data_ptr(), 0x6000_0000 + 320 * len(_handles))
        return handle + self.storage_offset() * self.itemsize

    def new_empty(self, *size, dtype=None):
        poisoned = super().new_empty(*size, dtype=dtype)
        poisoned.view(-1).view(torch.uint8).fill_(0xFF)
        return poisoned


def _bytes_of(x, word):
    """The range of addresses that a kernel may touch, widened to whole words of that size."""
    low = x.untyped_storage().data_ptr() + x.storage_offset() * x.itemsize
    high = (
        low + (1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))) * x.itemsize
    )
    return low, (low - low % word, high + -high % word)


class Shader:
    thread_execution_width = 32

    def __init__(self, entry, function, text):
        if (
            function.threadgroup_bytes > 32 * 1024
            or len(function.spaces) > 31
            or function.most_threads > 1024
        ):
            raise RuntimeError(f"there can be no pipeline for {function}")
        self._entry, self._function, self._text = entry, function, text

    def __call__(self, *arguments, threads, group_size):
        function, word = self._function, 4 if "atomic_on_half" in self._text else 1
        if group_size > function.most_threads:
            raise ValueError(f"a threadgroup has at most {function.most_threads} threads")
        if not 0 < threads < 1 << 32 or threads % group_size or group_size % 32:
            raise Fault(f"a dispatch of {threads} threads in groups of {group_size}")
        buffers = [self._buffer(x, space) for x, space in zip(arguments, function.spaces, strict=True)]
        addresses, ranges = zip(*(_bytes_of(x, word) for x in buffers), strict=True)
        table, memory = np.array(addresses, np.uint64), np.array(ranges, np.uint64)
        failure = device.run(
            function=ctypes.cast(self._entry, ctypes.c_void_p),
            arguments=table.ctypes.data,
            argument_bytes=table.nbytes,
            memory=memory.ctypes.data,
            ranges=len(memory),
            blocks=threads // group_size,
            threads=group_size,
            cluster=1,
            shared_bytes=function.threadgroup_bytes,
            resident_blocks=2,
            seconds=60,
        )
        if failure:
            raise Fault(build.explain(failure, self._text, _HEADER))

    @staticmethod
    def _buffer(x, space):
        if space == "device" and isinstance(x, MpsTensor) and x.numel():
            return x
        if space == "constant" and type(x) is list and 0 < len(x) <= 512 and all(type(n) is int for n in x):
            return torch.tensor(x, dtype=torch.int64)
        raise RuntimeError(f"a {space} buffer cannot be bound to {type(x).__name__}")


class Library:
    def __init__(self, source):
        self._text, self._functions = translate.to_host(source)
        self._code = build.load(self._text, _HEADER)

    def __getattr__(self, name):
        if name not in self._functions:
            raise RuntimeError(f"the library has no function {name}")
        return Shader(self._code[f"enter_{name}"], self._functions[name], self._text)
