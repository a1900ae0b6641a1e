"""`topk` and `argmax` along any axis."""

from typing import Any

import torch
from torch import Tensor

from tilewright.kernels import topk as kernels
from tilewright.ops.core.axes import as_rows
from tilewright.ops.core.custom_op import library_op
from tilewright.ops.core.fallbacks import axis_mismatch, fell_back, is_integer, mismatch
from tilewright.ops.core.replay import replayed
from tilewright.ops.topk.heuristics import MAX_K, reading_tile, select


@replayed
def topk(
    input: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The result is always sorted, and the lowest index wins a tie."""
    reason = "out= is given" if out is not None else mismatch(input) or axis_mismatch(input, dim)
    if not reason and not (is_integer(k) and isinstance(largest, bool) and isinstance(sorted, bool)):
        reason = "k is not an int, or a flag is not a bool"
    if not reason and not 0 <= k <= min(input.shape[dim] if input.ndim else 1, MAX_K):
        reason = f"k is over {MAX_K}"
    if reason:
        result = torch.topk(input, k, dim, largest, sorted, out=out)
        fell_back("topk", reason, result.values)
        return result
    return torch.return_types.topk(_topk(input, k, dim % max(input.ndim, 1), largest))


@replayed
def argmax(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    reason = "out= is given" if out is not None else mismatch(input)
    if not reason and dim is not None:
        reason = axis_mismatch(input, dim)
    if not reason and 0 in (input.shape if dim is None or not input.ndim else [input.shape[dim]]):
        reason = "the axis is empty"
    if reason or not isinstance(keepdim, bool):
        result = torch.argmax(input, dim, keepdim, out=out)
        return fell_back("argmax", reason or "keepdim is not a bool", result)
    if dim is None or not input.ndim:
        return _argmax(input.detach().reshape(-1), 0).view([1] * input.ndim if keepdim else [])
    indices = _argmax(input.detach(), dim % input.ndim)
    return indices if keepdim else indices.squeeze(dim)


def _resized(x: Tensor, dim: int, size: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty([size if axis == dim else n for axis, n in enumerate(x.shape)], dtype=dtype)


def _results(x: Tensor, k: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    return _resized(x, dim, k, x.dtype), _resized(x, dim, k, torch.int64)


@library_op("tilewright::topk")
def _topk(x: Tensor, k: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    values, indices = _results(x, k, dim, largest)
    if values.numel():
        rows, best, columns = as_rows(dim, x, values, indices)
        select(rows, best, columns, largest)
    return values, indices


@library_op("tilewright::argmax")
def _argmax(x: Tensor, dim: int) -> Tensor:
    indices = _resized(x, dim, 1, torch.int64)
    if indices.numel():
        rows, columns = as_rows(dim, x, indices)
        select(rows, None, columns)
    return indices


@library_op("tilewright::topk_backward")
def _backward(grad: Tensor, indices: Tensor, dim: int, size: int) -> Tensor:
    out = _resized(grad, dim, size, grad.dtype)
    if not grad.numel():
        return out.zero_()
    rows, *chosen = as_rows(dim, out, grad, indices)
    kernels.topk_backward(*chosen, rows, tile=reading_tile(rows))
    return out


def _save(ctx: Any, inputs: tuple[Tensor, int, int, bool], output: tuple[Tensor, Tensor]) -> None:
    x, _, ctx.dim, _ = inputs
    ctx.size = x.shape[ctx.dim] if x.ndim else 1
    ctx.save_for_backward(output[1])


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
    return _backward(grad, ctx.saved_tensors[0], ctx.dim, ctx.size), None, None, None


_topk.register_fake(_results)
_argmax.register_fake(lambda x, dim: _resized(x, dim, 1, torch.int64))
_backward.register_fake(lambda grad, indices, dim, size: _resized(grad, dim, size, grad.dtype))
_topk.register_autograd(_gradients, setup_context=_save)
