"""`opaque`: a cache for choices that depend on sizes, which may be symbolic."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, cast

from tilewright.ops.plans.symbols import Unhashable, replaced, sizes_in, value_of
from tilewright.ops.plans.traces import Trace

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result", covariant=True)

_MOST_CACHED = 4096


class Cached(Protocol[Parameters, Result]):
    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result: ...

    def cache_clear(self) -> None: ...


def opaque(function: Callable[Parameters, Result]) -> Cached[Parameters, Result]:
    """Caches a pure function. A plan then holds for all sizes for which it gives an equal result."""
    cached: Any = functools.lru_cache(maxsize=_MOST_CACHED)(function)

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            result: Result = cached(*args, **kwargs)
        except Unhashable as error:
            result = cached(*value_of(args), **value_of(kwargs))
            _guard_result(error.size.trace, cached, (args, kwargs), result)
        return result

    vars(call).update(cache_clear=cached.cache_clear)
    return cast(Cached[Parameters, Result], call)


def _guard_result(trace: Trace, function: Callable[..., Any], arguments: Any, result: Any) -> None:
    @functools.lru_cache(maxsize=_MOST_CACHED)
    def agrees(*values: int) -> bool:
        remaining = iter(values)
        args, kwargs = replaced(arguments, lambda _: next(remaining))
        return bool(function(*args, **kwargs) == result)

    sizes, name = list(sizes_in(arguments)), f"agrees{len(trace.scope)}"
    trace.scope[name] = agrees
    trace.guard(f"{name}({', '.join(['{}'] * len(sizes))})", *sizes)
