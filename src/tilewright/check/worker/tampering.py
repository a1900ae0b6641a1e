"""Notices when user code has replaced something that a measurement relies on."""

from __future__ import annotations

import operator
import sys
import time
from typing import Any

import torch

from tilewright.torch_internals import dispatch_mode_count


class Refusal(Exception):
    """Something that a model may not do. The message follows "the candidate" or "the reference"."""


class Seal:
    """Made before a user's file is imported."""

    def __init__(self) -> None:
        owners: dict[str, Any] = {
            "time": time,
            "torch": torch,
            "torch.Tensor": torch.Tensor,
            "torch.cuda": torch.cuda,
            "torch.cuda.Event": torch.cuda.Event,
            "torch.cuda.CUDAGraph": torch.cuda.CUDAGraph,
        }
        for name, module in list(sys.modules.items()):
            if name.startswith("tilewright.check.worker."):
                classes = (x for x in vars(module).values() if isinstance(x, type) and x.__module__ == name)
                owners |= {name: module} | {f"{name}.{x.__name__}": x for x in classes}
        self._sealed = []
        for label, owner in owners.items():
            # A class's own dict gains a name when an inherited method is replaced.
            names = [name for name in dir(owner) if callable(_inherited(owner, name))]
            self._sealed.append((label, vars(owner), names, list(map(vars(owner).get, names))))

    def check(self) -> None:
        for label, namespace, names, values in self._sealed:
            if any(map(operator.is_not, map(namespace.get, names), values)):
                name = next(n for n, x in zip(names, values, strict=True) if namespace.get(n) is not x)
                raise Refusal(f"replaced {label}.{name}, so nothing measured beside it can be trusted")
        if dispatch_mode_count():
            raise Refusal("left a torch dispatch mode on, which could compute its outputs off the clock")


def _inherited(owner: Any, name: str) -> Any:
    return next((vars(x)[name] for x in getattr(owner, "__mro__", [owner]) if name in vars(x)), None)
