"""Writes entries for the call cache. Straight-line code takes a third of the time of loops over arguments."""

from __future__ import annotations

import enum
import functools
import types
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tilewright import ir, torch_internals
from tilewright.runtime import executors, side_effects
from tilewright.runtime.arguments import frozen
from tilewright.runtime.call_cache import MISS, Entry, Values


class EntryWriter:
    """For calls like the one that had these values, which are named x0, x1 and so on.

    Numbers and objects go into the source by name, so entries that differ only in those are compiled once.
    """

    def __init__(self, values: Values) -> None:
        self.values = values
        self.scope: dict[str, Any] = {"MISS": MISS, "frozen": frozen}
        self.tensors: dict[str, torch.Tensor] = {}  # each under the first name that it has
        self._guards = [executors.debug_guard(self.name)]
        firsts: dict[int, str] = {}
        for i, x in enumerate(values):
            if id(x) in firsts:
                self.guard(f"x{i} is {firsts[id(x)]}")
            elif isinstance(x, torch.Tensor):
                self.tensors[f"x{i}"], firsts[id(x)] = x, f"x{i}"

    def name(self, value: Any) -> str:
        """An expression for any object."""
        self.scope[name := f"c{len(self.scope)}"] = value
        return name

    def guard(self, *conditions: str) -> None:
        """Adds to what the entry tests first."""
        self._guards += conditions

    def equals(self, text: str, x: Any) -> str:
        """A test that `text` is `x`, in type as well as value."""
        kind = type(x)
        if x is None or isinstance(x, (bool, enum.Enum, torch.dtype, ir.DType)):
            return f"{text} is {self.name(x)}"
        if kind in (int, str, torch.device, torch.Size) or (kind is float and abs(x) > 0):
            return f"type({text}) is {self.name(kind)} and {text} == {self.name(x)}"
        if kind in (tuple, list):
            items = [self.equals(f"{text}[{i}]", item) for i, item in enumerate(x)]
            return " and ".join([f"type({text}) is {self.name(kind)}", f"len({text}) == {len(x)}", *items])
        return f"frozen({text}) == {self.name(frozen(x))}"

    def tensors_match(self, sizes: Any, strides: Any) -> str:
        """A test of all the tensors. In their lists of sizes and strides, None matches any number."""
        guard = torch_internals.tensor_guard(list(self.tensors.values()), sizes, strides)
        return f"{self.name(guard)}({', '.join(self.tensors)})"

    def before_writing(self, tensors: Iterable[str]) -> str:
        """A line that does what `side_effects.before_writing` would, once the guards have passed."""
        if (written := items(tensors)) == "()":
            return "pass"
        check, increment = map(self.name, (side_effects.write_check.get, torch_internals.increment_version))
        return f"(check := {check}()) and check({written}); {increment}({written})"

    def finish(self, lines: Sequence[str]) -> Entry:
        arguments = items(f"x{i}" for i in range(len(self.values)))
        source = "\n    ".join(["def entry(values):", f"{arguments} = values", require(self._guards), *lines])
        # The interpreter specialises a code object to its globals, so each entry has a copy.
        return types.FunctionType(_compiled(source).replace(), self.scope)


def items(texts: Iterable[str]) -> str:
    return f"({''.join(f'{text}, ' for text in texts)})"


def require(conditions: Sequence[str]) -> str:
    return f"if not ({' and '.join(conditions)}): return MISS" if conditions else "pass"


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> types.CodeType:
    constants = compile(source, "<call cache entry>", "exec").co_consts
    return next(x for x in constants if isinstance(x, types.CodeType))
