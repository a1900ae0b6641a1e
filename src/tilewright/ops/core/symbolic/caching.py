"""`opaque`: a cache for choices that depend on sizes, which may be symbolic."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, cast

from tilewright.ops.core.symbolic.shape_env import ShapeEnv
from tilewright.ops.core.symbolic.sizes import Unhashable, replaced, sizes_in, value_of

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result", covariant=True)

MAX_CACHED = 4096


class Cached(Protocol[Parameters, Result]):
    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result: ...

    def cache_clear(self) -> None: ...


def opaque(function: Callable[Parameters, Result]) -> Cached[Parameters, Result]:
    """Caches a pure function. A replay then holds for all sizes for which it gives an equal result."""
    cached: Any = functools.lru_cache(maxsize=MAX_CACHED)(function)

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            result: Result = cached(*args, **kwargs)
        except Unhashable as error:
            result = cached(*value_of(args), **value_of(kwargs))
            _guard_result(error.size.env, cached, (args, kwargs), result)
        return result

    vars(call).update(cache_clear=cached.cache_clear)
    return cast(Cached[Parameters, Result], call)


def holds(test: Callable[[Any], bool], rows: Sequence[Sequence[Any]]) -> bool:
    """Tests rows of sizes, as a replay then does with its own."""
    if sizes := list(sizes_in(rows)):
        # Only the free sizes are passed, so that a repeated call finds its answer as quickly as can be.
        names, env = [f"n{i}" for i in range(len(sizes))], sizes[0].env
        text = repr(replaced(rows, lambda _: "{}")).replace("'", "").format(*names)
        own = eval(f"lambda {', '.join(names)}: test({text})", {"test": test})
        env.scope[name := f"holds{len(env.scope)}"] = functools.lru_cache(MAX_CACHED)(own)
        env.guard(f"{name}({', '.join(['{}'] * len(sizes))})", *sizes)
    return test(value_of(rows))


def _guard_result(env: ShapeEnv, function: Callable[..., Any], arguments: Any, result: Any) -> None:
    @functools.lru_cache(maxsize=MAX_CACHED)
    def agrees(*values: int) -> bool:
        remaining = iter(values)
        args, kwargs = replaced(arguments, lambda _: next(remaining))
        return bool(function(*args, **kwargs) == result)

    sizes, name = list(sizes_in(arguments)), f"agrees{len(env.scope)}"
    env.scope[name] = agrees
    env.guard(f"{name}({', '.join(['{}'] * len(sizes))})", *sizes)
