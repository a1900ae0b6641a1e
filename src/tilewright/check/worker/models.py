"""Imports a user's file, and puts its model in a known state."""

from __future__ import annotations

import importlib.util
import random
import sys
from collections.abc import Container, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from tilewright.check.worker.bits import checksum
from tilewright.check.worker.serialization import MODULE_PREFIX
from tilewright.check.worker.tampering import Refusal

_NEEDS = {"reference": ("Model", "get_init_inputs", "get_inputs"), "candidate": ("ModelNew",)}
_DROPPING = (nn.modules.dropout._DropoutNd, nn.RNNBase, nn.MultiheadAttention, nn.RReLU)


def load(path: Path, role: str) -> ModuleType:
    """From the text, since cached bytecode misses an edit made within the same second."""
    module = sys.modules[MODULE_PREFIX + role] = ModuleType(MODULE_PREFIX + role)
    module.__file__ = str(path)
    sys.path.append(str(path.parent))
    sys.argv, sys.dont_write_bytecode = [str(path)], True
    if b"\0" in (data := path.read_bytes()):
        raise Refusal("has null bytes, as UTF-16 does, and Python cannot import that; save it as UTF-8")
    source = importlib.util.decode_source(data)
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    for name in _NEEDS[role]:
        if not callable(getattr(module, name, None)):
            raise Refusal(f"defines no {name}")
    return module


def neighbours(path: Path) -> list[str]:
    """The files that were imported from beside `path`."""
    files = []
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.startswith(f"{path.parent}/{name.partition('.')[0]}"):
            files.append(file)
    return files


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def random_state(device: torch.device) -> object:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    _, key, place, *_ = np.random.get_state()
    return [x.numpy().tobytes() for x in states], random.getstate(), bytes(key), place  # type: ignore[arg-type]


def set_mode(model: nn.Module, mode: str) -> None:
    """`as built` leaves it alone. `no dropout` leaves batch norms using the batch's statistics."""
    if mode == "eval":
        model.eval()
    for module in model.modules():
        if mode == "no dropout" and isinstance(module, _DROPPING):
            module.eval()


def hides_dropout(model: nn.Module) -> bool:
    """cuDNN's recurrent layers draw from a generator of their own."""
    return any(isinstance(x, nn.RNNBase) and x.training and x.dropout > 0 for x in model.modules())


def has_batch_norm(model: nn.Module) -> bool:
    return any(getattr(x, "track_running_stats", False) for x in model.modules())


def widen(model: nn.Module, dtype: torch.dtype) -> None:
    for _, module, name, x in tensors(model.to(dtype)):
        if type(x) is torch.Tensor and x.is_floating_point():
            setattr(module, name, x.to(dtype))


class InitialState:
    """The buffers and tensor attributes that a model starts with, to undo what a call does to them."""

    def __init__(self, model: nn.Module, parameters: Container[str] = ()) -> None:
        self._kept = {
            path: (module, name, x, x.clone())
            for path, module, name, x in tensors(model)
            if type(x) is torch.Tensor or path in parameters
        }

    def changed(self, paths: Container[str] | None = None) -> list[str]:
        return [
            path
            for path, (module, name, x, start) in self._kept.items()
            if (paths is None or path in paths)
            and (getattr(module, name, None) is not x or checksum(x) != checksum(start))
        ]

    def restore(self, paths: list[str]) -> None:
        for path in self._kept.keys() & paths:
            module, name, x, start = self._kept[path]
            setattr(module, name, x.copy_(start))


def members(module: nn.Module) -> dict[str, Any]:
    return vars(module) | dict(module._buffers.items()) | dict(module._parameters.items())


def tensors(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
    """Each parameter, buffer or plain tensor, after its path in `state_dict`, its module and its name."""
    for prefix, module in model.named_modules():
        for name, x in members(module).items():
            if type(x) in (torch.Tensor, nn.Parameter) and x.layout == torch.strided and 0 not in x.stride():
                yield f"{prefix}.{name}".lstrip("."), module, name, x
