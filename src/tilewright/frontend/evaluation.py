"""The one way in which the front end lets Python compute: an operator, a conversion, iteration or a call.

There are three outcomes. A pure function of plain values is evaluated once. Any other operation on constants
is repeated at each call. One that also involves run-time values cannot be repeated, so it is refused unless
all the code that it can run is inlined.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from tilewright import ir
from tilewright.frontend import values
from tilewright.frontend.captures import Reads
from tilewright.frontend.source import Helper, call_inlined, inlining
from tilewright.language.context import fail
from tilewright.language.loops import unroll
from tilewright.language.natives import NativeFunction

# Pure functions that only keep their arguments, and those that look at containers but not at their items.
_KEEPING = frozenset({"partial", "slice", "type", "callable", "list.append", "list.insert"})
_SHALLOW = frozenset({
    "unroll", "len", "bool", "tuple", "list", "dict", "zip", "enumerate", "reversed", "map", "reduce",
    "chain", "product", "pairwise", "islice", "list.extend", "list.pop", "list.copy", "list.reverse",
    "dict.keys", "dict.values", "dict.items", "dict.get", "dict.pop", "dict.update", "dict.copy",
})  # fmt: skip
_TESTING = frozenset({"filter", "min", "max", "sorted"})  # given a function, they leave the items to it
MUTATORS = frozenset({
    "add", "append", "clear", "discard", "extend", "insert", "pop", "popitem", "remove", "reverse",
    "setdefault", "sort", "update",
})  # fmt: skip

_CONTAINER_METHODS = frozenset({
    "__iter__", "__reversed__", "__getitem__", "__missing__", "__len__", "__bool__",
})  # fmt: skip
_SPECIAL_METHODS = (
    {name for kind in (int, list, operator) for name in dir(kind) if name.startswith("__")}
    - {*dir(object), "__getnewargs__", "__class_getitem__", "__call__"}
) | {*_CONTAINER_METHODS, "__rmatmul__", "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"}

_reads: ContextVar[Reads] = ContextVar("tilewright reads")


@dataclass(frozen=True)
class Callback:
    """Anything that a kernel can call, as a function that Python can call and that is still inlined."""

    function: Any
    is_test: bool  # the caller compares the results, or takes their truth

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = call_inlined(self.function, *args, **kwargs)
        for x in values.nested([result] if self.is_test else []):
            if not values.is_plain(x):
                _admit(x, _SPECIAL_METHODS)
        return result


@contextmanager
def recording(reads: Reads) -> Iterator[None]:
    token = _reads.set(reads)
    try:
        yield
    finally:
        _reads.reset(token)


def evaluate(function: Callable[..., Any], *args: Any) -> Any:
    return call(function, args, {})


def items(x: Any) -> tuple[Any, ...]:
    """What iterating over `x` gives."""
    found: tuple[Any, ...] = evaluate(unroll, x) if isinstance(x, Iterable) else unroll(x)
    return found


def call(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    stand_in: Callable[..., Any] | None = None,
) -> Any:
    """`function(*args, **kwargs)`. A `stand_in` does the same for run-time values."""
    is_pure = values.is_pure(function)
    examined, is_shallow = _examined(function, args, kwargs, is_pure)
    foreign = [x for x in examined if not values.is_plain(x)]
    if is_pure and not foreign:
        return values.for_kernel((stand_in or function)(*args, **kwargs))
    reads = _reads.get()
    for x in (*foreign, *values.owner_of(function)):
        refuse_iterator(x)
    if _can_repeat(function, [*args, *kwargs.values()]):
        with inlining(None):  # as it will be at each check
            return reads.call(function, args, kwargs)
    if not (is_pure or inspect.isclass(function)):
        name = getattr(function, "__name__", type(function).__name__)
        fail(f"'{name}' cannot take a kernel's values", hint="Mark a helper with @tw.inline.")
    if function is not isinstance and not _keeps(function):
        if values.module_of(function) != "_operator":
            args, kwargs = list(map(_for_python, args)), {k: _for_python(x) for k, x in kwargs.items()}
            foreign = [x for x in _examined(function, args, kwargs, is_pure)[0] if not values.is_plain(x)]
        for x in foreign:
            _admit(x, _CONTAINER_METHODS if is_shallow else _SPECIAL_METHODS)
    return values.for_kernel((stand_in or function)(*args, **kwargs))


def refuse_iterator(x: object) -> None:
    if values.is_iterator(x):
        fail(
            f"'{_reads.get().label(x)}' is an iterator, which reading would use up",
            hint="Make a tuple of it outside the kernel.",
        )


def holds_only_constants(x: object) -> bool:
    return not any(map(_is_run_time, values.nested([x])))


def _is_run_time(x: object) -> bool:
    """Whether `x` exists only while this kernel is built: a tile, a loop, an inner function and the like."""
    is_constant = isinstance(x, ir.DType | Helper | NativeFunction | type | tuple) or inspect.isroutine(x)
    return not is_constant and values.is_own(x)


def _examined(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_pure: bool
) -> tuple[Iterable[Any], bool]:
    """The objects whose behaviour can decide the result, and whether only that of containers can."""
    name = getattr(function, "__qualname__", "") if is_pure else ""
    if name in _KEEPING:
        return (), True
    if function is isinstance:
        return args[:1], True
    has_test = name in _TESTING and Callback in map(type, [*args, *kwargs.values()])
    if name in _SHALLOW or has_test or type(function) is operator.itemgetter:
        return args, True
    if function is operator.getitem or function is operator.setitem:
        keys = [x for x in values.nested([args[1]]) if not values.is_plain(x)]
        stored = values.nested(args[0]) if keys and type(args[0]) is dict else ()
        written = args[2:] if values.is_own(args[0]) else ()
        return [args[0], *keys, *stored, *written], not keys
    if function in (operator.add, operator.mul) and all(type(x) in (tuple, list, int) for x in args):
        return (), True
    return values.nested([*values.owner_of(function), *args, *kwargs.values()]), False


def _keeps(function: object) -> bool:
    """Whether this makes a record, which only keeps its arguments."""
    is_record = hasattr(function, "_fields") or hasattr(function, "__dataclass_fields__")
    return is_record or function is SimpleNamespace


def _can_repeat(function: Any, arguments: list[Any]) -> bool:
    owner = values.owner_of(function)
    changes_container = bool(owner) and type(owner[0]) in values.CONTAINERS and function.__name__ in MUTATORS
    if changes_container or function is operator.setitem:
        return False
    builds_ir = values.is_own(function) and function is not unroll
    return not builds_ir and holds_only_constants([owner, arguments])


def _for_python(x: Any) -> Any:
    """An argument that a function can use unwatched: a function is inlined, and a collection is copied."""
    if values.is_plain(x) or values.is_tensor(x):
        return x
    if inspect.isroutine(x) or isinstance(x, functools.partial) or values.is_getter(x):
        return Callback(x, is_test=True)
    if isinstance(x, Iterable) and _unseen(x, _CONTAINER_METHODS) and holds_only_constants(x):
        return evaluate(dict, x) if isinstance(x, Mapping) else items(x)
    return x


def _unseen(x: object, names: Iterable[str]) -> list[str]:
    """Those of an object's special methods that could depend on something that no check sees."""
    has_hidden_state = _reads.get().is_outside(x) and values.parts(x) is None

    def is_unseen(method: Any) -> bool:
        if inspect.isfunction(method):
            return method.__code__.co_filename != "<string>" and method.__module__ != "enum"
        return has_hidden_state and getattr(method, "__objclass__", object) is not object

    return [name for name in sorted(names) if is_unseen(values.member(type(x), name))]


def _admit(x: Any, methods: Iterable[str]) -> None:
    """Lets a foreign object take part in an operation that is not repeated."""
    reads, kind = _reads.get(), type(x)
    if values.is_tensor(x):
        fail(f"'{reads.label(x)}' is a tensor from outside the kernel", hint="Pass it as an argument.")
    if isinstance(x, type):
        return
    if _unseen(x, methods):
        fail(
            f"a {kind.__name__} cannot meet a kernel's values, because its operators are not inlined",
            hint="Convert it first, as with float(x) or tuple(x), or mark its operators with @tw.inline.",
        )
    for name in methods:
        if isinstance(values.member(kind, name), Helper):
            reads.attribute(kind, name)
    for name in values.fields(x) if reads.is_outside(x) else ():
        reads.attribute(x, name)
