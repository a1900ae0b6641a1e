"""From a platform's name to the device that holds its tensors, or to a build without one."""

from __future__ import annotations

import torch

from tilewright import passes
from tilewright.harness.case import Case, TensorSpec
from tilewright.ir import ArgumentError, DeviceError
from tilewright.runtime import targets
from tilewright.runtime.jit import specialise

_WITHOUT = "Use -p sim or -p cpu to run the kernel here, or --compile-only to build it without the device."


def torch_device(platform: str, index: int = 0) -> torch.device:
    kind, _ = split(platform)
    if kind == "cuda":
        if not torch.cuda.is_available():
            raise DeviceError(
                f"the cuda platform needs a GPU, and torch {torch.__version__} sees none", hint=_WITHOUT
            )
        if not 0 <= index < torch.cuda.device_count():
            raise DeviceError(f"there is no GPU {index}; the last is {torch.cuda.device_count() - 1}")
        return torch.device("cuda", index)
    if index:
        raise ArgumentError(f"the {kind} platform has only device 0, not {index}")
    if kind == "metal" and not torch.backends.mps.is_available():
        raise DeviceError("the metal platform needs an Apple GPU, and torch sees none", hint=_WITHOUT)
    return torch.device("mps" if kind == "metal" else "cpu")


def split(platform: str) -> tuple[str, str]:
    """A platform's kind, and its architecture or nothing."""
    targets.check_name(platform)
    kind, _, architecture = platform.partition(":")
    if kind == "metal" and architecture:
        raise ArgumentError(f"the metal platform takes no architecture, but got {architecture!r}")
    return kind, architecture


def build(case: Case, platform: str) -> str:
    """Compiles a case's kernel without making its tensors, and says what came of it."""
    kind, architecture = split(platform)
    arguments = {
        name: torch.empty(tuple(x.shape), dtype=x.dtype, device="meta") if isinstance(x, TensorSpec) else x
        for name, x in case.flat.items()
    }
    target = (architecture or "sm_90a") if kind in ("cuda", "sim") else platform
    kernel = specialise(case.kernel, (), {**case.nested(arguments), **case.constants}, target)
    if kind == "sim":
        if architecture:
            passes.lower(kernel, passes.architecture(architecture))
        return f"compiled for {platform}"
    built = targets.compile_for(kernel, target)
    return "\n  warning: ".join([f"compiled for {built.target}: {targets.resources(built)}", *built.warnings])
