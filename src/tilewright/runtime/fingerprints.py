"""Names a function by what it says, in a way that holds from one process to the next."""

from __future__ import annotations

import ast
import contextlib
import copy
import dataclasses
import enum
import functools
import hashlib
import inspect
from types import ModuleType
from typing import Any

import numpy as np

from tilewright import frontend, ir
from tilewright.frontend.captures import Reads
from tilewright.frontend.source import Source
from tilewright.frontend.values import for_kernel, is_library, is_tensor
from tilewright.language.natives import NativeFunction

_LIBRARY = "tilewright.kernels."


class Fingerprint:
    """`digest` covers the functions' code, and the helpers and values that it names.

    Comments, docstrings, layout and a function's place in its file do not count.
    """

    def __init__(self, *values: Any) -> None:
        self._reads = Reads(values)
        self._seen: set[int] = set()
        self._parts: list[str] = []
        self.text = ", ".join(map(self._spelled, values))
        self.digest = hashlib.sha256(repr((self.text, self._parts)).encode()).hexdigest()[:16]
        self.has_code = bool(self._seen)
        self.captures = self._reads.finish()
        del self._reads  # it holds every object that was read

    def _spelled(self, x: Any) -> str:
        x = for_kernel(x)
        if isinstance(x, enum.Enum):
            return f"{type(x).__name__}.{x.name}"
        if x is None or isinstance(x, int | float | str | bytes | range | slice | ir.DType):
            return repr(x)
        if isinstance(x, tuple | list):
            inside = ", ".join(map(self._spelled, x))
            return f"[{inside}]" if isinstance(x, list) else f"({inside}{',' * (len(x) == 1)})"
        if isinstance(x, set | frozenset):
            return f"{{{', '.join(sorted(map(self._spelled, x)))}}}"
        if isinstance(x, dict):
            return f"{{{', '.join(f'{self._spelled(k)}: {self._spelled(v)}' for k, v in x.items())}}}"
        if isinstance(x, np.ndarray):
            return f"{x.dtype}{list(x.shape)} {hashlib.sha256(x.tobytes()).hexdigest()[:16]}"
        if isinstance(x, NativeFunction):
            self._parts.append(repr((x._function, x._takes, x._returns)))
        if isinstance(x, functools.partial):
            return f"partial{self._spelled((x.func, x.args, x.keywords))}"
        if dataclasses.is_dataclass(x) and not isinstance(x, type):
            values = tuple(self._field(x, field.name) for field in dataclasses.fields(x))
            return type(x).__name__ + self._spelled(values)
        helper = getattr(getattr(x, "_specializations", None), "function", x)
        function = helper.function if isinstance(helper, frontend.Helper) else helper
        if inspect.isfunction(function) and id(function) not in self._seen and _may_change(function):
            self._seen.add(id(function))
            self._read(function, helper.source if isinstance(helper, frontend.Helper) else Source(function))
        return str(getattr(function, "__name__", type(x).__name__))

    def _field(self, record: Any, name: str) -> Any:
        return self._reads.attribute(record, name) if hasattr(record, name) else None

    def _read(self, function: Any, source: Source) -> None:
        code = self._reads.attribute(function, "__code__")
        try:
            tree = copy.deepcopy(source.tree)
        except ir.CompileError:  # it has no source
            self._parts.append(code.co_code.hex())
            return
        if isinstance(tree, ast.FunctionDef):
            tree.decorator_list = []
            tree.body = tree.body[ast.get_docstring(tree) is not None :]
        defaults = (self._reads.attribute(function, name) for name in ("__defaults__", "__kwdefaults__"))
        self._parts += ast.unparse(tree), *map(self._spelled, defaults)
        for node in ast.walk(tree):
            # A name that is local, built in, not yet defined or a tensor's has nothing to add.
            with contextlib.suppress(KeyError, AttributeError, ValueError, RecursionError, ir.CompileError):
                if isinstance(node, ast.Name | ast.Attribute):
                    value = self._value(function, node)
                    if not isinstance(value, ModuleType):
                        self._parts.append(f"{ast.unparse(node)}={self._spelled(value)}")

    def _value(self, function: Any, node: ast.expr) -> Any:
        if is_tensor(value := self._look_up(function, node)):
            raise KeyError(node)
        return value

    def _look_up(self, function: Any, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            holder = self._value(function, node.value)
            if isinstance(holder, ModuleType) and not _may_change(holder):
                raise KeyError(node.attr)
            return self._reads.attribute(holder, node.attr)
        code = function.__code__
        if not isinstance(node, ast.Name) or node.id in code.co_varnames + code.co_cellvars:
            raise KeyError(node)
        if node.id in code.co_freevars:
            cell = function.__closure__[code.co_freevars.index(node.id)]
            return self._reads.cell(cell, node.id)
        return self._reads.item(function.__globals__, node.id)


def _may_change(x: Any) -> bool:
    module = x.__name__ if isinstance(x, ModuleType) else x.__module__ or ""
    return module.startswith(_LIBRARY) or not is_library(module)


def spelled(value: Any) -> str:
    """A constant as text. A function goes by its name and its digest."""
    fingerprint = Fingerprint(value)
    return f"{fingerprint.text}@{fingerprint.digest[:6]}" if fingerprint.has_code else fingerprint.text
