"""What a case of `bench drafts` consists of, and how it is verified."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import tilewright as tw
from tilewright import harness
from tilewright.harness.compare import distance, verdict

BF16, F32 = torch.bfloat16, torch.float32
# Allowances, as shares of a result's size.
SUMMATION = 3e-4  # only sums are rounded, in float32
ROUNDED_OPERANDS = 3e-2  # the kernel rounds what it has computed to bfloat16, for a further dot

Tensors = tuple[Tensor, ...]
Fill = Callable[[Tensor], Tensor]  # sees each new, empty tensor first


class Draft(NamedTuple):
    make_inputs: Callable[[], Tensors]
    ours: Callable[..., Tensor | Tensors]  # takes a `Fill`, then the inputs
    peer: Callable[..., Tensor | Tensors]
    reference: Callable[..., Tensor | Tensors]  # takes the same inputs, and computes in float64
    noise: float
    compile_peer: bool = True
    is_random: bool = False  # the peer draws other random numbers, so it zeroes other elements


def randn(device: str, *shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape, device=device) * scale).to(BF16)


def as_tuple(results: Tensor | Tensors) -> Tensors:
    return (results,) if isinstance(results, Tensor) else results


def compare(out: Tensor, expected: Tensor, noise: float) -> harness.Comparison:
    """As `harness.compare`, but a row that is larger than most is judged by its own root mean square."""
    squares = expected.square()
    typical = squares.mean(-1, keepdim=True).maximum(squares.mean()).sqrt()
    allowed = torch.finfo(out.dtype).eps * expected.abs() + noise * expected.abs().maximum(typical)
    return verdict(out, expected, ~(distance(out, expected) <= allowed))


def verify(draft: Draft, inputs: Sequence[Tensor]) -> harness.Comparison:
    """The comparison of the first wrong result, or else of the one with the largest error."""
    try:
        results = as_tuple(draft.ours(harness.poison, *inputs))
    except tw.Error as error:
        return harness.Comparison(tw.nan, str(error))
    pairs = zip(results, as_tuple(draft.reference(*inputs)), strict=True)
    found = [compare(out, expected, draft.noise) for out, expected in pairs]
    return next((x for x in found if x.failure), max(found, key=lambda x: x.error))
