"""A function that is being inlined, and what all the functions of one kernel share."""

from __future__ import annotations

import ast
import builtins
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tilewright import ir
from tilewright.frontend import limits
from tilewright.frontend.captures import Reads
from tilewright.frontend.source import Helper, Source, call_inlined
from tilewright.language.context import fail
from tilewright.language.signatures import signature_of


@dataclass
class Session:
    """What all the functions of one kernel share."""

    reads: Reads
    containers: dict[int, tuple[Any, ir.Block]] = field(default_factory=dict)  # and where each was made
    depth: int = 0
    copies: int = 0

    def count_copy(self) -> None:
        self.copies += 1
        if self.copies > limits.MAX_COPIES:
            fail(
                f"the kernel unrolls or inlines code more than {limits.MAX_COPIES:,} times",
                hint="A loop over range(...) stays a loop.",
            )


@dataclass(frozen=True)
class Closure:
    """A function to inline: its syntax, its signature, and where its free names are looked up."""

    source: Source
    tree: ast.FunctionDef | ast.Lambda
    signature: inspect.Signature
    outer: Callable[[str], Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_inlined(self, *args, **kwargs)


def closure_of(helper: Helper, reads: Reads, *, is_kernel: bool = False) -> Closure:
    function = helper.function
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

    def outer(name: str) -> Any:
        if name in cells:
            return reads.cell(cells[name], name)
        if name in function.__globals__:
            return reads.item(function.__globals__, name)
        reads.has(function.__globals__, name)  # a global of that name would hide the builtin from then on
        if not hasattr(builtins, name):
            fail(f"the name '{name}' is not defined")
        return reads.attribute(builtins, name)

    reads.attribute(function, "__code__")
    for defaults in ("__defaults__", "__kwdefaults__"):
        if getattr(function, defaults) and not is_kernel:  # a kernel's defaults arrive as arguments
            reads.attribute(function, defaults)
    return Closure(helper.source, helper.source.tree, signature_of(function, follow_wrapped=False), outer)
