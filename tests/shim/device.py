"""A stand-in for `cuda.Device` that refuses what the driver refuses, and launches on the host."""

import ctypes
import os
import struct
import threading
from contextlib import nullcontext

import numpy as np

from shim import build, chips, translate
from shim.errors import Fault
from tilewright.backends.cuda import driver

_MAP = struct.Struct("<12Q8H16x")  # `Map` in runtime/machine.h
_SWEEPS = struct.Struct("<6h4B")  # its end
_MAP_MAGIC = 0x70616D
_ITEMSIZES = {0: 1, 1: 2, 2: 4, 4: 8, 6: 2, 7: 4, 9: 2}  # by `CUtensorMapDataType`
_SWIZZLE_BYTES = (0, 32, 64, 128)  # by `CUtensorMapSwizzle`
_launch_lock = threading.Lock()


class _Launch(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("function", "arguments", "memory")),
        *((name, ctypes.c_uint64) for name in ("argument_bytes", "ranges", "blocks", "threads", "cluster")),
        *((name, ctypes.c_uint64) for name in ("shared_bytes", "resident_blocks", "seed", "seconds")),
    ]


def run(**fields):
    """Makes a launch with these fields, and returns what went wrong, if anything."""
    launch = _Launch(**fields, seed=int(os.environ.get("TILEWRIGHT_SHIM_SEED", "0")))
    with _launch_lock:
        build.runtime().shim_launch(ctypes.byref(launch))
        return build.runtime().shim_failure().decode()


def _require(condition, message):
    if not condition:
        raise Fault(f"the driver would refuse this: {message}")


