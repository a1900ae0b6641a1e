"""Arguments that are tuples or lists. Their items are the real arguments, with names such as `grads[2]`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any

_MAX_DEPTH = 8


def is_nested(x: object) -> bool:
    return isinstance(x, (tuple, list))


def mapped(function: Callable[[str, Any], Any], name: str, x: Any, depth: int = 0) -> Any:
    """`x` with `function(name, item)` for each item. Lists stay lists, and named tuples keep their class."""
    if not is_nested(x):
        return function(name, x)
    if depth == _MAX_DEPTH:
        raise TypeError(f"'{name}' is nested more than {_MAX_DEPTH} deep")
    fields = getattr(x, "_fields", None)
    names = [f"{name}.{field}" for field in fields] if fields else [f"{name}[{i}]" for i in range(len(x))]
    items = [mapped(function, own, item, depth + 1) for own, item in zip(names, x, strict=True)]
    return x._make(items) if fields else items if isinstance(x, list) else tuple(items)


def flattened(named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Every item, by its name and in order."""
    found: dict[str, Any] = {}
    for name, x in named:
        mapped(found.__setitem__, name, x)
    return found


def outline(x: Any) -> Hashable:
    """`x` with None for each item, and tuples for its lists. It is all that a kernel compiles in."""
    if not is_nested(x):
        return None
    return x._make(map(outline, x)) if getattr(x, "_fields", None) else tuple(map(outline, x))


def parameter_of(name: str) -> str:
    """The parameter that holds the item of this name."""
    return name.partition("[")[0].partition(".")[0]
