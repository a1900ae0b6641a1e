"""`blockscale_matmul`, and `blockscale_quantize`, which makes its operands."""

import math

import torch
from torch import Tensor

import tilewright as tw
from tilewright.kernels.gemm.blockscale import BLOCK
from tilewright.kernels.gemm.blockscale.quantize import quantize_blocks, quantize_rows
from tilewright.ops.core.checks import check, check_result
from tilewright.ops.core.custom_op import library_op
from tilewright.ops.core.fallbacks import FLOATS
from tilewright.ops.core.replay import replayed
from tilewright.ops.gemm import blockscale_heuristics

E4M3 = torch.float8_e4m3fn
_QUANTIZERS: dict[int, tw.Kernel] = {1: quantize_rows, BLOCK: quantize_blocks}


@replayed
def blockscale_quantize(x: Tensor, rows: int = 1) -> tuple[Tensor, Tensor]:
    """The e4m3 values of `x`, and a float32 scale for each block of `rows` x 128 in its last two axes.

    `rows` is 1 for activations and 128 for weights. A scale is its block's greatest magnitude over 448.
    """
    check("x", x, FLOATS, x)
    if type(rows) is not int or rows not in (1, BLOCK):
        raise tw.ArgumentError(f"rows must be 1 or {BLOCK}, not {rows!r}")
    if x.ndim < (min_axes := 1 if rows == 1 else 2):
        raise tw.ArgumentError(f"blocks of {rows}x{BLOCK} need at least {min_axes} axes, and x has {x.ndim}")
    return _quantize(x, rows)


@replayed
def blockscale_matmul(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out_dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """`a[M, K] @ b[N, K].T` in e4m3, with scales `[M, K/128]` and `[N/128, K/128]`, rounded up."""
    check("a", a, (E4M3,), a, ("M", "K"))
    check("b", b, (E4M3,), a, ("N", a.shape[1]))
    check_scale("a_scale", a_scale, a, 1)
    check_scale("b_scale", b_scale, b, BLOCK)
    check_result(out_dtype)
    return _gemm(a, b, a_scale, b_scale, out_dtype)


def check_scale(name: str, scale: object, values: Tensor, rows: int) -> None:
    check(name, scale, (torch.float32,), values, scale_shape(values, rows))


def scale_shape(x: Tensor, rows: int) -> tuple[int, ...]:
    leading = x.shape[:-1] if rows == 1 else (*x.shape[:-2], (x.shape[-2] + rows - 1) // rows)
    return (*leading, (x.shape[-1] + BLOCK - 1) // BLOCK)


def _values_and_scales(x: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=E4M3), x.new_empty(scale_shape(x, rows), dtype=torch.float32)


@library_op("tilewright::blockscale_quantize")
def _quantize(x: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    results = _values_and_scales(x, rows)
    if x.numel():
        kept = 1 if rows == 1 else 2
        _QUANTIZERS[rows](*(y.reshape(math.prod(y.shape[:-kept]), *y.shape[-kept:]) for y in (x, *results)))
    return results


def _output(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[0]), dtype=dtype)


@library_op("tilewright::blockscale_matmul")
def _gemm(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    out = _output(a, b, a_scale, b_scale, dtype)
    if not out.numel() or not a.shape[1]:
        return out.zero_()
    blockscale_heuristics.multiply(a, b, a_scale, b_scale, out)
    return out


_quantize.register_fake(_values_and_scales)
_gemm.register_fake(_output)
