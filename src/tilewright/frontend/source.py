"""Finds a function's source and syntax tree."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any

from tilewright import ir
from tilewright.frontend import syntax
from tilewright.pickling import FunctionLike


class Source:
    """The text of a function. It is taken when the function is marked, so that later edits cannot mix in."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.code: CodeType = function.__code__
        self.file = self.code.co_filename
        linecache.checkcache(self.file)
        self.lines = linecache.getlines(self.file, function.__globals__)

    @functools.cached_property
    def tree(self) -> ast.FunctionDef | ast.Lambda:
        first = self.code.co_firstlineno
        try:
            found = self._find_lambda() if self.code.co_name == "<lambda>" else self._find_definition(first)
        except (SyntaxError, IndexError):
            found = None
        if found is None:
            raise ir.CompileError(
                f"Python has no source for '{self.code.co_name}', and a kernel is compiled from its source",
                ir.Location(self.file, first),
                hint="Define it in a file, a notebook or IPython, not in a string or at the plain prompt.",
            )
        return found

    def _find_definition(self, first: int) -> ast.FunctionDef | None:
        text = "".join(inspect.getblock(self.lines[first - 1 :]))
        # Blank lines and an `if` in front keep every node's line and column as they are in the file.
        indented = text[0].isspace()
        (node, *_) = ast.parse("\n" * (first - 1 - indented) + "if 1:\n" * indented + text).body
        node = node.body[0] if isinstance(node, ast.If) else node
        if isinstance(node, ast.AsyncFunctionDef):
            raise ir.CompileError("a kernel cannot be async", self.location(node, None))
        return node if isinstance(node, ast.FunctionDef) and node.name == self.code.co_name else None

    def _find_lambda(self) -> ast.Lambda | None:
        places = [
            (line, column) for line, _, column, end in self.code.co_positions() if line and column and end
        ]
        candidates = [
            node
            for node in _lambdas_in("".join(self.lines))
            if node.lineno == self.code.co_firstlineno
            if all(syntax.start(node.body) <= place <= syntax.end(node.body) for place in places)
        ]
        return candidates[-1] if candidates else None

    def location(self, node: ast.stmt | ast.expr | ast.pattern, caller: ir.Location | None) -> ir.Location:
        text = self.lines[node.lineno - 1].rstrip()
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        if text.isascii():
            columns = node.col_offset, end or len(text)
        else:  # the tree counts bytes
            data = text.encode()
            columns = len(data[: node.col_offset].decode()), len(data[:end].decode())
        return ir.Location(self.file, node.lineno, text, columns, caller)


@functools.lru_cache(maxsize=16)
def _lambdas_in(text: str) -> list[ast.Lambda]:
    """Reading a whole file takes longer than compiling the lambda that is sought in it."""
    return [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Lambda)]


class Helper(FunctionLike):
    """A function marked `@tw.inline`. Outside a kernel it is the plain function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not inspect.isfunction(function):
            raise ir.CompileError(f"expected a Python function, not {function!r}")
        functools.update_wrapper(self, function)
        self.function = function
        self._source = Source(function)

    @property
    def source(self) -> Source:
        if self._source.code is not self.function.__code__:  # a reloader swapped the body
            self._source = Source(self.function)
        return self._source

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)
