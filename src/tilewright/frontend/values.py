"""The short list of Python values and functions that the front end understands completely.

A *plain* value has no behaviour but Python's, NumPy's or ours, and no state but its parts. A *pure* function
reads nothing but its arguments. Everything else is foreign: what it answers must be asked again at each call.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import operator
import sys
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

import numpy as np

from tilewright.ir.dtypes import DTYPES, DType

_SCALARS = frozenset({type(None), type(...), bool, int, float, complex, str, bytes, range, DType})
_VIEWS: tuple[type[Any], ...] = (type({}.keys()), type({}.values()), type({}.items()))
CONTAINERS = frozenset({tuple, list, dict, set, frozenset, slice, *_VIEWS})
METHODS = (MethodType, BuiltinMethodType, MethodWrapperType)

_OWN = ("tilewright.ir.", "tilewright.language.", "tilewright.frontend.", "tilewright.kernels.")
_PURE_MODULES = frozenset(
    {"builtins", "math", "operator", "_operator", "itertools", "_functools", "functools"}
)
_LIBRARIES = _PURE_MODULES | {"tilewright", "numpy", "torch", "ml_dtypes"}
# Besides these, NumPy's ufuncs and its functions of arrays are pure.
_PURE_IN_NUMPY = frozenset({
    "array", "asarray", "arange", "zeros", "ones", "full", "eye", "dtype", "finfo", "iinfo",
})  # fmt: skip


def module_of(function: object) -> str:
    """The module that a callable comes from. A built-in method belongs to its object's."""
    owner = function.__self__ if isinstance(function, BuiltinMethodType) else function
    return str(getattr(function, "__module__", None) or type(owner).__module__)


def is_library(module: str | None) -> bool:
    """Whether a kernel may call a module's functions, whose definitions are taken never to change."""
    return (module or "").partition(".")[0] in _LIBRARIES


def is_own(x: object) -> bool:
    """Whether `x` is a function, class or object of the language, the front end or the kernel library."""
    if isinstance(x, MethodType):
        return is_own(x.__func__) and is_own(x.__self__)
    if isinstance(x, FunctionType):  # not __module__, which a user's wrapper may have copied
        return str(x.__globals__.get("__name__")).startswith(_OWN)
    return str((x if isinstance(x, type) else type(x)).__module__).startswith(_OWN)


def is_tensor(x: object) -> bool:
    return hasattr(type(x), "__dlpack__") and not isinstance(x, np.ndarray)


def is_iterator(x: object) -> bool:
    return isinstance(x, Iterator) and hasattr(x, "__next__")  # a weak proxy's class has every method


def _is_from_torch(x: object, name: str) -> bool:
    return type(x) is getattr(sys.modules.get("torch"), name, None)


def is_scalar(x: object) -> bool:
    if type(x) in _SCALARS or isinstance(x, np.dtype) or _is_from_torch(x, "dtype"):
        return True
    return isinstance(x, np.generic) and not isinstance(x, np.void) and is_library(type(x).__module__)


def is_array(x: object) -> bool:
    return type(x) is np.ndarray and not x.dtype.hasobject


def is_plain(x: object) -> bool:
    """Of a container this says nothing about its parts."""
    if type(x) in CONTAINERS or is_scalar(x) or is_own(x) or is_array(x):
        return True
    return is_pure(x) if callable(x) else _is_from_torch(x, "Size")


def owner_of(function: object) -> list[Any]:
    """The object that a method is bound to, or nothing."""
    owner = function.__self__ if isinstance(function, METHODS) else None
    return [] if owner is None or isinstance(owner, ModuleType) else [owner]


def is_pure(function: Any) -> bool:
    if is_own(function) or type(function) is operator.itemgetter:
        return True
    if owner := owner_of(function):
        return not isinstance(function, MethodType) and is_plain(owner[0])
    if isinstance(kind := getattr(function, "__objclass__", None), type):  # as in str.upper
        return kind in _SCALARS or kind in CONTAINERS
    module, name = module_of(function), str(getattr(function, "__name__", ""))
    if getattr(sys.modules.get(module), "__dict__", {}).get(name) is not function:
        return False
    if module.partition(".")[0] == "numpy":
        return name in _PURE_IN_NUMPY or isinstance(function, np.ufunc | type(np.sum))
    return module in _PURE_MODULES


def parts(x: Any) -> tuple[Any, ...] | None:
    """What a built-in container or a subclass of one holds, or what is bound to a function."""
    if isinstance(x, tuple | list | set | frozenset) or type(x) in _VIEWS:
        return tuple(x)
    if isinstance(x, dict):
        return tuple(part for item in x.items() for part in item)
    if isinstance(x, slice):
        return x.start, x.stop, x.step
    if isinstance(x, functools.partial):
        return x.func, x.args, x.keywords
    if owner := owner_of(x):
        return owner[0], x.__func__ if isinstance(x, MethodType) else x.__name__
    return None


def is_bound(x: object) -> bool:
    """Whether `x` only refers to other values: a partial, a built-in method or a view of a dict."""
    return isinstance(x, (functools.partial, BuiltinMethodType, MethodWrapperType, *_VIEWS))


def member(kind: type, name: str) -> Any:
    """What a class or one of its bases defines under a name, or None."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


def fields(x: Any) -> list[str]:
    """The names of the fields of a user's dataclass."""
    is_record = dataclasses.is_dataclass(type(x)) and not is_own(x)
    return [field.name for field in dataclasses.fields(x) if hasattr(x, field.name)] if is_record else []


def nested(values: Iterable[Any]) -> Iterator[Any]:
    """The values and all that they hold, each once, and without the scalars."""
    pending, seen = list(values), {}
    while pending:
        if type(x := pending.pop()) not in _SCALARS and id(x) not in seen:
            seen[id(x)] = x
            yield x
            pending += parts(x) or [getattr(x, name) for name in fields(x)]


def is_frozen(x: Any) -> bool:
    """Whether `x` can be compared with a later value by `same`, without a copy of it."""
    if is_scalar(x):
        return True
    if (held := parts(x)) is not None:
        is_immutable = isinstance(x, tuple | frozenset | slice) and not hasattr(x, "__dict__")
        return (is_immutable or isinstance(x, METHODS)) and all(map(is_frozen, held))
    named = (type, ModuleType, FunctionType, CodeType, BuiltinMethodType, enum.Enum, int, float, str, bytes)
    return isinstance(x, named) or (callable(x) and is_pure(x)) or is_own(x) or is_getter(x)


def is_getter(x: object) -> bool:
    return type(x) is operator.attrgetter


def same(now: Any, then: Any) -> bool:
    """Whether a value is what a frozen one was. Unlike ==, it tells 1, 1.0 and True apart."""
    if now is then:
        return True
    if type(now) is not type(then):
        return False
    if is_scalar(then):
        return bool(now == then) if type(then) in (int, str, bytes) else repr(now) == repr(then)
    a, b = parts(now), parts(then)
    if a is None or b is None or len(a) != len(b):
        return False
    return all(map(operator.is_, a, b)) or all(map(same, a, b))


def for_kernel(value: Any) -> Any:
    """The value with NumPy's scalars as Python's, and other libraries' dtypes as ours."""
    if isinstance(value, np.generic):
        return value.item()
    if _is_from_torch(value, "dtype"):
        return DTYPES.get(str(value).removeprefix("torch."), value)
    if isinstance(value, np.dtype):
        return DTYPES.get(value.name, value)
    if isinstance(value, type) and issubclass(value, np.generic):
        return DTYPES.get(value.__name__, value)
    return value
