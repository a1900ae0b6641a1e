"""Digests of all that a function can reach through modules, classes and objects, for golden files."""

from __future__ import annotations

import ast
import contextlib
import enum
import functools
import hashlib
import importlib
import importlib.util
import inspect
import numbers
import sys
from collections import ChainMap, UserDict, defaultdict
from collections.abc import Container, Iterator, Mapping, MutableSequence
from pathlib import PurePath
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
import torch

from tilewright.frontend import values
from tilewright.harness import digests
from tilewright.runtime.jit import Kernel

_MODULE_STATE = {"_parameters", "_buffers", "_modules"}  # of a torch.nn.Module
_IMPLIED = {"forward", "_field_defaults", "_member_map_"}  # of a module, a named tuple and an enum
_ANY = "__dict__"  # among the names, it stands for every name
_REFLECTION = {"vars", "dir", "getmembers"}
_MAPPINGS = (dict, MappingProxyType, UserDict, ChainMap)
_METHODS = (FunctionType, functools.partialmethod)
_WRAPPED = {
    property: "fget",
    functools.cached_property: "func",
    staticmethod: "__func__",
    classmethod: "__func__",
    defaultdict: "default_factory",
}


def dependencies(functions: Mapping[str, Any]) -> dict[str, str]:
    """A digest for each function or value, such as `helpers.SCALE`, that these named functions reach."""
    names = set(_IMPLIED)
    while True:  # a function that is found late may name an attribute of an object that was found early
        walk = _Walk(frozenset(names))
        for name, function in functions.items():
            walk.visit(name, function)
        if walk.names_used <= names:
            return {path: digest.hexdigest()[:16] for path, digest in walk.digests.items()}
        names |= walk.names_used


class _Walk:
    """Follows the attributes that have one of these `names`, whichever object a function takes them from."""

    def __init__(self, names: frozenset[str]) -> None:
        self._names = names
        self._seen: dict[int, Any] = {}
        self.names_used: set[str] = set()
        self.digests: dict[str, Any] = defaultdict(hashlib.sha256)

    def visit(self, path: str, x: Any) -> None:
        if (text := _text(x)) is not None:
            return self._note(path, text)
        if name := _own_name(x):  # a cache that has been filled must not change the path to a definition
            self._note(path, name)
            path = name
        if id(x) in self._seen or isinstance(x, Kernel):
            return None
        self._seen[id(x)] = x
        if isinstance(x, FunctionType):
            self._function(path, x)
        elif not name:
            self._note(path, x.__name__ if inspect.isbuiltin(x) else type(x).__name__)
        for part in _parts(x):
            self.visit(path, part)
        for key, attribute in self._attributes(x):
            self.visit(f"{path}.{key}", attribute)

    def _note(self, path: str, text: str) -> None:
        self.digests[path].update(text.encode(errors="replace") + b"\0")

    def _function(self, path: str, function: FunctionType) -> None:
        module = str(function.__globals__.get("__name__"))
        if _is_trusted(module):
            return self._note(path, function.__name__)
        nodes = digests.definitions(function)
        self._note(path, "\n".join(map(ast.unparse, nodes)))
        if _is_installed(function.__code__.co_filename):
            return None
        read = digests.values_read(function)
        self.names_used.update(x for x in function.__code__.co_names if x.startswith("_"))  # as mangled
        for node in (inner for outer in nodes for inner in ast.walk(outer)):
            if _is_reflection(node):
                self.names_used.add(_ANY)
            if isinstance(node, ast.Attribute):
                self.names_used.add(node.attr)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):  # as in getattr
                self.names_used.add(node.value)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                self.names_used.update(part for alias in node.names for part in alias.name.split("."))
                read += _imported(node, function.__globals__.get("__package__"))
        for name, value in read:
            self.visit(f"{path}.{name}", value)

    def _attributes(self, x: Any) -> list[tuple[str, Any]]:
        if isinstance(x, ModuleType):
            found = {} if _is_trusted(x.__name__) else dict(vars(x))
            names = self._names_in(x.__name__, found)
            return sorted((name, value) for name, value in found.items() if name in names)
        if isinstance(x, type):
            bases = [base for base in reversed(x.__mro__) if not _is_trusted(base.__module__)]
            members = {name: member for base in bases for name, member in vars(base).items()}
            names = self._names_in(x.__module__, members)
            return [
                (name, member)
                for name, member in sorted(members.items())
                if (isinstance(member, _METHODS) if name.startswith("__") else name in names)
                and not name.startswith("__annotate")
            ]
        state = object.__getstate__(x) if hasattr(x, "__slots__") else getattr(x, "__dict__", None)
        tables = state if isinstance(state, tuple) else (state,)
        own = {name: value for table in tables for name, value in (table or {}).items()}
        wanted = {*self._names, *values.fields(x), "__wrapped__"}
        public = {name for name in own if not name.startswith("_")}  # a library's own code may read these
        if _ANY in self._names:
            wanted |= public if _is_trusted(type(x).__module__) else own.keys()
        if isinstance(x, torch.nn.Module):
            wanted |= _MODULE_STATE | public
        elif values.is_library(type(x).__module__):
            wanted |= {name for name in public if isinstance(own[name], torch.Tensor | np.ndarray)}
        # A wrapper calls the functions that it holds, under whatever name.
        held = [(name, inner) for name in sorted(own.keys() - wanted) if (inner := _functions_in(own[name]))]
        return [(name, own[name]) for name in sorted(wanted & own.keys())] + held

    def _names_in(self, module: str, members: Mapping[str, Any]) -> Container[str]:
        """Those to follow in a module or a class. All of an installed package's would be too many."""
        if _ANY in self._names and not _is_installed(
            getattr(sys.modules.get(module), "__file__", None) or ""
        ):
            return self._names | {name for name in members if not name.startswith("__")}
        return self._names


