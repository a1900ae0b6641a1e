"""The `cuda` target: compiles kernels with NVRTC, through the disk cache, and runs them on a GPU."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from dataclasses import replace
from typing import Protocol

from tilewright import ir, passes
from tilewright.backends import cuda, launching
from tilewright.runtime import disk_cache
from tilewright.runtime.executors import Compiled, Program, is_debugging


def compile_for(kernel: ir.Kernel, target: str) -> Compiled:
    lowered = passes.lower(kernel, passes.architecture(target), is_debugging())
    module = cuda.emit(lowered)
    binary = cuda.compile_module(module)
    return Compiled(
        target,
        binary.registers,
        max((function.shared_bytes for function in module.functions), default=0),
        binary.spills,
        binary.warnings,
        ir.format_kernel(kernel),
        ir.format_kernel(lowered.scheduled),
        module.source,
        binary.ptx,
    )


class Chip(Protocol):
    """What compiling needs to know of a GPU."""

    @property
    def architecture(self) -> str: ...

    @property
    def shared_bytes(self) -> int: ...


def build(kernel: ir.Kernel, architecture: str, gpu: Chip | None = None) -> tuple[cuda.Module, bytes]:
    """A kernel's module and machine code, from the disk cache if they are there.

    For a `gpu` newer than the architecture, the same source is assembled for that GPU.
    """
    debug, target = is_debugging(), passes.architecture(architecture)
    chip = gpu.architecture if gpu else architecture
    target = replace(target, shared_bytes=min(target.shared_bytes, gpu.shared_bytes)) if gpu else target
    # Errors at run time quote source lines, which the IR's text does not hold.
    quoted = [kernel.location, *(op.location for op in kernel.body.walk() if debug)]
    name = disk_cache.key(
        ir.format_kernel(kernel), repr(target), chip, _compiler_identity(), repr((debug, quoted))
    )
    if (payload := disk_cache.read(name)) is None:
        module = replace(cuda.emit(passes.lower(kernel, target, debug)), architecture=chip)
        binary = cuda.compile_module(module)
        payload = cuda.pack(replace(module, spills=binary.spills), binary.cubin)
        disk_cache.write(name, payload)
    return cuda.unpack(payload)


@functools.cache
def _compiler_identity() -> str:
    """NVRTC's version, from its wheel's name if it can: loading it takes far longer than a cache hit."""
    for folder in sys.path:
        with contextlib.suppress(OSError, TypeError):
            if wheels := [name for name in os.listdir(folder) if name.startswith("nvidia_cuda_nvrtc")]:
                return " ".join(sorted(wheels))
    return cuda.compiler_version()


class Cuda:
    """Runs a kernel on a GPU, through the disk cache."""

    def __init__(self, architecture: str | None, device: str | None) -> None:
        self.gpu = gpu_of(device)
        self.architecture = architecture or self.gpu.architecture
        _check_runs(self.architecture, self.gpu.architecture)
        self.sm_count = self.gpu.sm_count

    def load(self, kernel: ir.Kernel) -> Program:
        program = cuda.Program(*build(kernel, self.architecture, self.gpu), self.gpu)
        return launching.CacheableProgram(program.prepare, program.write)

    def synchronize(self) -> None:
        self.gpu.synchronize()


def _check_runs(architecture: str, chip: str) -> None:
    """Code runs on its own chip and later ones, except that Hopper's own features are on no other."""
    if not architecture.startswith("sm_"):
        raise ir.DeviceError(f"code for {architecture} cannot run on a CUDA GPU")
    wanted, found = (int(name.removeprefix("sm_").removesuffix("a")) for name in (architecture, chip))
    if found < 80:
        raise ir.DeviceError(f"kernels need a GPU of sm_80 or later, and this one is {chip}")
    if wanted > found or (architecture.endswith("a") and architecture != chip):
        raise ir.DeviceError(f"code for {architecture} cannot run on this GPU, which is {chip}")


def gpu_of(device: str | None) -> cuda.Device:
    kind, _, index = (device or "cuda").partition(":")
    gpu = cuda.device(int(index) if index else None)
    if kind != "cuda":
        raise ir.ArgumentError(f"this target needs tensors on a GPU, but these are on {device}")
    return gpu
