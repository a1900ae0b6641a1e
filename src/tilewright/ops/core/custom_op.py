"""`custom_op`: a function that allocates its results and launches kernels, as a PyTorch operator."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from tilewright import ir, torch_internals
from tilewright.ops.core.checks import refuse_tangents, refusing_undeclared_writes
from tilewright.ops.core.fallbacks import staged
from tilewright.ops.core.recorder import current_recorder
from tilewright.ops.core.replay import Policy, is_plain, replayed
from tilewright.ops.core.tensors import tensors_in
from tilewright.runtime import call_cache, hooks

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result", covariant=True)
Function = TypeVar("Function", bound=Callable[..., Any])


class Operator(Protocol[Parameters, Result]):
    """What `custom_op` returns. Its methods are those of `torch.library.custom_op`'s result."""

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result: ...

    def register_fake(self, function: Function, /) -> Function: ...

    def register_autograd(
        self, backward: Callable[..., Any], /, *, setup_context: Callable[..., Any] | None = None
    ) -> None: ...


def custom_op(
    name: str, *, mutates_args: Iterable[str] = (), pure: bool = False
) -> Callable[[Callable[Parameters, Result]], Operator[Parameters, Result]]:
    """Registers a function as the operator `"namespace::name"`, as `torch.library.custom_op` does.

    The function runs on every call. `pure=True` promises that it only allocates tensors, takes views and
    calls kernels, as its tensors' shapes, strides, dtypes and devices and its other arguments decide. A call
    like an earlier one then replays that one's allocations and launches.
    """
    if not isinstance(name, str) or name.count("::") != 1:
        raise ValueError(f'custom_op takes a name such as "mylib::scale", not {name!r}')
    if isinstance(mutates_args, str):
        raise ValueError(f"mutates_args takes a tuple of names, such as ({mutates_args!r},)")
    return functools.partial(_define, name, tuple(mutates_args), "static" if pure else "never")


def library_op(name: str) -> Callable[[Callable[Parameters, Result]], Operator[Parameters, Result]]:
    """A pure operator that is also replayed at new sizes, and takes tensors that no kernel can reach."""
    return functools.partial(_define, name, (), "dynamic")


def _define(name: str, mutated: tuple[str, ...], policy: Policy, body: Callable[..., Any]) -> Any:
    schema = torch.library.infer_schema(body, mutates_args=mutated)
    run = refusing_undeclared_writes(name, mutated, staged(name)(body) if policy == "dynamic" else body)
    dispatched = replayed(run, policy)  # for the calls that come through the dispatcher or autograd
    definition = torch.library.custom_op(name, dispatched, mutates_args=mutated, schema=schema)
    has_effect = bool(mutated) or not schema.endswith("-> ()")
    definition.register_fake(functools.partial(_without_launches, name, has_effect, body))
    namespace, _, short_name = name.partition("::")
    registered = differentiated = getattr(getattr(torch.ops, namespace), short_name).default
    written = {i: x for i, x in enumerate(inspect.signature(body).parameters) if x in mutated}

    # `replayed` passes every argument, and all tensors by position.
    @functools.wraps(body)
    def call(*args: Any, **kwargs: Any) -> Any:
        for i, parameter in written.items():
            if torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in([args[i]])):
                _refuse_write(name, parameter)
        if torch.compiler.is_dynamo_compiling():
            return registered(*args, **kwargs)
        if not is_plain(args):
            refuse_tangents(name, *tensors_in(args))  # torch would drop them without a word
            return registered(*args, **kwargs)
        recorder = current_recorder()
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(args)):
            if recorder and not kwargs:
                return recorder.delegate(differentiated, args)
            return differentiated(*args, **kwargs)
        for x in tensors_in([args[i] for i in written]):
            torch_internals.increment_version((x,))
            if recorder:
                recorder.note_write(x)
        return run(*args, **kwargs)

    def register_autograd(backward: Any, /, *, setup_context: Any = None) -> None:
        nonlocal differentiated
        definition.register_autograd(backward, setup_context=setup_context)
        # An `autograd.Function` takes no keywords, and does not look for tensors in lists.
        if not re.search(r"\*|Tensor\??\[\]", schema):
            differentiated = _as_function(short_name, dispatched, backward, setup_context)
            call_cache.clear_all()

    operator = replayed(call, policy)
    vars(operator).update(register_fake=definition.register_fake, register_autograd=register_autograd)
    if getattr(inspect.getmodule(body), body.__qualname__, None) is body:
        # The function keeps its name, so pickle must find the operator under another.
        vars(body)[short_name], operator.__qualname__ = operator, f"{body.__qualname__}.{short_name}"
    return operator


@torch_internals.assume_constant_result  # so that torch.compile runs it, and does not trace the raise
def _refuse_write(name: str, parameter: str) -> None:
    """Torch would let the write pass, and then differentiate as if it had not happened."""
    hint = "Return a new tensor and give it a gradient with register_autograd, or call under torch.no_grad()."
    raise ir.ArgumentError(f"{name} writes '{parameter}', which requires grad", hint=hint)


def _without_launches(name: str, has_effect: bool, body: Any, /, *args: Any, **kwargs: Any) -> Any:
    def drop(*call: object) -> None:
        if not has_effect:  # no real call would follow, to be refused for its writes
            message = f"{name} returns nothing and its mutates_args is empty, so a compiler would drop it"
            raise ir.ArgumentError(message, hint="List the arguments that its kernels write in mutates_args.")

    with hooks.intercept(drop):
        return body(*args, **kwargs)


def _as_function(name: str, forward: Callable[..., Any], backward: Any, setup_context: Any) -> Any:
    """Does what the dispatcher does for a call that wants a gradient, in less than half the time."""
    is_view = torch_internals.is_view

    def run(ctx: Any, *args: Any) -> Tensor | tuple[Tensor, ...]:
        result: Tensor | tuple[Tensor, ...] = forward(*args)
        if type(result) is not Tensor or is_view(result):
            result = tuple(map(_no_view, result)) if isinstance(result, tuple) else _no_view(result)
        if setup_context:
            setup_context(ctx=ctx, inputs=args, output=result)
        return result

    methods = {"forward": staticmethod(run), "backward": staticmethod(backward)}
    return torch_internals.apply_of(type(name, (torch.autograd.Function,), methods))


def _no_view(x: Any) -> Any:
    """A result that autograd knew to be a view could not be changed in place."""
    return x.detach() if isinstance(x, Tensor) and torch_internals.is_view(x) else x
