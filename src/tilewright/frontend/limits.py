"""Bounds on the work done at compile time, so that a slip is an error and not a hang."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from typing import Any

from tilewright.language.context import fail

MAX_INLINE_DEPTH = 24
MAX_COPIES = 20_000  # of loop bodies and helpers, in one kernel
_MAX_ITEMS = 1 << 20
_MAX_BITS = 1 << 12


def check_ranges(values: Iterable[Any]) -> None:
    for x in values:
        if isinstance(x, range) and x[_MAX_ITEMS:]:
            fail(f"{x} is too long to go through at compile time", hint="Loop over it with for.")


def check_operation(operation: ast.operator, a: Any, b: Any) -> None:
    """Refuses arithmetic on constants whose result would be huge."""
    if isinstance(a, int) and isinstance(b, int):
        bits = {
            ast.Pow: (a.bit_length() - 1) * b,
            ast.LShift: a.bit_length() + b,
            ast.Mult: a.bit_length() + b.bit_length(),
        }
        if a and bits.get(type(operation), 0) > _MAX_BITS:
            fail(f"this constant has more than {_MAX_BITS:,} bits")
    for items, count in ((a, b), (b, a)):
        if isinstance(items, tuple | list | str) and isinstance(operation, ast.Mult | ast.Add):
            times = count if isinstance(count, int) else 1
            if len(items) * times > _MAX_ITEMS:
                fail(f"this {type(items).__name__} has more than {_MAX_ITEMS:,} items")
