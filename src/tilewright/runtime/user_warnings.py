"""Warnings that point at the user's own line, however deep in the package they arise."""

from __future__ import annotations

import sys
import warnings
from pathlib import Path
from types import FrameType

from tilewright import ir

# A call may come by way of torch's dispatcher, and of generated code, which belongs to no module.
_NOT_THE_USERS = ("tilewright", "torch", "")


class PerformanceWarning(RuntimeWarning):
    """A kernel gives the right result, but far more slowly than it could."""


def is_users(kernel: ir.Kernel) -> bool:
    """Whether the user wrote a kernel, and so can act on a warning about it."""
    return not (kernel.location and Path(kernel.location.file).is_relative_to(Path(__file__).parents[1]))


def warn_at_caller(text: str, category: type[Warning]) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and str(frame.f_globals.get("__name__", "")).partition(".")[0] in _NOT_THE_USERS:
        frame, level = frame.f_back, level + 1
    warnings.warn(text, category, stacklevel=level)
