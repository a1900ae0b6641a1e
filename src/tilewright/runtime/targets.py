"""The places where a kernel can run, and the architectures that it can be compiled for."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from tilewright import ir, passes
from tilewright.backends import cuda, launching
from tilewright.runtime import cache, cpu, metal
from tilewright.runtime.arguments import Array
from tilewright.sim import interpreter

NOMINAL_SM_COUNT = 132  # what `compile` shows to asserts, since it has no device to ask

Launcher = launching.Launcher
Program = Callable[[Sequence[ir.Number], Sequence[Array]], Launcher]  # takes slots and arrays like a call's


class Executor(Protocol):
    """One way to run kernels on one device."""

    sm_count: int

    def load(self, kernel: ir.Kernel) -> Program: ...

    def synchronize(self) -> None: ...


@dataclass(frozen=True)
class Compiled:
    """A kernel compiled for an architecture. With several launches, each figure is the greatest."""

    target: str
    registers: int
    shared_bytes: int
    spills: int
    """Bytes that each thread stores to local memory for want of registers."""
    warnings: tuple[str, ...]
    """What the assembler says it had to slow down, such as MMAs that it serialised."""
    ir: str = field(repr=False)
    scheduled_ir: str = field(repr=False)
    source: str = field(repr=False)
    ptx: str = field(repr=False)


# Every launch asks. The dict behind os.environ answers ten times sooner than os.environ does.
debug_setting: Callable[[], object] = (
    functools.partial(vars(os.environ)["_data"].get, os.environ.encodekey("TILEWRIGHT_DEBUG"))
    if "_data" in getattr(os.environ, "__dict__", ())
    else functools.partial(os.getenv, "TILEWRIGHT_DEBUG")
)


def written_arguments(kernel: ir.Kernel) -> list[int]:
    """The places, among a call's arrays, of those that the kernel writes."""
    tensors = ir.tensors_touched(kernel.body.ops, written=True)
    return sorted({tensor.definition.attrs["index"] for tensor in tensors} - {None})


def is_debugging() -> bool:
    return os.environ.get("TILEWRIGHT_DEBUG", "") not in ("", "0")


def resources(compiled: Compiled) -> str:
    """What a kernel takes of its target, in words."""
    match compiled.target.partition(":")[0]:
        case "cpu":
            return f"{compiled.shared_bytes:,} bytes of scratch memory a thread"
        case "metal":
            return f"{compiled.shared_bytes:,} bytes of threadgroup memory"
    return (
        f"{compiled.registers} registers a thread, "
        f"{compiled.shared_bytes:,} bytes of shared memory, {compiled.spills:,} bytes spilled"
    )


def compile_for(kernel: ir.Kernel, target: str) -> Compiled:
    if str(target).partition(":")[0] == "cpu":
        built, _ = cpu.compile_for(kernel, cpu.instruction_set(target.partition(":")[2]))
        listings = ir.format_kernel(kernel), ir.format_kernel(built.kernel), built.source, ""
        return Compiled(target, 0, built.scratch_bytes, 0, (), *listings)
    if target == "metal":
        shared_bytes, warnings, scheduled, source = metal.compile_for(kernel)
        return Compiled(target, 0, shared_bytes, 0, warnings, ir.format_kernel(kernel), scheduled, source, "")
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


class Simulator:
    """Runs a kernel as written, or as it is scheduled for an architecture."""

    sm_count = interpreter.SM_COUNT

    def __init__(self, architecture: str | None, device: str | None) -> None:
        self.name = f"sim:{architecture}" if architecture else "sim"
        self._architecture = passes.architecture(architecture) if architecture else None
        self._gpu = None if device in ("cpu", None) else _gpu(device)

    def load(self, kernel: ir.Kernel) -> Program:
        return self.interpreted(self.scheduled(kernel))

    def scheduled(self, kernel: ir.Kernel) -> ir.Kernel:
        return passes.lower(kernel, self._architecture).scheduled if self._architecture else kernel

    def interpreted(self, program: ir.Kernel, **options: Any) -> Program:
        """`options` are those of `interpreter.run`."""
        written = written_arguments(program)

        def run(parameters: Sequence[ir.Number], arrays: Sequence[Array], pointers: list[int]) -> None:
            ranges = [(p + x.reach[0], p + x.reach[1]) for x, p in zip(arrays, pointers, strict=True)]
            if self._gpu is None:
                return interpreter.run(program, parameters, list(map(_as_numpy, arrays, pointers)), **options)
            with self._gpu.mirrored(ranges, written) as shifts:
                interpreter.run(
                    program,
                    parameters,
                    [_as_numpy(x, p + s) for x, p, s in zip(arrays, pointers, shifts, strict=True)],
                    **options,
                )

        return lambda parameters, arrays: functools.partial(run, parameters, arrays)

    def synchronize(self) -> None:
        return


