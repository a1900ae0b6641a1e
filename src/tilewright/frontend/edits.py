"""Tells whether a file's text is what a function was compiled from, or has been edited since."""

from __future__ import annotations
import __future__

import bisect
import contextlib
import dis
import functools
import linecache
import os
import time
import traceback
import warnings
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

_IMPORTED_AT = time.time()


def may_be_edited(function: Any) -> bool:
    """Whether a text that compiles to other code than the function's shows an edit."""
    file, scope = function.__code__.co_filename, function.__globals__
    entry: tuple[Any, ...] = linecache.cache.get(file, ())
    if len(entry) < 4 or entry[1] is None:  # a notebook's cell, or a member of an archive
        return False
    if scope.get("__loader__") is None or type(scope["__loader__"]) is SourceFileLoader:
        return True
    # An import hook such as pytest's rewrites code, so only times can tell.
    frames = (frame for frame, _ in traceback.walk_stack(None))
    is_loading = any(x.f_globals is scope and x.f_code.co_name == "<module>" for x in frames)
    return _IMPORTED_AT < entry[1] <= time.time() and not is_loading


def counterpart(code: CodeType, scope: dict[str, Any], text: str) -> CodeType | None:
    """The code in `text` that does what `code` does. An edit elsewhere in the file may have moved it."""
    if code in _cached_codes(code.co_filename, scope):
        return code
    flags = code.co_flags & __future__.annotations.compiler_flag
    namesakes = [x for x in _compiled_codes(text, flags) if x.co_name == code.co_name]
    if code in namesakes:
        return code
    namesakes.sort(key=lambda x: abs(x.co_firstlineno - code.co_firstlineno))
    meaning = _meaning(code)
    return next((x for x in namesakes if _meaning(x) == meaning), None)


def _cached_codes(file: str, scope: dict[str, Any]) -> list[CodeType]:
    """Those in the file's bytecode, if that is newer than the file. Reading it is quicker than compiling."""
    with contextlib.suppress(AttributeError, ImportError, KeyError, OSError, SyntaxError, TypeError):
        spec = scope["__spec__"]
        if spec.origin == file and os.stat(spec.cached).st_mtime_ns > os.stat(file).st_ctime_ns:
            return list(_within(spec.loader.get_code(spec.name)))
    return []


@functools.lru_cache(maxsize=16)
def _compiled_codes(text: str, flags: int) -> list[CodeType]:
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return list(_within(compile(text, "<text>", "exec", flags, dont_inherit=True)))
    return []


def _within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _within(constant)


def _meaning(code: CodeType) -> list[Any]:
    """The instructions, without what depends on their layout or on the code around the function."""
    kept = [x for x in dis.get_instructions(code) if x.opname not in ("EXTENDED_ARG", "NOP", "PUSH_NULL")]
    offsets = [x.offset for x in kept]

    def operand(x: dis.Instruction) -> Any:
        if x.opcode in dis.hasjrel:
            return bisect.bisect_left(offsets, x.argval)
        if isinstance(x.argval, CodeType):
            return _meaning(x.argval)
        return sorted(map(repr, x.argval)) if isinstance(x.argval, frozenset) else repr(x.argval)

    # `tw.exp(x)` is compiled as a method call unless the same file or cell imports `tw`.
    steps = [(x.opname.replace("LOAD_METHOD", "LOAD_ATTR"), operand(x)) for x in kept]
    return [code.co_varnames, code.co_argcount, code.co_kwonlyargcount, *steps]
