"""What a kernel read from the Python program around it, so that the next launch notices a change.

The reads are written out as a straight-line function that makes them all again, and compares the answers.
Plain values are compared by their contents. A foreign object is compared only by its type, and is then asked
what the first one was asked. So a kernel is built again only if an answer differs, and keeps no object alive.
"""

from __future__ import annotations

import keyword
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from tilewright.frontend import values
from tilewright.language.loops import unroll


@dataclass(frozen=True, slots=True)
class Captures:
    changed: Callable[[], bool]


class Reads:
    """Makes reads and records them. `constants` are the call's own, and equal ones come with each call."""

    def __init__(self, constants: Iterable[Any] = ()) -> None:
        self._lines: list[str] = []
        self._scope: dict[str, Any] = {"same": values.same, "parts": values.parts, "state": _state}
        self._held: dict[int, str] = {}  # the name in the scope of each object that the function holds
        self._answers: dict[str, Any] = {}  # by the expression that gave them
        self._sources: dict[int, tuple[Any, str]] = {}  # each object from outside, and its variable
        self._labels: dict[int, str] = {}
        for x in values.nested(constants):
            if id(x) in self._sources or values.is_frozen(x):
                continue
            if values.is_bound(x):  # it is equal to itself, whatever it holds by then
                self._expect(self._hold(x), x, "this")
            elif not values.is_plain(x):
                self._sources[id(x)] = x, self._hold(x)

    def is_outside(self, x: object) -> bool:
        """Whether `x` is an object of the program's that may change, and not one that the kernel made."""
        return id(x) in self._sources

    def is_outside_memory(self, array: np.ndarray) -> bool:
        """Whether this is an array of the program's, or a view of one."""
        others = (x for x, _ in self._sources.values() if isinstance(x, np.ndarray))
        return any(np.may_share_memory(array, x) for x in others)

    def label(self, x: object) -> str:
        """The name through which the kernel reached an object, for errors."""
        return self._labels.get(id(x), "this")

    def adopt(self, container: object) -> None:
        """Takes a new container as the kernel's own, which it may change."""
        if id(container) in self._sources:
            del self._sources[id(container)]

    def has(self, scope: dict[str, Any], name: str) -> bool:
        return bool(self._read(f"{name!r} in {self._hold(scope)}", name in scope, name))

    def item(self, scope: dict[str, Any], name: str) -> Any:
        return self._read(f"{self._hold(scope)}[{name!r}]", scope[name], name)

    def cell(self, cell: Any, name: str) -> Any:
        return self._read(f"{self._hold(cell)}.cell_contents", cell.cell_contents, name)

    def attribute(self, holder: object, name: str) -> Any:
        value = getattr(holder, name)
        if _is_definition(holder, value):
            return values.for_kernel(value)
        if values.is_iterator(value) and getattr(holder, name) is not value:  # a property that yields
            return self.call(getattr, [holder, name], {})
        source = self._spell(holder)
        is_word = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        return self._read(f"{source}.{name}" if is_word else f"getattr({source}, {name!r})", value, name)

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Calls a function now and at each check. An iterator that it returns is read to its end."""
        spelled = [*map(self._spell, args), *([f"**{self._spell(dict(kwargs))}"] if kwargs else [])]
        expression = f"{self._spell(function)}({', '.join(spelled)})"
        value = function(*args, **kwargs)
        if values.is_iterator(value):
            expression, value = f"{self._hold(unroll)}({expression})", unroll(value)
        labels = (self._labels.get(id(x)) for x in (*values.owner_of(function), *args))
        return self._read(expression, value, next(filter(None, labels), "this"))

    def finish(self) -> Captures:
        alike = defaultdict(list)
        for x, variable in self._sources.values():
            if not isinstance(x, (tuple, *values.METHODS)):
                alike[type(x)].append(f"id({variable})")
        # What the kernel saw as two objects must not have become one.
        distinct = [f"if len({{{', '.join(x)}}}) < {len(x)}: return True" for x in alike.values() if x[1:]]
        body = "\n        ".join([*self._lines, *distinct, "return False"])
        # If a read now fails, building the kernel again will say why.
        source = f"def changed():\n    try:\n        {body}\n    except Exception:\n        return True"
        exec(source, self._scope)
        return Captures(self._scope.pop("changed"))

    def _hold(self, x: object) -> str:
        name = self._held.setdefault(id(x), f"held{len(self._held)}")
        self._scope[name] = x
        return name

    def _read(self, expression: str, value: Any, label: str) -> Any:
        if expression not in self._answers or not values.same(value, self._answers[expression]):
            self._answers[expression] = value
            if value is None or isinstance(value, bool):
                self._lines.append(f"if ({expression}) is not {value}: return True")
            else:
                variable = f"x{len(self._lines)}"
                self._lines.append(f"{variable} = {expression}")
                self._expect(variable, value, label)
        return values.for_kernel(value)

    def _expect(self, variable: str, x: Any, label: str) -> None:
        """Adds the tests that `variable` stands for `x`."""
        if values.is_frozen(x):
            held = self._hold(x)
            return self._unless(f"{variable} is not {held} and not same({variable}, {held})")
        if id(x) in self._sources:
            return self._unless(f"{variable} is not {self._sources[id(x)][1]}")
        self._sources[id(x)], self._labels[id(x)] = (x, variable), label
        self._unless(f"type({variable}) is not {self._hold(type(x))}")
        if values.is_array(x):
            return self._unless(f"state({variable}) != {self._hold(_state(x))}")
        if (parts := values.parts(x)) is None:
            return None
        if all(map(values.is_frozen, parts)):
            return self._unless(f"not same(parts({variable}), {self._hold(parts)})")
        names = [f"x{len(self._lines)}_{i}" for i in range(len(parts))]
        self._lines.append(f"[{', '.join(names)}] = parts({variable})")
        for name, part in zip(names, parts, strict=True):
            self._expect(name, part, label)

    def _unless(self, difference: str) -> None:
        self._lines.append(f"if {difference}: return True")

    def _spell(self, x: Any) -> str:
        """An expression for what stands in the place of `x` at a later call."""
        if id(x) in self._sources:
            return self._sources[id(x)][1]
        if type(x) in (int, str, bool):
            return f"({x!r})"
        if values.is_frozen(x):
            return self._hold(x)
        if values.is_array(x):
            return f"{self._hold(x.copy())}.copy()"
        parts = values.parts(x) or ()
        if type(x) in (tuple, list, set, frozenset):
            return f"{type(x).__name__}([{', '.join(map(self._spell, parts))}])"
        if type(x) is dict:
            return f"{{{', '.join(f'{self._spell(k)}: {self._spell(v)}' for k, v in x.items())}}}"
        if parts and isinstance(x, values.METHODS) and isinstance(parts[1], str):
            return f"getattr({self._spell(parts[0])}, {parts[1]!r})"
        # It cannot be made again, so what it holds must stay the very objects that they are.
        for part in filter(self.is_outside, values.nested([x])):
            self._unless(f"{self._spell(part)} is not {self._hold(part)}")
        return self._hold(x)


def _state(array: np.ndarray) -> tuple[Any, ...]:
    return array.dtype, array.shape, array.tobytes()


def _is_definition(holder: object, value: object) -> bool:
    """Whether this is one of a library's functions or fixed constants, as opposed to a setting."""
    if not (isinstance(holder, ModuleType) and values.is_library(holder.__name__)):
        return False
    is_named = callable(value) or isinstance(value, ModuleType)
    return is_named or holder.__name__ in ("tilewright", "math")
