"""One call of a kernel, which can be made anew on any device."""

import inspect

import torch

from tilewright import passes
from tilewright.ops.core.samples import Blank
from tilewright.runtime import jit

POISON = 0x7F  # in every byte: NaN, or a number near its type's greatest


def name_of(kernel):
    """The same for a kernel under any options, such as `gemm.gemv.gemv`."""
    function = inspect.unwrap(kernel)
    return f"{function.__module__}.{function.__name__}".removeprefix("tilewright.").removeprefix("kernels.")


class Call:
    def __init__(self, kernel, /, *arguments, **constants):
        self.kernel, self.constants, self._arguments = kernel, constants, arguments

    def arguments(self, device, poisoned=True):
        """Each tensor is an allocation of its own, of just its size."""

        def made(x):
            if isinstance(x, Blank):
                out = torch.empty(x.shape, dtype=x.dtype, device=device)
                return out.view(torch.uint8).fill_(POISON).view(x.dtype) if poisoned else out
            return x.to(device, copy=True) if isinstance(x, torch.Tensor) else x

        return [made(x) for x in self._arguments]

    def run(self, target, device, poisoned=True):
        arguments = self.arguments(device, poisoned)
        self.kernel.on(target)(*arguments, **self.constants)
        return arguments

    def unwritten(self, arguments):
        """The places of the outputs in which some element is still poison."""
        return [
            i
            for i, (given, x) in enumerate(zip(self._arguments, arguments, strict=True))
            if isinstance(given, Blank) and (x.view(torch.uint8).view(-1, x.itemsize) == POISON).all(1).any()
        ]

    def ir(self):
        return jit.specialise(self.kernel, self.arguments("meta", poisoned=False), self.constants)

    def is_pipelined(self):
        """Whether, as scheduled for Hopper, it has copies in flight or roles that wait for each other."""
        scheduled = passes.lower(self.ir(), passes.architecture("sm_90a")).scheduled
        return any(op.name in ("copy_in", "copy_out", "events") for op in scheduled.body.walk())
