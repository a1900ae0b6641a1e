"""A function that is being inlined, and what all the functions of one kernel share."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tilewright import ir
from tilewright.frontend import limits
from tilewright.frontend.captures import Captures
from tilewright.frontend.source import Helper, Source
from tilewright.language.context import fail


@dataclass
class Session:
    """What all the functions of one kernel share."""

    captures: Captures = field(default_factory=Captures)
    containers: dict[int, tuple[Any, ir.Block]] = field(default_factory=dict)  # and where each was made
    depth: int = 0
    copies: int = 0

    def count_copy(self) -> None:
        self.copies += 1
        if self.copies > limits.MOST_COPIES:
            fail(
                f"the kernel unrolls or inlines code more than {limits.MOST_COPIES:,} times",
                hint="A loop over range(...) stays a loop.",
            )


@dataclass(frozen=True)
class Closure:
    """A function to inline: its syntax, its signature, and where its free names are looked up."""

    source: Source
    tree: ast.FunctionDef | ast.Lambda
    signature: inspect.Signature
    outer: Callable[[str], Any]


def closure_of(helper: Helper, captures: Captures, *, is_kernel: bool = False) -> Closure:
    function = helper.function
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

    def outer(name: str) -> Any:
        if name in cells:
            return captures.read(cells[name], name, functools.partial(getattr, cells[name], "cell_contents"))
        # Also for a builtin, which a global of its name would hide from then on.
        scope = function.__globals__
        found = captures.read(scope, name, functools.partial(scope.get, name))
        if name in scope:
            return found
        return (
            getattr(builtins, name) if hasattr(builtins, name) else fail(f"the name '{name}' is not defined")
        )

    captures.attribute(function, "__code__")
    for defaults in ("__defaults__", "__kwdefaults__"):
        if getattr(function, defaults) and not is_kernel:  # a kernel's defaults arrive as arguments
            captures.attribute(function, defaults)
    signature = inspect.signature(function, follow_wrapped=False)
    return Closure(helper.source, helper.source.tree, signature, outer)