def _as_numpy(x: Array, pointer: int) -> np.ndarray:
    low, high = x.reach
    if not high:
        return np.empty(x.shape, x.dtype.numpy)
    memory = memoryview((ctypes.c_char * (high - low)).from_address(pointer + low))
    return np.ndarray(
        x.shape, x.dtype.numpy, memory, -low, [stride * x.dtype.itemsize for stride in x.strides]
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
    name = cache.key(
        ir.format_kernel(kernel), repr(target), chip, _compiler_identity(), repr((debug, quoted))
    )
    if (payload := cache.read(name)) is None:
        module = replace(cuda.emit(passes.lower(kernel, target, debug)), architecture=chip)
        binary = cuda.compile_module(module)
        payload = cuda.pack(replace(module, spills=binary.spills), binary.cubin)
        cache.write(name, payload)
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
        self.gpu = _gpu(device)
        self.architecture = architecture or self.gpu.architecture
        _check_runs(self.architecture, self.gpu.architecture)
        self.sm_count = self.gpu.sm_count

    def load(self, kernel: ir.Kernel) -> Program:
        program = cuda.Program(*build(kernel, self.architecture, self.gpu), self.gpu)
        return launching.Sized(program.prepare, program.write, program.launch)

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


def _gpu(device: str | None) -> cuda.Device:
    kind, _, index = (device or "cuda").partition(":")
    gpu = cuda.device(int(index) if index else None)
    if kind != "cuda":
        raise ir.ArgumentError(f"this target needs tensors on a GPU, but these are on {device}")
    return gpu


EXECUTORS: dict[str, Callable[[str | None, str | None], Executor]] = {
    "sim": Simulator,
    "cuda": Cuda,
    "cpu": cpu.Cpu,
    "metal": metal.Metal,
}
_DEFAULTS = {"cpu": "cpu", "cuda": "cuda", "mps": "metal"}


def check_name(target: str) -> None:
    kind, _, architecture = str(target).partition(":")
    if kind not in EXECUTORS or not isinstance(target, str):
        raise ir.ArgumentError(
            f"unknown target {target!r}",
            hint=f"Choose from {', '.join(EXECUTORS)}; an architecture may follow, as in sim:sm_90a.",
        )
    if kind == "cpu":
        cpu.instruction_set(architecture)
    elif architecture:
        passes.architecture(architecture)


def default_target(device: str | None) -> str:
    target = _DEFAULTS[(device or "cpu").partition(":")[0]]
    return "sim" if target == "cpu" and not cpu.is_usable() else target


@functools.cache
def executor(target: str | None, device: str | None) -> Executor:
    """What runs kernels for a named target, or by default, when their tensors are on `device`."""
    if device is not None and device.partition(":")[0] not in _DEFAULTS:
        hint = "Tensors without memory suit only kernel.compile." * (device == "meta")
        raise ir.ArgumentError(f"a kernel cannot run on tensors that are on '{device}'", hint=hint)
    kind, _, architecture = (target or default_target(device)).partition(":")
    if kind != "metal" and (device or "").startswith("mps"):
        raise ir.ArgumentError(
            f"the {kind} target cannot reach tensors on {device}", hint="Pass their .cpu()."
        )
    return EXECUTORS[kind](architecture or None, device)


def compiler_version() -> str:
    return cuda.compiler_version()


def driver_version() -> str:
    """The newest CUDA that the driver runs. Raises DeviceError if there is no driver."""
    return "CUDA {}.{}".format(*cuda.driver_version())
