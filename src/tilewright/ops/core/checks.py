"""Checks of an operator's arguments, and of what its kernels write."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, get_args

import torch
from torch import Tensor

import tilewright as tw
from tilewright import torch_internals
from tilewright.ops.core.fallbacks import FLOATS
from tilewright.ops.core.tensors import storage_span, tensors_in
from tilewright.runtime import arguments
from tilewright.runtime.side_effects import write_check


def check(
    name: str,
    x: object,
    dtypes: tuple[torch.dtype, ...],
    beside: Tensor,
    shape: tuple[int | str, ...] | None = None,
) -> None:
    """For an operator that has none of torch's to fall back to. A letter in `shape` stands for any size."""
    if not isinstance(x, Tensor):
        raise tw.ArgumentError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.is_nested or x.layout != torch.strided:
        raise tw.ArgumentError(f"{name} must be a strided tensor, and is nested or sparse")
    if torch_internals.is_forward_mode(x):  # a custom op would drop the tangents without a word
        raise tw.ArgumentError("this operator has no derivative, and forward-mode differentiation is on")
    if x.dtype not in dtypes:
        raise tw.ArgumentError(f"{name} must be {' or '.join(map(str, dtypes))}, not {x.dtype}")
    if x.device != beside.device:
        raise tw.ArgumentError(f"{name} is on {x.device}, and the first argument on {beside.device}")
    if shape is not None and (
        x.ndim != len(shape) or any(n != m for n, m in zip(x.shape, shape, strict=True) if type(m) is not str)
    ):
        wanted = ", ".join([f"{n}" for n in shape])
        raise tw.ArgumentError(f"{name} must have the shape [{wanted}], not {list(x.shape)}")


def check_result(dtype: torch.dtype) -> None:
    if dtype not in FLOATS:
        raise tw.ArgumentError(f"out_dtype must be {' or '.join(map(str, FLOATS))}, not {dtype}")


def refuse_tangents(name: str, *tensors: Tensor | None) -> None:
    if torch_internals.has_tangent(*tensors):
        raise NotImplementedError(f"{name} has no forward-mode derivative")


def refusing_undeclared_writes(name: str, mutated: Sequence[str], body: Any) -> Callable[..., Any]:
    """An operator's body, whose kernels may write no argument but those in `mutated`."""
    parameters = list(inspect.signature(body).parameters)

    def check_writes(args: Sequence[Any], outer: Any, written: Sequence[Any]) -> None:
        for x in written:
            if not _holders(x, args):
                continue
            named = dict(zip(parameters, args, strict=False))
            # Arguments may share memory, as they do in a call that works in place.
            if any(
                y is x or _overlap(x, y, wholly=True) for y in _holders(x, [named.get(n) for n in mutated])
            ):
                continue
            for parameter, given in named.items():
                if parameter not in mutated and any(_overlap(x, y) for y in _holders(x, [given])):
                    message = f"a kernel of {name} writes '{parameter}', which is not in its mutates_args"
                    raise tw.ArgumentError(message, hint=f"Pass mutates_args={(*mutated, parameter)}.")
        if outer:
            outer(written)

    @functools.wraps(body)
    def run(*args: Any, **kwargs: Any) -> Any:
        token = write_check.set(functools.partial(check_writes, args, write_check.get()))
        try:
            return body(*args, **kwargs)
        finally:
            write_check.reset(token)

    return run


def _holders(x: Any, values: Sequence[Any]) -> list[Tensor]:
    """The tensors among `values` that the array `x` may be a view of."""
    tensors = [y for y in tensors_in(values) if y.layout == torch.strided]
    if not isinstance(x, Tensor):
        return [y for y in tensors if not y.is_mps]  # another library's view is known only by its address
    storage = x.untyped_storage()
    return [y for y in tensors if y.untyped_storage() is storage]


def _overlap(x: Any, y: Tensor, wholly: bool = False) -> bool:
    (start, stop), (low, high) = _addresses(x), _addresses(y)
    return low <= start and stop <= high if wholly else max(start, low) < min(stop, high)


def _addresses(x: Any) -> tuple[int, int]:
    if isinstance(x, Tensor):
        return x.data_ptr(), x.data_ptr() + storage_span(x) * x.itemsize
    array: Any = arguments.read("", "", x)
    return array.pointer + array.reach[0], array.pointer + array.reach[1]


def name_a_non_tensor(function: Callable[..., Any], values: Sequence[Any]) -> None:
    """Raises if an argument should have been a tensor. Only a call that has failed pays for this."""
    for parameter, value in zip(inspect.signature(function).parameters.values(), values, strict=True):
        kinds = get_args(parameter.annotation) or (parameter.annotation,)
        if set(kinds) - {type(None)} == {Tensor} and not isinstance(value, kinds):
            fault = f"argument '{parameter.name}' must be Tensor, not {type(value).__name__}"
            raise TypeError(f"{function.__name__}(): {fault}") from None
