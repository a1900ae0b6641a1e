"""`custom_op`: a function that allocates its results and launches kernels, as a PyTorch operator."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, Protocol, TypeVar, cast

import torch
from torch import Tensor

from tilewright.ops.plans import forget, planned
from tilewright.ops.plans.eager import is_plain, wants_gradient
from tilewright.ops.plans.recorder import current_recorder
from tilewright.runtime import watching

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
    name: str, *, mutates_args: Iterable[str] = ()
) -> Callable[[Callable[Parameters, Result]], Operator[Parameters, Result]]:
    """Registers a function as the operator `"namespace::name"`, as `torch.library.custom_op` does.

    What the function does may depend on its tensors' shapes, strides, dtypes and devices and on its other
    arguments, and on nothing else: a call like an earlier one repeats that one's allocations and launches.
    """
    if not isinstance(name, str) or name.count("::") != 1:
        raise ValueError(f'custom_op takes a name such as "mylib::scale", not {name!r}')
    if isinstance(mutates_args, str):
        raise ValueError(f"mutates_args takes a tuple of names, such as ({mutates_args!r},)")
    mutated = tuple(mutates_args)

    def register(body: Callable[Parameters, Result]) -> Operator[Parameters, Result]:
        schema = torch.library.infer_schema(body, mutates_args=mutated)
        repeated = planned(body)  # for the calls that come through the dispatcher or autograd
        definition = torch.library.custom_op(name, repeated, mutates_args=mutated, schema=schema)
        definition.register_fake(functools.partial(_without_launches, body))
        namespace, _, short_name = name.partition("::")
        registered = differentiated = getattr(getattr(torch.ops, namespace), short_name).default
        written = [i for i, x in enumerate(inspect.signature(body).parameters) if x in mutated]

        # `planned` passes every argument, and all tensors by position.
        @functools.wraps(body)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or not _is_plain_but_for_recording(args):
                return registered(*args, **kwargs)
            if wants_gradient(args):
                recorder = None if kwargs else current_recorder()
                return (
                    recorder.delegate(differentiated, args) if recorder else differentiated(*args, **kwargs)
                )
            for i in written:
                _note_mutation(args[i])
            return body(*args, **kwargs)

        def register_autograd(backward: Any, /, *, setup_context: Any = None) -> None:
            nonlocal differentiated
            definition.register_autograd(backward, setup_context=setup_context)
            if _suits_a_function(registered._schema):
                differentiated = _as_function(short_name, repeated, backward, setup_context)
                forget()

        operator = planned(call)
        vars(operator).update(register_fake=definition.register_fake, register_autograd=register_autograd)
        if getattr(inspect.getmodule(body), body.__qualname__, None) is body:
            # The function keeps its name, so pickle must find the operator under another.
            vars(body)[short_name], operator.__qualname__ = operator, f"{body.__qualname__}.{short_name}"
        return cast(Operator[Parameters, Result], operator)

    return register


def _is_plain_but_for_recording(args: tuple[Any, ...]) -> bool:
    if current_recorder() is None:
        return is_plain(args)
    with torch._C.DisableTorchFunction():
        return is_plain(args)


def _note_mutation(argument: Any) -> None:
    for x in argument if isinstance(argument, (list, tuple)) else [argument]:
        if x is not None:
            torch.autograd.graph.increment_version(x)
            if recorder := current_recorder():
                recorder.note_mutation(x)


def _without_launches(body: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with watching.launches(lambda kernel, args, kwargs: None):
        return body(*args, **kwargs)


def _suits_a_function(schema: Any) -> bool:
    """An `autograd.Function` takes no keywords, and does not look for tensors in lists."""
    types = [str(x.type) for x in (*schema.arguments, *schema.returns)]
    has_lists = any("List" in text and "Tensor" in text for text in types)
    return not has_lists and not any(x.kwarg_only for x in schema.arguments)


def _as_function(name: str, forward: Callable[..., Any], backward: Any, setup_context: Any) -> Any:
    """Does what the dispatcher does for a call that wants a gradient, in less than half the time."""

    def run(ctx: Any, *args: Any) -> Tensor | tuple[Tensor, ...]:
        result: Tensor | tuple[Tensor, ...] = forward(*args)
        if type(result) is not Tensor or result._is_view():
            result = tuple(map(_no_view, result)) if isinstance(result, tuple) else _no_view(result)
        if setup_context:
            setup_context(ctx=ctx, inputs=args, output=result)
        return result

    methods = {"forward": staticmethod(run), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    # The public `apply` adds only what the transforms of `torch.func` need, and they never come this way.
    return super(torch.autograd.Function, function).apply


def _no_view(x: Any) -> Any:
    """A result that autograd knew to be a view could not be changed in place."""
    return x.detach() if isinstance(x, Tensor) and x._is_view() else x
