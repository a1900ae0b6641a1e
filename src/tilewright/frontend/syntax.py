"""Questions about a syntax tree: which names it binds or reads, and how control can leave it."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tilewright.language.arrays import Tensor, Tile


def _within(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes and all that they contain, except for what has a scope of its own."""
    for node in nodes:
        yield node
        if not isinstance(node, ast.FunctionDef | ast.Lambda | ast.comprehension):
            yield from _within(ast.iter_child_nodes(node))


def assigned(nodes: Iterable[ast.AST], variables: Mapping[str, Any]) -> list[str]:
    """The names that running `nodes` may bind. Writing to a view's elements does not bind its name."""
    names: list[str | None] = []
    in_place: set[ast.AST] = set()
    for node in _within(nodes):
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            in_place |= {node.target} if isinstance(variables.get(node.target.id), Tensor) else set()
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node not in in_place:
            names.append(node.id)
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            name = getattr(node.value, "id", "")
            names.append(name if isinstance(variables.get(name), Tile) else None)
        elif isinstance(node, ast.FunctionDef | ast.MatchAs):
            names.append(node.name)
    return list(dict.fromkeys(filter(None, names)))


def _reads(nodes: Iterable[ast.AST]) -> Iterator[ast.Name]:
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            yield node
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            yield node.target


def start(node: ast.stmt | ast.expr) -> tuple[int, int]:
    return node.lineno, node.col_offset


def end(node: ast.stmt | ast.expr) -> tuple[int, int]:
    return node.end_lineno or 0, node.end_col_offset or 0


def read_after(function: ast.AST, statement: ast.stmt) -> set[str]:
    """The names that `function` reads in the text after `statement`."""
    return {x.id for x in _reads([function]) if start(x) >= end(statement)}


def may_be_read_again(function: ast.AST, statement: ast.stmt, name: str) -> bool:
    """Whether `name` is read after `statement`, in a loop around it, or by an inner function."""
    inner: list[ast.AST] = []
    for node in _within(ast.iter_child_nodes(function)):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            inner.append(node)
        elif isinstance(node, ast.For | ast.While) and statement in ast.walk(node):
            inner += node.body if isinstance(node, ast.For) else [node]
    return name in read_after(function, statement) or any(x.id == name for x in _reads(inner))


def contains(nodes: Iterable[ast.AST], kind: type[ast.stmt]) -> bool:
    return any(isinstance(node, kind) for node in _within(nodes))


def breaks(body: Iterable[ast.AST]) -> bool:
    """Whether a loop's body has a `break` of its own. One in an inner loop's `else` counts."""
    return any(
        isinstance(node, ast.Break)
        or breaks(node.orelse if isinstance(node, ast.For | ast.While) else ast.iter_child_nodes(node))
        for node in body
    )


def is_last(function: ast.AST, statement: ast.stmt) -> bool:
    """Whether nothing of the function runs after `statement`; a launch's other roles run beside it."""

    def ends(body: list[ast.stmt]) -> bool:
        last = body[-1] if body else None
        if isinstance(last, ast.If):
            return ends(last.body) or ends(last.orelse)
        return last is statement or (isinstance(last, ast.With) and statement in last.body)

    return isinstance(function, ast.FunctionDef) and ends(function.body)
