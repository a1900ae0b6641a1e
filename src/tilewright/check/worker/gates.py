"""Follows a model's constants through one call, to where they multiply its data or steer its Python."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

TINY = 1e-4  # smaller values hide work as well as zeros do
# For each function, the tensors among its operands that are factors.
_ELEMENTWISE = {
    **dict.fromkeys(("mul", "rmul", "imul", "multiply", "div", "truediv"), slice(2)),
    **{"addcmul": slice(1, 3), "lerp": slice(2, 3), "where": slice(1)},
}
_FACTORS = {
    **dict.fromkeys(("matmul", "rmatmul", "mm", "bmm", "linear", "conv1d", "conv2d", "conv3d"), slice(2)),
    **{"addmm": slice(1, 3), "einsum": slice(None), **_ELEMENTWISE},
}
_TO_PYTHON = {"item", "tolist", "bool", "float", "int"}


class Gates(TorchFunctionMode):
    """Each set has the paths of constants. A factor is an operand that is computed from constants alone."""

    def __init__(self, constants: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.shut: set[tuple[str, int]] = set()
        """They give a factor that is zero. Its number tells it from their other factors."""
        self.partly_shut: set[str] = set()
        self.neutral: set[str] = set()
        """They give an elementwise factor that is 1."""
        self.read: set[str] = set()
        """They become Python's numbers, which cannot be followed."""
        self._counts: Counter[str] = Counter()
        self._sources = {id(x): (x, {path}) for path, x in constants.items()}  # holding x keeps its id

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        operands = _tensors([*args, *kwargs.values()])
        if name.endswith("_like") or name.startswith("new_"):
            operands = []
        elif name == "to" or name.endswith("_as"):
            operands = operands[:1]
        known = [self._sources[id(x)] for x in operands if id(x) in self._sources]
        if len(known) < len(operands) and name in _FACTORS:
            for x in operands[_FACTORS[name]]:
                if id(x) in self._sources:
                    self._note_factor(*self._sources[id(x)], name in _ELEMENTWISE)
        result = func(*args, **kwargs)
        sources = {path for _, paths in known for path in paths}
        if name in _TO_PYTHON and not isinstance(result, torch.Tensor):
            self.read |= sources
        for x in _tensors([args[0] if name == "setitem" else result]):
            if len(known) == len(operands):
                self._sources[id(x)] = x, sources
            else:
                self._sources.pop(id(x), None)
        return result

    def _note_factor(self, x: torch.Tensor, paths: set[str], is_elementwise: bool) -> None:
        if not (paths and x.numel()):
            return
        self._counts.update(paths)
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        if is_shut := bool((x.abs() <= TINY).all()):
            self.shut |= {(path, self._counts[path]) for path in paths}
        if (x == 0).any() or is_shut:
            self.partly_shut |= paths
        if is_elementwise and (x == 1).all():
            self.neutral |= paths


def _tensors(values: list[Any]) -> list[torch.Tensor]:
    flat = [x for value in values for x in (value if isinstance(value, list | tuple) else [value])]
    return [x for x in flat if isinstance(x, torch.Tensor)]
