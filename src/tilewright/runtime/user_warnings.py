"""Warnings that point at the user's own line, however deep in the package they arise."""

from __future__ import annotations

import sys
import warnings
from types import FrameType

# A call may come by way of torch's dispatcher, and of generated code, which belongs to no module.
_NOT_THE_USERS = ("tilewright", "torch", "")


class PerformanceWarning(RuntimeWarning):
    """A kernel gives the right result, but far more slowly than it could."""


def warn_at_caller(text: str, category: type[Warning]) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and str(frame.f_globals.get("__name__", "")).partition(".")[0] in _NOT_THE_USERS:
        frame, level = frame.f_back, level + 1
    warnings.warn(text, category, stacklevel=level)
