"""Arguments and weights on their way from the reference's process to the candidate's."""

from __future__ import annotations

import base64
import io
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.check.worker.bits import dense_copy, is_large
from tilewright.check.worker.tampering import Refusal
from tilewright.workers import Message

MODULE_PREFIX = "tilewright_check_"


@dataclass
class Serialized:
    """A value, taken apart into its tensors and a pickle of the rest, which the judge never opens."""

    pickled: str
    tensors: dict[str, torch.Tensor]
    """Contiguous, whatever their strides were."""
    strides: dict[str, list[int]]

    def description(self) -> Message:
        specs = {
            name: {"dtype": dtype_name(x), "shape": list(x.shape), "strides": self.strides[name]}
            for name, x in self.tensors.items()
        }
        return {"pickled": self.pickled, "tensors": specs}

    def empty_like(self, name: str, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
        x = self.tensors[name]
        return torch.empty_strided(x.shape, self.strides[name], dtype=dtype or x.dtype, device=device)

    def copies(self, device: torch.device) -> dict[str, torch.Tensor]:
        return {name: self.empty_like(name, device).copy_(x) for name, x in self.tensors.items()}

    def value(self, chosen: Mapping[str, torch.Tensor]) -> Any:
        """The value again, around these tensors."""

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, pid: tuple[str, bool]) -> torch.Tensor:
                name, is_parameter = pid
                return torch.nn.Parameter(chosen[name], False) if is_parameter else chosen[name]

        return Unpickler(io.BytesIO(base64.b64decode(self.pickled))).load()


def pack(value: Any, device: torch.device) -> Serialized:
    packed = Serialized("", {}, {})
    places = {id(x): f"input {i}" for i, x in enumerate(value)}
    seen: dict[int, tuple[str, torch.Tensor]] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, x: Any) -> tuple[str, bool] | None:
            if str(getattr(x, "__module__", "")).startswith(MODULE_PREFIX):
                raise Refusal(f"gives an argument that only its own file defines: {x!r}")
            if not isinstance(x, torch.Tensor):
                return None
            if x.layout != torch.strided or x.is_nested or x.is_quantized:
                raise Refusal("gives a sparse, nested or quantised tensor, which cannot be checked")
            if id(x) not in seen:
                name = places.get(id(x), f"input tensor {len(seen)}")
                seen[id(x)] = name, x
                packed.tensors[name] = dense_copy(x, _home(x.nbytes, device))
                packed.strides[name] = list((packed.tensors[name] if _overlaps(x) else x).stride())
            return seen[id(x)][0], isinstance(x, torch.nn.Parameter)

    Pickler(stream := io.BytesIO()).dump(value)
    packed.pickled = base64.b64encode(stream.getvalue()).decode()
    return packed


def blank(description: Message, device: torch.device) -> Serialized:
    specs = description["tensors"]
    tensors = {}
    for name, spec in specs.items():
        x = torch.empty(spec["shape"], dtype=getattr(torch, spec["dtype"]), device="meta")
        tensors[name] = torch.empty_like(x, device=_home(x.nbytes, device))
    return Serialized(
        description["pickled"], tensors, {name: spec["strides"] for name, spec in specs.items()}
    )


def dtype_name(x: torch.Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def _home(size: int, device: torch.device) -> torch.device:
    return torch.device("cpu") if is_large(size, device) else device


def _overlaps(x: torch.Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * max(size - 1, 0)
    return False
