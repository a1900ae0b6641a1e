"""Lets what a decorator makes of a function be copied and pickled. Code is stored by name, never by value."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any, Self

Recipe = tuple[Callable[..., Any], tuple[Any, ...]]  # a callable and its arguments, as `__reduce__` gives


class FunctionLike:
    """A copy is the object itself. Pickle stores its name, or else how to make it from its function."""

    __qualname__: str
    __wrapped__: Callable[..., Any]

    def _recipe(self, function: object) -> Recipe:
        return type(self), (function,)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> str | Recipe:
        function, module, name = self.__wrapped__, self.__module__, self.__qualname__
        named = _find(sys.modules.get(module), name)
        if named is self:
            return name
        if getattr(named, "__wrapped__", None) is function:  # its name now belongs to a decorator's result
            return self._recipe(_Deferred((getattr, (named, "__wrapped__"))))
        if "<locals>" in name and function.__code__ in (codes := _local_codes(module, name)):
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
            state = {x: getattr(function, x) for x in ("__defaults__", "__kwdefaults__", "__annotations__")}
            place = module, name, codes.index(function.__code__)
            return self._recipe(_Deferred((_local_function, (*place, cells, state))))
        return self._recipe(function)


@dataclass
class _Deferred:
    """Is unpickled as the result of its recipe."""

    recipe: Recipe

    def __reduce__(self) -> Recipe:
        return self.recipe


def _find(holder: Any, qualname: str) -> Any:
    for name in qualname.split("."):
        holder = getattr(holder, name, None)
    return holder


def _local_codes(module: str, qualname: str) -> list[CodeType]:
    """The code of the functions of that name, which is among the constants of the function around them."""

    def nested(code: Any) -> Iterator[CodeType]:
        if isinstance(code, CodeType):
            yield code
            for constant in code.co_consts:
                yield from nested(constant)

    outer = inspect.unwrap(_find(importlib.import_module(module), qualname.partition(".<locals>")[0]))
    return [code for code in nested(getattr(outer, "__code__", None)) if code.co_qualname == qualname]


def _local_function(module: str, qualname: str, index: int, cells: list[Any], state: dict[str, Any]) -> Any:
    code = _local_codes(module, qualname)[index]
    function = FunctionType(code, vars(sys.modules[module]), closure=tuple(map(CellType, cells)))
    for name, value in state.items():
        setattr(function, name, value)
    return function
