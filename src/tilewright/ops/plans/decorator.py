"""`planned`: a call like several before it repeats their allocations and launches, and runs nothing else.

The library's functions also get plans in which the sizes that have been seen to vary are free.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast, get_args

import torch

from tilewright.ops.plans.eager import PLAIN_TYPES, SIMPLE_TYPES
from tilewright.ops.plans.lookup import Plans
from tilewright.ops.plans.recorder import is_ours
from tilewright.ops.plans.replays import MISS

Function = TypeVar("Function", bound=Callable[..., Any])


def planned(function: Function) -> Function:
    """For a function whose work depends only on its tensors' forms and its other arguments."""
    declared = inspect.signature(function).parameters.values()
    if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in declared):
        raise TypeError(f"{function.__name__} cannot take *args or **kwargs")
    bare = inspect.Signature([p.replace(default=p.empty, annotation=p.empty) for p in declared])
    values = "".join(f"{p.name}, " for p in declared)
    passed = ", ".join(f"{p.name}={p.name}" if p.kind is p.KEYWORD_ONLY else p.name for p in declared)
    key = "".join(
        f"{x}.shape if (_tw_kind := _tw_type({x})) in _tw_plain "
        f"else {x} if _tw_kind in _tw_simple else None, "
        for x in bare.parameters
    )
    # A wrapper with the function's own parameters lets Python match the arguments, which it does quickest.
    source = f"""
def make(_tw_function, _tw_new_plans, _tw_is_traced, _tw_miss, _tw_type, _tw_plain, _tw_simple):
    _tw_plans = _tw_new_plans(lambda {values}: _tw_function({passed}))
    def wrapper{bare}:
        if _tw_is_traced():
            return _tw_function({passed})
        _tw_result = _tw_plans.latest({values})
        if _tw_result is _tw_miss and (_tw_result := _tw_plans.former({values})) is _tw_miss:
            try:
                _tw_key = ({key})
            except RuntimeError:  # a nested tensor has no shape
                pass
            else:
                _tw_result = _tw_plans.look_up(_tw_key, ({values}))
            if _tw_result is _tw_miss:
                try:
                    return _tw_function({passed})
                except _tw_symptom:
                    _tw_blame({values})
                    raise
        return _tw_result
    return wrapper
"""

    scope: dict[str, Any] = {
        "__name__": __name__,
        "_tw_symptom": AttributeError,
        "_tw_blame": functools.partial(_check_tensors, function),
    }
    exec(compile(source, f"<planned {function.__name__}>", "exec"), scope)
    is_traced = torch.compiler.is_dynamo_compiling
    new_plans = functools.partial(Plans, is_ours=is_ours(function))
    wrapper = scope["make"](function, new_plans, is_traced, MISS, type, PLAIN_TYPES, SIMPLE_TYPES)
    defaults = [p for p in declared if p.default is not p.empty]
    wrapper.__defaults__ = tuple(p.default for p in defaults if p.kind is not p.KEYWORD_ONLY)
    wrapper.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind is p.KEYWORD_ONLY}
    return cast(Function, functools.update_wrapper(wrapper, function))


def _check_tensors(function: Callable[..., Any], *values: Any) -> None:
    """Names an argument that should have been a tensor. Only a call that has failed pays for this."""
    for parameter, value in zip(inspect.signature(function).parameters.values(), values, strict=True):
        kinds = get_args(parameter.annotation) or (parameter.annotation,)
        if set(kinds) - {type(None)} == {torch.Tensor} and not isinstance(value, kinds):
            fault = f"argument '{parameter.name}' must be Tensor, not {type(value).__name__}"
            raise TypeError(f"{function.__name__}(): {fault}") from None
