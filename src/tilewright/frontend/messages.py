"""Text with run-time values in it: f-strings, `print`, `breakpoint` and the messages of asserts."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilewright import ir
from tilewright.frontend.evaluation import evaluate
from tilewright.frontend.values import fields
from tilewright.language.arrays import Array, Tensor, Tile, describe
from tilewright.language.context import builder
from tilewright.language.loops import Span


@dataclass(frozen=True)
class Field:
    tile: Tile
    format: str = ""


@dataclass(frozen=True)
class Text:
    """A string, some parts of which are known only at run time."""

    parts: tuple[str | Field, ...]


def holds_run_time(x: Any) -> bool:
    if isinstance(x, Array | Span | Text):
        return True
    if isinstance(x, slice):
        x = x.start, x.stop, x.step
    elif isinstance(x, dict):
        x = list(x.values())
    elif names := fields(x):
        x = [getattr(x, name) for name in names]
    return isinstance(x, tuple | list) and any(map(holds_run_time, x))


def parts_of(x: Any, specification: str = "") -> list[str | Field]:
    """What `format(x, specification)` would give."""
    if not holds_run_time(x):
        return [evaluate(format, x, specification)]
    if isinstance(x, Text):
        return list(x.parts)
    if isinstance(x, Span):
        return [*parts_of(x.start), ":", *parts_of(x.stop)]
    if isinstance(x, Array):
        format(0.0 if x.dtype.is_float else 0, specification)  # fails here if the specification is wrong
        return [Field(x.copy(), specification)]
    if not isinstance(x, tuple | list):
        return [describe(x)]
    inner = [part for item in x for part in (", ", *parts_of(item))][1:]
    return ["[", *inner, "]"] if isinstance(x, list) else ["(", *inner, ",)" if len(x) == 1 else ")"]


def scalar_parts(x: Any) -> list[str | ir.Value]:
    """`x` for an error message, which can show scalars but only describe arrays."""
    if isinstance(x, Array) and x.ndim:
        return [describe(x)]
    parts = parts_of(x) if holds_run_time(x) else [repr(x) if isinstance(x, str) else format(x)]
    return [p if isinstance(p, str) else describe(p.tile) if p.tile.ndim else p.tile.value for p in parts]


def witnesses(test: ast.expr, seen: dict[ast.expr, Any]) -> list[str | ir.Value]:
    """The values that explain why `test` is false."""
    sides = [
        x for node in ast.walk(test) if isinstance(node, ast.Compare) for x in (node.left, *node.comparators)
    ]
    names = [node for node in ast.walk(test) if isinstance(node, ast.Name)]
    shown: dict[str, list[str | ir.Value]] = {}
    for node in [*sides, *names]:
        value, text = seen.get(node), ast.unparse(node)
        is_number = isinstance(value, int | float | str) or (isinstance(value, Tile) and not value.ndim)
        if node not in seen or not (node in sides or is_number):
            continue
        parts = scalar_parts(value)
        if parts != [text] and all(isinstance(x, str) or builder().is_visible(x) for x in parts):
            shown[text] = parts
    described = [part for text, parts in shown.items() for part in (", ", f"{text} is ", *parts)]
    return [": ", *described[1:]] if described else []


def _operands(tiles: list[Tile]) -> list[ir.Value]:
    return [value for tile in tiles for value in (tile.value, *tile.extents)]


def kernel_print(*items: Any, sep: str = " ", flush: bool = False) -> None:
    texts, fields = [""], list[Field]()
    for part in [part for item in items for part in (sep, *parts_of(item))][1:]:
        if isinstance(part, str):
            texts[-1] += part
        else:
            fields.append(part)
            texts.append("")
    formats = tuple(field.format for field in fields)
    builder().add("print", _operands([field.tile for field in fields]), texts=tuple(texts), formats=formats)


def kernel_breakpoint(variables: Mapping[str, Any]) -> None:
    tiles: dict[str, Tile] = {}
    constants: dict[str, Any] = {}
    for name, x in variables.items():
        if isinstance(x, Span):
            tiles[name] = x.indices()
        elif isinstance(x, Tile) or (isinstance(x, Tensor) and _is_readable(x)):
            tiles[name] = x.copy()
        elif name.isidentifier() and isinstance(x, bool | int | float | str | ir.DType | None):
            constants[name] = x
    builder().add("breakpoint", _operands(list(tiles.values())), names=tuple(tiles), constants=constants)


def _is_readable(view: Tensor) -> bool:
    """Whether showing a view needs no new specialisation, and cannot race with another role."""
    return view.base.type.kind == "tensor" and all(d.capacity for d in view.dimensions)


def conversion(x: Any, code: int) -> Any:
    """The `!r`, `!s` or `!a` of an f-string."""
    if code == -1 or holds_run_time(x):
        return x
    return evaluate({"r": repr, "s": str, "a": ascii}[chr(code)], x)
