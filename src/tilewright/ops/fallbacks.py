"""What the kernels cover, and what happens to the calls that they do not."""

import os
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import TypeVar

import numpy as np
import torch
from torch.autograd import forward_ad

import tilewright as tw

Result = TypeVar("Result")

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_strict: ContextVar[bool | None] = ContextVar("strict", default=None)
_counts: Counter[tuple[str, str]] = Counter()
_lock = threading.Lock()


class FallbackError(tw.Error):
    """In strict mode, a valid call that no kernel covers."""


@contextmanager
def strict(enabled: bool = True) -> Iterator[None]:
    """Makes this thread's fallbacks raise, or not, whatever `TILEWRIGHT_STRICT` says."""
    token = _strict.set(enabled)
    try:
        yield
    finally:
        _strict.reset(token)


def coverage(*, reset: bool = False) -> dict[tuple[str, str], int]:
    """How many calls fell back to torch, by operator and reason."""
    with _lock:
        counts = dict(_counts)
        if reset:
            _counts.clear()
    return counts


def mismatch(x: torch.Tensor, *parameters: torch.Tensor | None) -> str | None:
    """Why no kernel takes these tensors, if none does."""
    if not isinstance(x, torch.Tensor):
        return "the input is not a tensor"
    if x.is_nested or x.layout != torch.strided:
        return "the input is nested or not strided"
    if x.dtype not in FLOATS:
        return f"the input is {x.dtype}, not float32, float16 or bfloat16"
    if not (x.is_cuda or x.is_cpu or x.is_mps or x.is_meta):
        return f"the input is on {x.device.type}, not cpu, cuda or mps"
    for p in parameters:
        if p is not None and not isinstance(p, torch.Tensor):
            return "a parameter is not a tensor"
        if p is not None and (p.dtype != x.dtype or p.device != x.device or p.layout != x.layout):
            return "a parameter differs from the input in dtype, device or layout"
    # A custom op would drop the tangents without a word.
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation is on"
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform is active"
    return None


def is_integer(x: object) -> bool:
    return isinstance(x, (int, np.integer, torch.SymInt)) and not isinstance(x, bool)


def axis_mismatch(x: torch.Tensor, dim: int | None) -> str | None:
    axes = max(x.ndim, 1)
    return None if dim is not None and is_integer(dim) and -axes <= dim < axes else "dim names no axis"


def number_mismatch(name: str, value: object) -> str | None:
    """Torch also takes a tensor of one element for a number."""
    is_number = isinstance(value, (float, np.floating, torch.SymFloat)) or is_integer(value)
    return None if is_number else f"{name} is not a number"


def refuse_tangents(name: str, *tensors: torch.Tensor | None) -> None:
    """For an operator that has nothing to fall back to. A custom op would drop them without a word."""
    if forward_ad._current_level < 0:
        return
    for x in tensors:
        if x is not None and forward_ad.unpack_dual(x).tangent is not None:  # type: ignore[no-untyped-call]
            raise NotImplementedError(f"{name} has no forward-mode derivative")


def autocast_mismatch(x: torch.Tensor) -> str | None:
    """For the operators that CUDA's autocast may widen to float32."""
    if x.is_cuda and x.dtype != torch.float32 and torch.is_autocast_enabled("cuda"):
        return f"autocast is on and the input is {x.dtype}"
    return None


def fell_back(name: str, reason: str, result: Result) -> Result:
    """Takes torch's result, so an invalid call has already raised torch's error and is never counted."""
    _record(name, reason)
    return result


def _record(name: str, reason: str) -> None:
    message = f"no kernel covers this call of tilewright.ops.{name}: {reason}"
    setting = _strict.get()
    if os.getenv("TILEWRIGHT_STRICT", "") not in ("", "0") if setting is None else setting:
        raise FallbackError(message)
    with _lock:
        _counts[name, reason] += 1
        first = _counts[name, reason] == 1
    if first:
        warnings.warn(f"{message}; torch ran it instead", stacklevel=_depth_of_caller())


# torch.compile then runs it while it traces, instead of breaking the graph. This is all that
# `torch.compiler.assume_constant_result` does, but that imports dynamo, which takes seconds.
vars(_record)["_dynamo_marked_constant"] = True


def _depth_of_caller() -> int:
    """The `stacklevel` of the nearest frame outside this package, as seen from the function that asks."""
    frame: FrameType | None = sys._getframe(1)
    depth = 1
    while frame and str(frame.f_globals.get("__name__")).startswith("tilewright.ops."):
        frame, depth = frame.f_back, depth + 1
    return depth