def _is_reflection(node: ast.AST) -> bool:
    """Whether this call reaches attributes whose names the source does not spell."""
    if not isinstance(node, ast.Call):
        return False
    name = ast.unparse(node.func).rpartition(".")[2]
    is_computed = name == "getattr" and not all(isinstance(x, ast.Constant) for x in node.args[1:2])
    return is_computed or name in _REFLECTION


def _functions_in(x: Any) -> list[FunctionType]:
    """The function itself, or those in a table of hooks or overloads."""
    return [y for y in (x.values() if isinstance(x, _MAPPINGS) else [x]) if isinstance(y, FunctionType)]


def _own_name(x: Any) -> str | None:
    if isinstance(x, ModuleType):
        return x.__name__.rpartition(".")[2]
    return x.__qualname__ if isinstance(x, type | FunctionType) and x.__name__ != "<lambda>" else None


def _text(x: Any) -> str | None:
    """A value that has no parts worth following, as text."""
    if isinstance(x, torch.Tensor):
        has_data = x.layout == torch.strided and not x.is_meta
        return digests.checksum({"": x}) if has_data else repr(x)
    if isinstance(x, np.ndarray) and not x.dtype.hasobject:
        return f"{x.dtype} {x.shape} {hashlib.sha256(x.tobytes()).hexdigest()}"
    if isinstance(x, set | frozenset):
        return repr(sorted(_text(item) or type(item).__name__ for item in x))
    if isinstance(x, np.generic):
        return repr(x.item())
    return repr(x) if values.is_scalar(x) or isinstance(x, numbers.Number | enum.Enum | PurePath) else None


def _parts(x: Any) -> Iterator[Any]:
    yield from values.parts(x) or (x if isinstance(x, MutableSequence) else ())
    if isinstance(x, _MAPPINGS) and not isinstance(x, dict):
        yield from x.items()
    if isinstance(x, np.ndarray):
        yield from x.flat
    if isinstance(x, functools.partialmethod):
        yield x.func, x.args, x.keywords
    if type(x) in _WRAPPED:
        yield getattr(x, _WRAPPED[type(x)])
    if not _is_trusted(type(x).__module__):
        yield type(x)


def _imported(node: ast.Import | ast.ImportFrom, package: str | None) -> list[tuple[str, ModuleType]]:
    """The user's own modules that a statement in a function imports. A replay has not run that statement."""
    names = [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        base = "." * node.level + (node.module or "")
        names = [base, *(f"{base}.{name}" if node.module else base + name for name in names)]
    found = []
    for name in names:
        with contextlib.suppress(ImportError, ValueError):
            top = importlib.util.resolve_name(name, package).partition(".")[0]
            spec = None if _is_trusted(top) else importlib.util.find_spec(top)
            if spec and not _is_installed(spec.origin or ""):
                found.append((name.strip("."), importlib.import_module(name, package)))
    return found


def _is_trusted(module: str) -> bool:
    return values.is_library(module) or module.partition(".")[0] in sys.stdlib_module_names


def _is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)
