"""Digests of tensors and functions, which tell when saved data no longer matches what made it."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import hashlib
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

import numpy as np
import torch

from tilewright.frontend.source import Source
from tilewright.ir import ArgumentError


def checksum(tensors: Mapping[str, torch.Tensor]) -> str:
    state = hashlib.sha256()
    for key, x in sorted(tensors.items()):
        state.update(f"{key} {x.dtype} {list(x.shape)}\n".encode())
        if x.numel():
            state.update(x.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return state.hexdigest()


def digest(x: object) -> str:
    return hashlib.sha256("\n".join(_traits(x, set())).encode()).hexdigest()


def _traits(x: Any, seen: set[int]) -> Iterator[str]:
    """A value as text. A function's text is its source, then that of the values and helpers that it reads."""
    if isinstance(x, torch.Tensor):
        yield checksum({"": x})
    elif isinstance(x, np.ndarray | np.generic):
        yield repr(x.tolist())
    elif x is None or isinstance(x, int | float | str | torch.dtype):
        yield repr(x)
    elif isinstance(x, tuple | list | dict):
        if id(x) not in seen:
            for item in x.items() if isinstance(x, dict) else x:
                yield from _traits(item, seen | {id(x)})
    elif isinstance(x, functools.partial):
        yield from _traits([x.func, x.args, x.keywords], seen)
    elif inspect.isfunction(function := inspect.unwrap(x)) and not _is_installed(function):
        if id(function) not in seen:
            yield _source(function)
            yield from _traits([value for _, value in values_read(function)], seen | {id(function)})
    else:
        yield getattr(x, "__name__", type(x).__name__)


def _is_installed(function: Any) -> bool:
    return str(function.__module__).partition(".")[0] in ("torch", "numpy")


def _source(function: Any) -> str:
    """Without comments or layout, and for a lambda without the statement around it."""
    if not Source(function).lines:
        raise ArgumentError(
            f"golden files need the source of {function.__name__}, to tell when it changes",
            hint="Define it in a file.",
        )
    return "\n".join(map(ast.unparse, definitions(function)))


def definitions(function: Any) -> list[ast.AST]:
    """A function's syntax tree, or those of all the lambdas on its line. Raises if it was edited."""
    source = Source(function)
    line = source.in_text().co_firstlineno
    kind = ast.Lambda if function.__code__.co_name == "<lambda>" else ast.FunctionDef
    return [
        node for node in _nodes("".join(source.lines)) if isinstance(node, kind) and _first_line(node) == line
    ]


@functools.lru_cache(maxsize=16)
def _nodes(text: str) -> list[ast.AST]:
    return list(ast.walk(ast.parse(text)))


def _first_line(node: Any) -> int:
    return int([*getattr(node, "decorator_list", ()), node][0].lineno)


def values_read(function: Any) -> list[tuple[str, Any]]:
    """A function's defaults, and the closure cells and globals that it names."""
    code, scope = function.__code__, function.__globals__
    values = [(name, getattr(function, name)) for name in ("__defaults__", "__kwdefaults__")]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            values.append((name, cell.cell_contents))
    return values + [(name, scope[name]) for name in sorted(_names(code) & set(scope))]


def _names(code: CodeType) -> set[str]:
    """Not `co_names`, which holds attributes too: `x.softmax` must not bring in a kernel of that name."""
    loaded = {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}
    return loaded.union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
