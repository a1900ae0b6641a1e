"""Takes a model's result apart into plain tensors and a description of its structure."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tilewright.check.worker.bits import chunks, dense_copy
from tilewright.check.worker.serialization import dtype_name
from tilewright.check.worker.tampering import Refusal
from tilewright.torch_internals import disable_torch_function
from tilewright.workers import Message

_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float32}
# Masks are filled with -1e4 or less. If nothing lies between these sizes, what is over them is such a fill.
_ORDINARY, _FILL = 1e3, 9e3


class Outputs:
    def __init__(self, result: Any) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._labels: dict[str, str] = {}
        self._take("output", result)

    def structure(self) -> dict[str, str]:
        """What lies at each place, such as `output[0]`."""
        return {name: label or describe(self.tensors[name]) for name, label in self._labels.items()}

    def _take(self, name: str, x: Any) -> None:
        self._labels[name] = ""
        if type(x) in (torch.Tensor, torch.nn.Parameter):
            self.tensors[name] = x
        elif isinstance(x, torch.Tensor):
            raise Refusal(
                f"returned a {type(x).__name__} as {name}; a subclass of Tensor could do its work later"
            )
        elif isinstance(x, tuple | list):
            self._labels[name] = f"a {'list' if isinstance(x, list) else 'tuple'} of {len(x)}"
            for i, item in enumerate(x):
                self._take(f"{name}[{i}]", item)
        elif isinstance(x, Mapping) or (dataclasses.is_dataclass(x) and not isinstance(x, type)):
            items = (
                x if isinstance(x, Mapping) else {f.name: getattr(x, f.name) for f in dataclasses.fields(x)}
            )
            self._labels[name] = f"a dict of {', '.join(sorted(map(repr, items)))}"
            for key, item in items.items():
                self._take(f"{name}[{key!r}]", item)
        elif type(x) in _NUMBERS:
            self._labels[name] = f"a Python {type(x).__name__}"
            self.tensors[name] = torch.tensor(x, dtype=_NUMBERS[type(x)], device="cpu")
        elif type(x) is np.ndarray:
            self._labels[name] = f"a NumPy {x.dtype}{list(x.shape)}"
            self.tensors[name] = torch.from_numpy(x.copy())
        elif x is None or type(x) is str:
            self._labels[name] = repr(x)
        else:
            raise Refusal(f"returned a {type(x).__name__} as {name}, which is no tensor, number or container")


def describe(x: torch.Tensor) -> str:
    return f"{dtype_name(x)}{list(x.shape)} on {x.device}"


def snapshot(tensors: Mapping[str, torch.Tensor], on_host: bool = False) -> dict[str, torch.Tensor]:
    """Contiguous copies, with complex numbers as pairs of real ones."""
    copies = {}
    with disable_torch_function():
        for name, x in tensors.items():
            if x.layout != torch.strided or x.is_nested or x.is_meta or x.is_quantized:
                raise Refusal(f"returned a sparse, nested, quantised or meta tensor as {name}")
            if x.__dict__.keys() & dir(torch.Tensor):
                raise Refusal(f"replaced a method of {name}, which could do its work later")
            copy = dense_copy(_on_host(x) if on_host else x)
            copies[name] = torch.view_as_real(copy) if copy.is_complex() else copy
    return copies


def _on_host(x: torch.Tensor) -> torch.Tensor:
    """By one memcpy: `cpu()` may launch a kernel, whose reads a sanitizer would judge."""
    empty = torch.empty(0, dtype=x.dtype, device="cpu")
    return empty.set_(x.untyped_storage().cpu(), x.storage_offset(), x.shape, x.stride())


def profile(x: torch.Tensor) -> Message:
    """The sizes by which the judge scales its tolerance."""
    squares, counts = [0.0, 0.0], [0, 0]  # of all finite elements, and of the ordinary ones
    peak, between = 0.0, 0
    for chunk in chunks(x):
        size = chunk.double().abs()
        finite = size.isfinite()
        size = torch.where(finite, size, 0)
        for i, chosen in enumerate((finite, finite & (size < _ORDINARY))):
            squares[i] += float((size * chosen).clamp(max=1e140).square().sum())
            counts[i] += int(chosen.sum())
        between += int(((size >= _ORDINARY) & (size < _FILL)).sum())
        peak = max(peak, float(size.max()))
    # A few large values can miss the gap by chance.
    has_fill = not between and squares[1] > 0 and min(counts[1], counts[0] - counts[1]) >= 4
    return {
        "dtype": dtype_name(x),
        "shape": list(x.shape),
        "typical": math.sqrt(squares[has_fill] / max(counts[has_fill], 1)),
        "fill": _FILL if has_fill else math.inf,
        "peak": peak,
        "nonfinite": x.numel() - counts[0],
    }
