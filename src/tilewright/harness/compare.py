"""Compares an output with a float64 reference, element by element."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class Comparison:
    error: float
    """The norm of the difference over that of the reference."""
    failure: str | None
    """How many elements are wrong and where the first is, or None if all are right."""
    wrong: torch.Tensor | None = field(default=None, repr=False, compare=False)
    """After a failure, true at each element that is to blame."""


def poison(out: torch.Tensor) -> torch.Tensor:
    """Fills a floating-point output with NaN, so that an element which is never written cannot pass."""
    return out.fill_(math.nan)


def compare(
    out: torch.Tensor, reference: torch.Tensor, *, noise: float, axes: int | tuple[int, ...] | None = None
) -> Comparison:
    """Checks each element of a floating-point output. NaN never passes.

    An element may be off by one step of its dtype, plus `noise` times its size. For that it counts as no
    smaller than the root mean square, since a sum's rounding errors do not shrink when its terms cancel.
    With `axes`, that mean is taken along those alone.
    """
    if reference.dtype != torch.float64 or reference.shape != out.shape:
        raise ValueError(
            f"the reference must be float64 of shape {tuple(out.shape)}, "
            f"not {reference.dtype} of shape {tuple(reference.shape)}"
        )
    limits = torch.finfo(out.dtype)
    difference = distance(out, reference)
    size = reference.nan_to_num(0, 0, 0).abs()
    norms = torch.linalg.vector_norm(size, dim=axes, keepdim=True)
    typical = norms * math.sqrt(norms.numel() / max(out.numel(), 1))
    allowed = size.clamp(min=limits.tiny) * limits.eps + size.clamp(min=typical) * noise
    return verdict(out, reference, ~(difference <= allowed))


def distance(out: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """How far each element is off, in float64. Equal infinities are not off at all."""
    out, reference = out.double(), reference.double()
    return torch.where(out == reference, 0, (out - reference).abs())


def relative_error(out: torch.Tensor, reference: torch.Tensor) -> float:
    norm = float(torch.linalg.vector_norm(reference.double().nan_to_num(0, 0, 0)))
    return float(torch.linalg.vector_norm(distance(out, reference))) / (norm or 1)


def verdict(
    out: torch.Tensor, reference: torch.Tensor, wrong: torch.Tensor, fault: str = "are wrong"
) -> Comparison:
    """The comparison that blames the elements where `wrong` is true."""
    error = relative_error(out, reference)
    if not wrong.any():
        return Comparison(error, None)
    first = tuple(int(i) for i in torch.unravel_index(wrong.flatten().byte().argmax().cpu(), out.shape))
    unwritten = (
        f", {int(out.isnan().sum()):,} of them NaN or never written" if out.is_floating_point() else ""
    )
    return Comparison(
        error,
        f"{int(wrong.sum()):,} of {out.numel():,} elements {fault}{unwritten}; "
        f"the first, at {first}, is {number(out[first])} and should be {number(reference[first])}",
        wrong,
    )


def number(element: torch.Tensor) -> str:
    return f"{element.item():.6g}" if element.is_floating_point() else str(element.item())
