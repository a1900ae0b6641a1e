"""`topk` and `argmax` along any axis."""

import math
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.ir.integers import power_of_two
from tilewright.kernels import topk as kernels
from tilewright.ops.core.axes import as_rows
from tilewright.ops.core.custom_op import library_op
from tilewright.ops.core.fallbacks import axis_mismatch, fell_back, is_integer, mismatch
from tilewright.ops.core.replay import replayed

WIDEST = 8192  # columns of a tile, which waits in shared memory
MOST_K = WIDEST // 8  # so that a tile holds k groups of eight
_ELEMENTS = 4096  # of a tile that has several rows
_FEW_ELEMENTS = 1024  # the same, when larger tiles would be too few to fill a GPU
_FEW_TILES = 128
_ROWS_OF_A_LINE, _ROWS_OF_A_SECTOR = 32, 8

_topk_in_8_warps = tw.jit(warps=8)(kernels.topk)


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
    if not reason and not 0 <= k <= min(input.shape[dim] if input.ndim else 1, MOST_K):
        reason = f"k is over {MOST_K}"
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
        return _argmax(input.detach().reshape(-1), 0).view([1] * input.ndim * keepdim)
    indices = _argmax(input.detach(), dim % input.ndim)
    return indices if keepdim else indices.squeeze(dim)


def rows_per_tile(rows: int, width: int) -> int:
    return max((_ELEMENTS if rows * width >= _FEW_TILES * _ELEMENTS else _FEW_ELEMENTS) // width, 1)


def _reading_tile(x: Tensor) -> kernels.Shape:
    """If neighbours in memory are in different rows, it takes many rows to read whole cache lines."""
    is_across = x.stride(-1) != 1 and x.stride(-2) == 1
    rows = min(power_of_two(x.shape[-2]), _ROWS_OF_A_LINE) if is_across else 1
    width = min(power_of_two(x.shape[-1]), _ELEMENTS // rows)
    return _ELEMENTS // width, width


def tiling(x: Tensor, k: int) -> dict[str, Any]:
    """The constants of `kernels.topk`. They are powers of two, since each choice is compiled apart."""
    left, max_k, reading = x.shape[-1], power_of_two(k), _reading_tile(x)
    together = min(reading[0], _ROWS_OF_A_SECTOR) if x.stride(-1) != 1 else 1
    sizes: list[int] = []
    while left > (WIDEST if sizes else min(max(WIDEST // together, 16 * max_k), WIDEST)):
        # The square root makes the summary as long as the groups that are read again.
        balanced = power_of_two(math.isqrt(left // max_k))
        sizes.append(min(max(balanced, 4), WIDEST // max_k, _ELEMENTS // reading[0]))
        left = left // sizes[-1] + 1
    width = max(power_of_two(left), 8)
    tile_rows = rows_per_tile(math.prod(x.shape[:-1]), max([width, *(max_k * size for size in sizes)]))
    if not sizes:
        return {"max_k": max_k, "tile": (max(tile_rows, min(together, WIDEST // width)), width)}
    summary = (reading[0], reading[1] * (2 if max_k >= 32 else 1))
    return {"max_k": max_k, "tile": (tile_rows, width), "sizes": tuple(sizes), "summary_tile": summary}


def _select(x: Tensor, values: Tensor | None, indices: Tensor, largest: bool = True) -> None:
    constants = tiling(x, indices.shape[-1])
    # On the way back down a row has one block, which more warps make quicker.
    kernel = _topk_in_8_warps if "sizes" in constants and 32 <= constants["max_k"] <= 256 else kernels.topk
    kernel(x, values, indices, largest=largest, **constants)


def _resized(x: Tensor, dim: int, size: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty([size if axis == dim else n for axis, n in enumerate(x.shape)], dtype=dtype)


def _results(x: Tensor, k: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    return _resized(x, dim, k, x.dtype), _resized(x, dim, k, torch.int64)


@library_op("tilewright::topk")
def _topk(x: Tensor, k: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    values, indices = _results(x, k, dim, largest)
    if values.numel():
        rows, best, places = as_rows(dim, x, values, indices)
        _select(rows, best, places, largest)
    return values, indices


@library_op("tilewright::argmax")
def _argmax(x: Tensor, dim: int) -> Tensor:
    indices = _resized(x, dim, 1, torch.int64)
    if indices.numel():
        rows, places = as_rows(dim, x, indices)
        _select(rows, None, places)
    return indices


@library_op("tilewright::topk_backward")
def _backward(grad: Tensor, indices: Tensor, dim: int, size: int) -> Tensor:
    out = _resized(grad, dim, size, grad.dtype)
    if not grad.numel():
        return out.zero_()
    rows, *chosen = as_rows(dim, out, grad, indices)
    kernels.topk_backward(*chosen, rows, tile=_reading_tile(rows))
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
