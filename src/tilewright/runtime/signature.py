"""Matches a call to a kernel's parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tilewright.ir.facts import SMALL
from tilewright.language import nesting
from tilewright.language.signatures import signature_of, type_name
from tilewright.runtime import arguments
from tilewright.runtime.arguments import Array
from tilewright.runtime.tensor_spec import VECTOR_BYTES


class Call:
    """The arguments of one call. Calls with equal `traits` are of one kind, and can share their code.

    `names`, `given` and `arguments` have an entry for each item of a tuple or list, and `outlines` then says
    how the parameters hold them.
    """

    __slots__ = (
        "arguments",
        "arrays",
        "constants",
        "given",
        "names",
        "outlines",
        "pointers",
        "slots",
        "traits",
    )

    def __init__(
        self,
        names: Sequence[str],
        types: Iterable[str],
        raw: Sequence[Any],
        constants: dict[str, Any],
        outlines: Mapping[str, Any] | None = None,
    ) -> None:
        self.names, self.given, self.outlines = names, raw, outlines
        given, arrays, pointers = list(map(arguments.read, names, types, raw)), [], []
        # The classes of named tuples count, which == does not tell apart.
        traits: list[Any] = [arguments.frozen(tuple(outlines.values()))] if outlines else []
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
        if not any(map(nesting.is_nested, args)):
            return Call(self.names, self.types, args, constants)
        named, declared = (
            dict(zip(self.names, args, strict=True)),
            dict(zip(self.names, self.types, strict=True)),
        )
        for name, x in named.items():
            if nesting.is_nested(x) and declared[name] in ("Tensor", *arguments.SCALAR_TYPES):
                raise TypeError(f"'{name}' is declared as {declared[name]}, but got a {type(x).__name__}")
        items, outlines = nesting.flattened(named.items()), {n: nesting.outline(x) for n, x in named.items()}
        types = (declared.get(name, "") for name in items)
        return Call(list(items), types, list(items.values()), constants, outlines)
