"""Evaluates calls, and the definitions of the functions that they inline."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tilewright import ir
from tilewright.frontend import evaluation, hints, limits, messages, mutation, python, values
from tilewright.frontend.closures import Closure, closure_of
from tilewright.frontend.evaluation import Callback
from tilewright.frontend.expressions import Expressions
from tilewright.frontend.source import Helper, unmarked_helper
from tilewright.language import scans
from tilewright.language.arrays import as_tile, describe
from tilewright.language.context import fail
from tilewright.language.loops import SerialLoop, unroll
from tilewright.language.natives import NativeFunction
from tilewright.language.signatures import signature_of

_TAKE_FUNCTIONS = (map, filter, functools.reduce, functools.partial, scans.scan, scans.reduce)
_REFUSED = (eval, exec, globals, locals, vars, setattr, delattr, iter, next, open, input, __import__, super)
_IN_PLACE = {"setitem", *(f"i{x.__name__.strip('_')}" for x in python.BINARY.values())}


class Calls(Expressions):
    def inline(self, function: Closure, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def Lambda(self, node: ast.Lambda | ast.FunctionDef) -> Closure:
        args, kinds = node.args, inspect.Parameter
        positional = [*args.posonlyargs, *args.args]
        unset: list[ast.expr | None] = [None] * (len(positional) - len(args.defaults))
        groups: list[tuple[Any, list[ast.arg], list[ast.expr | None]]] = [
            (kinds.POSITIONAL_OR_KEYWORD, positional, [*unset, *args.defaults]),
            (kinds.VAR_POSITIONAL, [args.vararg] if args.vararg else [], [None]),
            (kinds.KEYWORD_ONLY, args.kwonlyargs, args.kw_defaults),
            (kinds.VAR_KEYWORD, [args.kwarg] if args.kwarg else [], [None]),
        ]
        parameters = [
            kinds(name.arg, kind, default=self.visit(default) if default else kinds.empty)
            for kind, names, values in groups
            for name, default in zip(names, values, strict=False)
        ]
        return Closure(self.function.source, node, inspect.Signature(parameters), self.lookup)

    def Call(self, node: ast.Call) -> Any:
        function, args = self.visit(node.func), self.items(node.args)
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.visit(keyword.value)
            kwargs.update({keyword.arg: value} if keyword.arg else evaluation.evaluate(dict, value))
        if not (callable(function) or isinstance(function, ir.DType)):
            text = ast.unparse(node.func)
            fail(f"`{text}` is {describe(function)}, not a function", hint=hints.for_call(text))
        return self.call(function, args, kwargs)

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if inspect.ismethod(function) and isinstance(function.__func__, Helper):
            return self.call(function.__func__, [function.__self__, *args], kwargs)
        if isinstance(values.member(type(function), "__call__"), Helper):
            return self.call(self.attribute(function, "__call__"), args, kwargs)
        if isinstance(function, functools.partial):
            return self.call(function.func, [*function.args, *args], function.keywords | kwargs)
        if inspect.isfunction(function) and function.__name__ == "<lambda>":
            function = unmarked_helper(function)
        if isinstance(function, Helper):
            function = closure_of(function, self.session.reads)
        if isinstance(function, Closure):
            return self.inline(function, args, kwargs)
        if isinstance(function, Callback):
            return self.call(function.function, args, kwargs)
        if isinstance(function, ir.DType):
            return as_tile(*args).astype(function)
        if function is print:
            return messages.kernel_print(*args, **kwargs)
        if function is breakpoint:
            return messages.kernel_breakpoint(self.variables)
        if function is hasattr:
            return self.has_attribute(*args)
        if function is getattr:
            holder, name, *default = args
            is_missing = default and not self.has_attribute(holder, name)
            return default[0] if is_missing else self.attribute(holder, name)
        if values.is_getter(function):
            paths = function.__reduce__()[1]
            found = [functools.reduce(self.attribute, path.split("."), *args) for path in paths]
            return tuple(found) if found[1:] else found[0]
        return self._call_python(function, args, kwargs)

    def _call_python(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Calls a function of the language or of a library, or makes an object."""
        _check_callable(function, args, kwargs)
        if function is reversed and len(args) == 1 and isinstance(args[0], range):
            return args[0][::-1]
        if function is enumerate and args and isinstance(args[0], SerialLoop):
            return args[0].numbered(*args[1:], **kwargs)
        if function in _TAKE_FUNCTIONS and args and (callable(args[0]) or isinstance(args[0], ir.DType)):
            args = [Callback(args[0], is_test=function is filter), *args[1:]]
        if function in (scans.scan, scans.reduce) and callable(kwargs.get("combine")):
            kwargs = kwargs | {"combine": Callback(kwargs["combine"], is_test=False)}
        if function in (sorted, min, max) and callable(kwargs.get("key")):
            kwargs = kwargs | {"key": Callback(kwargs["key"], is_test=True)}
        if function not in (len, isinstance, unroll):
            limits.check_ranges(args)
        stand_in = None
        if messages.holds_run_time(args) and (inspect.isbuiltin(function) or inspect.isclass(function)):
            stand_in = python.STAND_INS.get(function)
        if inspect.isclass(function) and not evaluation.holds_only_constants([args, kwargs]):
            kwargs = kwargs | self._defaults(function, args, kwargs)
        try:
            with mutation.guarded(self._read_only(function, [*args, *kwargs.values()]), self.check_mutable):
                result = evaluation.call(function, args, kwargs, stand_in)
        except TypeError as error:
            raise hints.python_error(error, hints.for_arguments(function, args, kwargs)) from error
        # A loop's body may be built twice, which would find an iterator used up.
        if isinstance(result, Iterator):
            return unroll(result)
        return self.made_here(result) if function in (list, dict, sorted) else result

    def _read_only(self, function: Any, arguments: list[Any]) -> list[Any]:
        """What a call could change, and must not."""
        if function is len or values.is_own(function):
            return []
        return [
            x
            for x in mutation.mutable_among([*values.owner_of(function), *arguments])
            if (
                self.session.reads.is_outside_memory(x)
                if isinstance(x, np.ndarray)
                else not self.is_mutable(x)
            )
        ]

    def _defaults(self, kind: type, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Watches the defaults of a user's record, and gives those that come from a factory."""
        if values.is_own(kind):
            return {}
        for name in ("__new__", "__init__"):
            if inspect.isfunction(getattr(kind, name)):
                for defaults in ("__defaults__", "__kwdefaults__"):
                    self.attribute(self.attribute(kind, name), defaults)
        if not dataclasses.is_dataclass(kind):
            return {}
        given = signature_of(kind).bind_partial(*args, **kwargs).arguments
        return {
            field.name: self.call(field.default_factory, [], {})
            for field in dataclasses.fields(kind)
            if field.init and field.name not in given and field.default_factory is not dataclasses.MISSING
        }


def _check_callable(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> None:
    name, module = getattr(function, "__name__", repr(function)), values.module_of(function)
    library = module.partition(".")[0]
    if type(function).__module__ == "tilewright.runtime.jit":
        hint = (
            f"Mark a helper with @tw.inline. For both, write `body = tw.inline({name})` outside the kernel."
        )
        fail(f"a kernel cannot call the kernel '{name}'", hint=hint)
    if function in _REFUSED:
        fail(f"'{name}' is not supported in a kernel")
    if library in ("numpy", "torch") and messages.holds_run_time([*args, *kwargs.values()]):
        fail(f"{library}'s '{name}' cannot take a kernel's values", hint=hints.for_function(name))
    if _is_random(module, name):
        fail(
            f"a kernel cannot call {library}'s '{name}', which draws random numbers while it is compiled",
            hint="Use tw.rand(seed, counter) or tw.randn(seed, counter), with the seed as an argument.",
        )
    if _changes_tensor(
        name, [*values.owner_of(function), *args], kwargs, library
    ):  # each check would repeat it
        fail(
            f"a kernel cannot call torch's '{name}', which changes a tensor",
            hint="Pass the tensor as an argument, and assign to its elements.",
        )
    if not (values.is_library(module) or inspect.isclass(function) or isinstance(function, NativeFunction)):
        hint = hints.for_function(name) if library == "triton" else "Mark a helper with @tw.inline."
        fail(f"a kernel cannot call '{name}'", hint=hint)
    if inspect.isclass(function) and _runs_users_code(function):
        # What such code reads is not seen, so an edit to it could leave the kernel stale.
        fail(
            f"a kernel cannot make a '{name}', whose class has a constructor of its own",
            hint="Use a NamedTuple or a plain dataclass, or make it outside and pass it as a constant.",
        )


def _changes_tensor(name: str, args: list[Any], kwargs: dict[str, Any], library: str) -> bool:
    """By its spelling, since a tensor may be too large to copy and compare."""
    if name.strip("_") in _IN_PLACE:
        return any(map(values.is_tensor, args[:1]))
    has_target = kwargs.get("out") is not None or kwargs.get("inplace") is True
    return library == "torch" and (has_target or (name.endswith("_") and not name.endswith("__")))


def _is_random(module: str, name: str) -> bool:
    if module.partition(".")[0] != "torch":
        return module.startswith("numpy.random")
    torch = sys.modules["torch"]
    operator = getattr(torch.ops.aten, name, None)
    overloads = (getattr(operator, x) for x in getattr(operator, "overloads", tuple)())
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


def _runs_users_code(kind: type) -> bool:
    methods = [getattr(kind, name, None) for name in ("__new__", "__init__", "__post_init__")]
    methods += type(kind).__call__, kind.__setattr__
    written = [x for x in methods if inspect.isfunction(x) and x.__code__.co_filename != "<string>"]
    return any(not values.is_library(x.__module__) and x.__module__ != "enum" for x in written)
