"""Finds a function's source and syntax tree."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, MethodType
from typing import Any

from tilewright import ir
from tilewright.frontend import edits, syntax
from tilewright.pickling import FunctionLike

Inliner = Callable[[Any, list[Any], dict[str, Any]], Any]
_inliner: ContextVar[Inliner | None] = ContextVar("tilewright inliner", default=None)


class Source:
    """The text of a function. It is taken when the function is marked, so that later edits cannot mix in."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.code: CodeType = function.__code__
        self.file = self.code.co_filename
        linecache.checkcache(self.file)
        self.lines = linecache.getlines(self.file, function.__globals__)
        self._scope = function.__globals__ if edits.may_be_edited(function) else None
        self._tree: ast.FunctionDef | ast.Lambda | None = None

    @property
    def tree(self) -> ast.FunctionDef | ast.Lambda:
        # Not a cached_property: in Python 3.11 that takes a lock, which a forked child could inherit.
        if self._tree is None:
            self._tree = self._find(self.in_text())
            self._scope = None  # it would keep the module alive
        return self._tree

    def in_text(self) -> CodeType:
        """The function's code, with its place in `lines`. Raises if they no longer hold it."""
        if self._scope is None:
            return self.code
        if found := edits.counterpart(self.code, self._scope, "".join(self.lines)):
            return found
        raise ir.CompileError(
            f"the text of '{self.code.co_name}' was edited after Python had loaded it",
            ir.Location(self.file, self.code.co_firstlineno),
            hint="Reload its module, or start the program again.",
        )

    def _find(self, code: CodeType) -> ast.FunctionDef | ast.Lambda:
        first = code.co_firstlineno
        try:
            found = self._find_lambda(code) if code.co_name == "<lambda>" else self._find_definition(first)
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

    def _find_lambda(self, code: CodeType) -> ast.Lambda | None:
        places = [(line, column) for line, _, column, end in code.co_positions() if line and column and end]
        candidates = [
            node
            for node in _lambdas_in("".join(self.lines))
            if node.lineno == code.co_firstlineno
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


@contextmanager
def inlining(inliner: Inliner | None) -> Iterator[None]:
    """Meanwhile a helper that Python itself calls, as an operator or a callback, goes to `inliner`."""
    token = _inliner.set(inliner)
    try:
        yield
    finally:
        _inliner.reset(token)


def call_inlined(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (inliner := _inliner.get()) is None:
        raise ir.CompileError("a function that a kernel defines can be called only by that kernel")
    return inliner(function, list(args), kwargs)


class Helper(FunctionLike):
    """A function marked `@tw.inline`. Outside a kernel it is the plain function."""

    def __init__(self, function: Callable[..., Any], source: Source | None = None) -> None:
        if not inspect.isfunction(function):
            raise ir.CompileError(f"expected a Python function, not {function!r}")
        functools.update_wrapper(self, function)
        self.function = function
        self._source = source or Source(function)

    @property
    def source(self) -> Source:
        if self._source.code is not self.function.__code__:  # a reloader swapped the body
            self._source = Source(self.function)
        return self._source

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_inlined(self, *args, **kwargs) if _inliner.get() else self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)


_first_used: weakref.WeakKeyDictionary[Callable[..., Any], Source] = weakref.WeakKeyDictionary()


def unmarked_helper(function: Callable[..., Any]) -> Helper:
    """For a lambda or a property. It keeps the text of its first use, whatever becomes of the file."""
    helper = Helper(function, _first_used.get(function))
    if helper.source.tree:  # or else it raises
        _first_used[function] = helper.source
    return helper