class Device:
    """`memory` lists the address ranges that a kernel may touch. `seconds` limits a launch's CPU time."""

    index = 0
    is_only_one = False
    sm_count = 4
    bandwidth = 3.4

    def __init__(self, seconds=60, architecture="sm_90a"):
        self.seconds = seconds
        self.architecture, self.shared_bytes = architecture, chips.most_shared_bytes(architecture)
        self.memory = []
        self._host_memory = []

    def current_index(self):
        return self.index

    def current_stream(self, index):
        return 0

    def current(self):
        return nullcontext()

    def is_capturing(self):
        return False

    def synchronize(self):
        return

    def allocate(self, nbytes):
        owner = np.full(nbytes + 512, 0xFF, np.uint8)
        pointer = owner.ctypes.data + -owner.ctypes.data % 512
        self.memory.append((pointer, pointer + nbytes))
        return pointer, owner

    def host_words(self, count):
        words = np.zeros(count, np.int64)
        self._host_memory.append((words.ctypes.data, words.ctypes.data + words.nbytes))
        return words

    def load(self, code, functions):
        """`code` is the CUDA source, where a GPU would take a cubin."""
        chips.check_features(self.architecture, code.decode(), functions)
        for function in functions:
            _require(function.shared_bytes <= self.shared_bytes, f"{function.shared_bytes} shared bytes")
            _require(0 < function.threads <= 1024, f"{function.threads} threads a block")
            _require(function.threads % 32 == 0, f"{function.threads} threads are not whole warps")
            _require(function.threads * function.min_registers <= 1 << 16, "too many registers a block")
            _require(0 < function.cluster <= 8, f"a cluster of {function.cluster}")
            _require(translate.argument_bytes(function) <= 4096, "more than 4,096 bytes of arguments")
        text = translate.to_host(code.decode(), functions)
        library = build.load(text)
        return [(library[function.name], function, text) for function in functions]

    # The real one, so that what it tells the driver is tested without a GPU.
    map_encoder = driver.Device.map_encoder

    def _encode(self, out, element, rank, address, sizes, strides, box, steps, interleave, swizzle, _, fill):
        """`cuTensorMapEncodeTiled`."""
        sizes, box = struct.unpack(f"{rank}Q", sizes), struct.unpack(f"{rank}I", box)
        strides, pointer = struct.unpack_from(f"{rank - 1}Q", strides), address.value
        itemsize, swizzle = _ITEMSIZES[element], _SWIZZLE_BYTES[swizzle]
        inner = box[0] * itemsize
        assert struct.unpack(f"{rank}I", steps) == (1,) * rank and not interleave and not fill
        _require(1 <= rank <= 5, f"a tensor map of rank {rank}")
        _require(pointer and pointer % 16 == 0, f"a tensor map's base is {pointer or 0:#x}")
        _require(all(0 < size <= 1 << 32 for size in sizes), f"a tensor map's sizes are {sizes}")
        _require(all(s < 1 << 40 and s % 16 == 0 for s in strides), f"a map's strides are {strides}")
        _require(all(0 < size <= 256 for size in box), f"a box of {box}")
        _require(inner % 16 == 0, f"a box's rows have {inner} bytes")
        _require(not swizzle or inner <= swizzle, f"rows of {inner} bytes exceed the swizzle")
        if inner < swizzle:
            raise Fault(f"how rows of {inner} bytes lie in a swizzle of {swizzle} is not established")
        shape = [n for axes in (sizes, (itemsize, *strides), box) for n in (*axes, *[0] * (5 - rank))]
        packed = _MAP.pack(_MAP_MAGIC | element << 32, pointer, *shape, rank, itemsize, swizzle)
        ctypes.memmove(out, packed, _MAP.size)
        return 0

    def _encode_im2col(self, out, element, rank, address, sizes, strides, lower, upper, columns, rows, *rest):
        """`cuTensorMapEncodeIm2col`."""
        _require(3 <= rank <= 5, f"an im2col map of rank {rank}")
        lower, upper = (struct.unpack(f"{rank - 2}i", corner) for corner in (lower, upper))
        first, *steps, last = struct.unpack(f"{rank}I", rest[0])
        limit, between = {3: 1 << 15, 4: 128, 5: 16}[rank], struct.unpack(f"{rank}Q", sizes)[1:-1]
        _require(all(-limit <= n < limit for n in lower + upper), f"corners of {lower} and {upper}")
        _require(all(a < n + b for a, b, n in zip(lower, upper, between, strict=True)), "nothing to sweep")
        _require(first == last == 1 and all(0 < step <= 8 for step in steps), f"steps of {steps}")
        ones = [1] * rank
        box, unit = (struct.pack(f"{rank}I", *numbers) for numbers in ([columns, rows, *ones[2:]], ones))
        self._encode(out, element, rank, address, sizes, strides, box, unit, *rest[1:])
        sweeps = _SWEEPS.pack(*(n for part in (lower, upper, steps) for n in (*part, 0, 0)[:3]), True)
        ctypes.memmove(out, ctypes.string_at(out, _MAP.size - len(sweeps)) + sweeps, _MAP.size)
        return 0

    def launch(self, config, handle, arguments, extra):
        entry, function, text = handle
        blocks, grid_y, grid_z, threads, block_y, block_z, shared_bytes = struct.unpack_from("<7I", config)
        _require(0 < blocks < 1 << 31 and grid_y == grid_z == 1, f"a grid of {blocks, grid_y, grid_z}")
        _require(blocks % function.cluster == 0, f"{blocks} blocks in clusters of {function.cluster}")
        _require((threads, block_y, block_z) == (function.threads, 1, 1), f"a block of {threads} threads")
        _require(shared_bytes <= function.shared_bytes, f"{shared_bytes} shared bytes exceed the limit set")
        memory = np.array(self.memory + self._host_memory, np.uint64)
        failure = run(
            function=ctypes.cast(entry, ctypes.c_void_p),
            arguments=ctypes.cast(arguments, ctypes.POINTER(ctypes.c_void_p))[0],
            argument_bytes=translate.argument_bytes(function),
            memory=memory.ctypes.data,
            ranges=len(memory),
            blocks=blocks,
            threads=threads,
            cluster=function.cluster,
            shared_bytes=shared_bytes,
            resident_blocks=self.sm_count,
            seconds=self.seconds,
        )
        if failure:
            raise Fault(f"{function.name}: {build.explain(failure, text)}")
        return 0
