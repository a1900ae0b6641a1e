"""The Metal target: Apple's GPUs, through PyTorch's `mps` device."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ir
from tilewright.backends import metal
from tilewright.backends.launching import Launcher
from tilewright.passes.explain import explain
from tilewright.passes.remarks import Miss, merged, remark
from tilewright.passes.target import METAL
from tilewright.runtime import disk_cache
from tilewright.runtime.arguments import Array
from tilewright.runtime.executors import Compiled, Program


def build(kernel: ir.Kernel) -> metal.Module:
    """A kernel's module, from the disk cache if it is there."""
    name = disk_cache.key(ir.format_kernel(kernel), "metal")
    if (payload := disk_cache.read(name)) is None:
        payload = metal.pack(metal.emit(metal.lower(kernel)))
        disk_cache.write(name, payload)
    return metal.unpack(payload)


def compile_for(kernel: ir.Kernel) -> Compiled:
    lowered = metal.lower(kernel)
    module = metal.emit(lowered)
    warnings = tuple(
        f"{f.name} needs {f.scratch_bytes:,} bytes of scratch, which is more than threadgroup memory holds, "
        "so it uses device memory; smaller tiles would be faster"
        for f in module.functions
        if f.spills
    )
    shared_bytes = max((f.scratch_bytes for f in module.functions if not f.spills), default=0)
    listings = ir.format_kernel(kernel), ir.format_kernel(lowered.scheduled), module.source, ""
    overflows = []
    for nbytes in (f.scratch_bytes for f in module.functions if f.spills):
        miss = Miss(f"It needs {nbytes:,} bytes, more than threadgroup memory holds.", "Use smaller tiles.")
        overflows.append(
            remark(kernel.location, "kernel", "spilled", "its scratch is in device memory", miss)
        )
    return Compiled("metal", 0, shared_bytes, 0, warnings, merged([*overflows, *explain(lowered)]), *listings)


class Metal:
    """Runs a kernel on the GPU that holds `mps` tensors."""

    sm_count = 1  # only explicit kernels have a use for it
    chip = METAL

    def __init__(self, architecture: str | None, device: str | None) -> None:
        if architecture:
            raise ir.ArgumentError(f"the metal target takes no architecture, but got {architecture!r}")
        if (device or "").partition(":")[0] != "mps":
            where = f"these are on {device}" if device else "this call has none"
            raise ir.ArgumentError(f"the metal target needs torch tensors on mps, but {where}")
        self._is_checked = False

    def load(self, kernel: ir.Kernel) -> Program:
        program = metal.Program(build(kernel), kernel.location)

        def prepare(parameters: Sequence[ir.Number], arrays: Sequence[Array]) -> Launcher:
            tensors = [array.tensor for array in arrays]
            if not self._is_checked:
                metal.check_device(tensors[0])
                self._is_checked = True
            return lambda pointers: program.run(parameters, tensors)

        return prepare

    def synchronize(self) -> None:
        import torch

        torch.mps.synchronize()
