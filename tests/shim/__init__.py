"""Runs emitted CUDA source on the CPU, so that a wrong layout, descriptor, mask or barrier shows in CI.

After `install()`, `kernel.on("shim")` takes CPU tensors and is a Hopper; "shim:sm_80" is that chip.
g++ compiles the source against `kernel.h`, and `runtime/` models the hardware. TILEWRIGHT_SHIM_SEED chooses
the order in which warps and lanes run.

It does not model timing, the register file, memory ordering between threads, or the tensor cores' rounding.
"""

import functools
import os
import threading

from shim.build import why_unavailable
from shim.device import Device
from shim.errors import Fault, Unsupported
from tilewright import ir, passes
from tilewright.backends import cuda
from tilewright.runtime import targets

__all__ = ["Device", "Fault", "Unsupported", "install", "why_unavailable"]

_device_lock = threading.Lock()


@functools.cache
def _device(architecture):
    return Device(architecture=architecture)


class Shim:
    sm_count = Device.sm_count

    def __init__(self, architecture, device):
        if device not in ("cpu", None):
            raise ir.ArgumentError(f"the shim needs tensors on the CPU, but these are on {device}")
        self.chip = passes.architecture(architecture or "sm_90a")

    def load(self, kernel):
        debug = os.environ.get("TILEWRIGHT_DEBUG", "") not in ("", "0")
        module = cuda.emit(passes.lower(kernel, self.chip, debug))
        device = _device(module.architecture)
        program = cuda.Program(*cuda.unpack(cuda.pack(module, module.source.encode())), device)

        def prepare(parameters, arrays):
            launcher, reaches = program.prepare(parameters), [array.reach for array in arrays]

            def run(pointers):
                with _device_lock:
                    device.memory = [(p + a, p + b) for p, (a, b) in zip(pointers, reaches, strict=True)]
                    launcher(pointers)

            return run

        return prepare

    def synchronize(self):
        return


def install():
    targets.EXECUTORS["shim"] = Shim
