"""Arguments as they are written on the command line, such as `bf16[4096,4096].T`."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tilewright as tw
from tilewright.ir.dtypes import DTYPES
from tilewright.language.nesting import flattened, mapped

_SHORT = {"bfloat16": "bf16", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "bool": "bool"}
SHORT_NAMES = {dtype: _SHORT.get(name, f"{name[0]}{8 * dtype.itemsize}") for name, dtype in DTYPES.items()}
_DTYPES = DTYPES | {name: dtype for dtype, name in SHORT_NAMES.items()}
_NUMBERS = r"(?:[0-9]{1,15}(?:,[0-9]{1,15})*)?"
_TENSOR = re.compile(rf"(\w+)\[({_NUMBERS})\](?::({_NUMBERS}))?(\.T)?")


@dataclass(frozen=True)
class TensorDescription:
    dtype: tw.DType
    sizes: tuple[int, ...]
    strides: tuple[int, ...] | None = None
    transposed: bool = False

    def __repr__(self) -> str:
        return f"{SHORT_NAMES[self.dtype]}[{','.join(map(str, self.sizes))}]"

    def make(self) -> Any:
        """A tensor of this kind that has no memory."""
        import torch

        dtype = getattr(torch, self.dtype.name)
        try:
            x = torch.empty(self.sizes, dtype=dtype, device="meta")
            if self.strides is not None:
                x = torch.empty_strided(self.sizes, self.strides, dtype=dtype, device="meta")
            return x.mT if self.transposed else x
        except RuntimeError as error:
            raise tw.ArgumentError(f"there can be no such tensor as {self}: {error}") from None


def tensors_in(values: Mapping[str, Any]) -> list[TensorDescription]:
    return [x for x in flattened(values.items()).values() if isinstance(x, TensorDescription)]


def made(values: Mapping[str, Any], make: Callable[[TensorDescription], Any]) -> dict[str, Any]:
    """The values, with a tensor for each description."""

    def item(name: str, x: Any) -> Any:
        return make(x) if isinstance(x, TensorDescription) else x

    return {name: mapped(item, name, x) for name, x in values.items()}


def assignments(option: str, texts: Sequence[str]) -> dict[str, Any]:
    """The values that options of the form NAME=VALUE give."""
    return {name: _value(text, option == "--const") for name, text in _named(option, texts).items()}


def choices(option: str, texts: Sequence[str]) -> dict[str, list[Any]]:
    """The lists that options of the form NAME=A,B,... give. A tuple among them needs its brackets."""
    lists = {}
    for name, text in _named(option, texts).items():
        try:
            listed = ast.parse(f"[{text}]", mode="eval").body
        except (SyntaxError, ValueError, MemoryError, RecursionError):
            listed = None
        if not isinstance(listed, ast.List):
            raise tw.ArgumentError(f"{option} takes NAME=A,B,..., and cannot read {text!r}")
        lists[name] = [_value(ast.unparse(x), bare_words=True) for x in listed.elts]
    return lists


def _named(option: str, texts: Sequence[str]) -> dict[str, str]:
    values = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not equals or not name.isidentifier():
            raise tw.ArgumentError(f"{option} takes NAME=VALUE, not {text!r}")
        if name in values:
            raise tw.ArgumentError(f"{option} gives '{name}' twice")
        values[name] = value
    return values


def _value(text: str, bare_words: bool) -> Any:
    if match := _TENSOR.fullmatch(text.replace(" ", "")):
        dtype, sizes, strides, transposed = match.groups()
        if dtype not in _DTYPES:
            raise tw.ArgumentError(
                f"unknown dtype {dtype!r}", hint=f"Choose from {', '.join(SHORT_NAMES.values())}."
            )
        steps = None if strides is None else _integers(strides)
        return TensorDescription(_DTYPES[dtype], _integers(sizes), steps, bool(transposed))
    if text.startswith(("[", "(")) and _TENSOR.search(dense := text.replace(" ", "")):
        quoted = _value(_TENSOR.sub(lambda match: repr(match[0].replace("[", "<")), dense), bare_words)
        return mapped(
            lambda _, x: _value(x.replace("<", "["), False) if isinstance(x, str) else x, "", quoted
        )
    if text in ("inf", "-inf", "nan"):
        return float(text)
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        if bare_words and text.isidentifier():
            return _DTYPES.get(text, text)
        raise tw.ArgumentError(
            f"cannot read {text!r}",
            hint="Write a Python literal, or a tensor: bf16[64,32], bf16[32,64].T or f32[64,32]:48,1.",
        ) from None


def _integers(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.split(",") if part)
