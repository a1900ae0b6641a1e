"""`softmax_topk`: the router of a mixture of experts."""

import math
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.ir.integers import power_of_two
from tilewright.kernels.moe import router as kernels
from tilewright.ops.core.custom_op import library_op
from tilewright.ops.core.fallbacks import fell_back, mismatch
from tilewright.ops.core.replay import replayed
from tilewright.ops.topk.heuristics import rows_per_tile

MAX_EXPERTS = 4096  # one tile holds a number for each


@replayed
def softmax_topk(
    logits: Tensor,
    k: int,
    *,
    renormalize: bool = False,
    soft_cap: float | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The `k` greatest probabilities along the last axis, in float32, and their indices.

    With `renormalize` they sum to 1, which is also top-k followed by softmax. `soft_cap` first turns each
    logit into `soft_cap * tanh(logit / soft_cap)`. `bias` is added to the probabilities for the choice alone.
    """
    check_routing(logits, k, soft_cap, bias)
    reason = mismatch(logits) or (None if bias is None else mismatch(bias))
    if not reason and logits.shape[-1] > MAX_EXPERTS:
        reason = f"there are over {MAX_EXPERTS} experts"
    if reason:
        weights, experts = _in_torch(logits, k, renormalize, soft_cap, bias)
        return torch.return_types.topk((fell_back("softmax_topk", reason, weights), experts))
    cap = None if soft_cap is None else float(soft_cap)
    return torch.return_types.topk(_forward(logits, bias, k, bool(renormalize), cap))


def check_routing(logits: Tensor, k: int, soft_cap: float | None, bias: Tensor | None) -> None:
    if not logits.ndim or not logits.is_floating_point():
        raise tw.ArgumentError(f"logits must be floats with an axis, not {logits.dtype} of {logits.shape}")
    experts = logits.shape[-1]
    if not isinstance(k, int | torch.SymInt) or not 1 <= k <= experts:
        raise tw.ArgumentError(f"k must be an int from 1 to the {experts} experts, not {k!r}")
    if soft_cap is not None and not 0 < soft_cap < math.inf:
        raise tw.ArgumentError(f"soft_cap must be positive and finite, or None, not {soft_cap}")
    if bias is not None and (bias.shape != (experts,) or bias.device != logits.device):
        raise tw.ArgumentError(
            f"bias must be {experts} values on {logits.device}, not {tuple(bias.shape)} on {bias.device}"
        )


def _in_torch(
    logits: Tensor, k: int, renormalize: bool, soft_cap: float | None, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    wide = logits if logits.dtype == torch.float64 else logits.float()
    capped = wide if soft_cap is None else soft_cap * torch.tanh(wide / soft_cap)
    probabilities = capped.softmax(-1)
    experts = (wide if bias is None else probabilities + bias).topk(k).indices
    weights = capped.gather(-1, experts).softmax(-1) if renormalize else probabilities.gather(-1, experts)
    return weights, experts


def _results(logits: Tensor, bias: Tensor | None, k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:-1], k)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int64)


def _matrix(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def rows_at_once(logits: Tensor) -> int:
    experts = logits.shape[-1]
    return rows_per_tile(logits.numel() // experts, power_of_two(experts))


@library_op("tilewright::softmax_topk")
def _forward(
    logits: Tensor, bias: Tensor | None, k: int, renormalize: bool, soft_cap: float | None
) -> tuple[Tensor, Tensor]:
    weights, experts = _results(logits, bias, k)
    if logits.numel():
        tensors = _matrix(logits), bias, _matrix(weights), _matrix(experts)
        kernels.router(*tensors, soft_cap, k=k, renormalize=renormalize, rows=rows_at_once(logits))
    return weights, experts


@library_op("tilewright::softmax_topk_backward")
def _backward(
    logits: Tensor, experts: Tensor, grad: Tensor, renormalize: bool, soft_cap: float | None
) -> Tensor:
    out = logits.new_empty(logits.shape)
    if logits.numel():
        tensors = _matrix(logits), _matrix(experts), _matrix(grad), _matrix(out)
        kernels.router_backward(*tensors, soft_cap, renormalize=renormalize, rows=rows_at_once(logits))
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.options = inputs[3:]
    ctx.save_for_backward(inputs[0], output[1])


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    logits, experts = ctx.saved_tensors
    return _backward(logits, experts, grad, *ctx.options), None, None, None, None


_forward.register_fake(_results)
_backward.register_fake(lambda logits, *_: logits.new_empty(logits.shape))
_forward.register_autograd(_gradients, setup_context=_save)
