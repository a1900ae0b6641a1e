"""Matches a call to a kernel's parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.ir.facts import SMALL
from tilewright.language.signatures import signature_of, type_name
from tilewright.runtime import arguments
from tilewright.runtime.arguments import Argument, Array
from tilewright.runtime.tensor_spec import VECTOR_BYTES


class Call:
    """The arguments of one call. Calls with equal `traits` are of one kind, and can share their code."""

    __slots__ = ("arguments", "arrays", "constants", "pointers", "slots", "traits")

    def __init__(self, given: list[Argument], constants: dict[str, Any]) -> None:
        arrays, pointers = [], []
        traits: list[Any] = []
        slots: list[int | float] = []
        for x in given:
            if isinstance(x, Array):
                arrays.append(x)
                pointers.append(x.pointer)
                traits += x.spec.traits, not x.pointer % VECTOR_BYTES
                slots += x.spec.slots
            elif x is None:
                traits.append(None)
            else:
                traits += type(x), type(x) is int and abs(x) <= SMALL
                slots.append(x)
        traits += map(arguments.frozen, constants.values())
        self.arguments, self.constants, self.arrays, self.pointers = given, constants, arrays, pointers
        self.traits, self.slots = tuple(traits), slots


class Signature:
    """A function's parameters. Defaults are read at each call, since they can be edited."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.code = function.__code__
        declared = signature_of(function, follow_wrapped=False).parameters.values()
        self.is_variadic = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in declared)
        self.names = [p.name for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self.types = [type_name(p.annotation) for p in declared][: len(self.names)]
        self.constants = dict.fromkeys(p.name for p in declared if p.kind is p.KEYWORD_ONLY)

    def complete(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """Every run-time argument in order, and every constant. Raises TypeError if the call does not fit."""
        function, names = self._function, self.names
        named = {**self.constants, **(function.__kwdefaults__ or {}), **kwargs}
        if len(args) < len(names):
            defaults, args = function.__defaults__ or (), list(args)
            for i in range(len(args), len(names)):
                if names[i] in named and i >= self.code.co_posonlyargcount:
                    args.append(named.pop(names[i]))
                elif len(names) - i <= len(defaults):
                    args.append(defaults[i - len(names)])
                else:
                    raise TypeError(f"missing the argument '{names[i]}'")
        elif len(args) > len(names):
            raise TypeError(f"too many positional arguments: it takes {len(names)}, and got {len(args)}")
        if len(named) > len(self.constants):
            name = list(named)[-1]
            raise TypeError(f"'{name}' is given twice" if name in names else f"it has no parameter '{name}'")
        if len(function.__kwdefaults__ or ()) < len(named):
            for name in self.constants.keys() - kwargs.keys() - (function.__kwdefaults__ or {}).keys():
                raise TypeError(f"missing the constant '{name}'")
        return args, named

    def read(self, args: Sequence[Any], constants: dict[str, Any]) -> Call:
        """Takes what `complete` returned. Raises TypeError, with the reason, for a bad argument."""
        for name, x in constants.items():
            if type(x) is not int:
                arguments.check_constant(name, x)
        return Call(list(map(arguments.read, self.names, self.types, args)), constants)
