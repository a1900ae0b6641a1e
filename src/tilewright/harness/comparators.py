"""The ways to judge one output against its golden value. NaN passes none of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.harness.compare import Comparison, compare, distance, relative_error, verdict
from tilewright.ir import ArgumentError

Comparator = Callable[[torch.Tensor, torch.Tensor], Comparison | torch.Tensor | bool]
"""Takes the output and its golden value. A tensor result is true where an element is right."""

DEFAULT_NOISE = 1e-4


def rounded(noise: float = DEFAULT_NOISE, *, axes: int | tuple[int, ...] | None = None) -> Comparator:
    """Allows one step of the output's dtype, plus `noise` times the element's or the typical size.

    Where rows or heads differ in scale, `axes` says along which the typical size is taken.
    """
    _check_tolerances(noise=noise)

    def comparator(out: torch.Tensor, golden: torch.Tensor) -> Comparison:
        if not out.is_floating_point():
            raise ArgumentError(f"rounded() compares floats, not {out.dtype}", hint="Use allclose().")
        return compare(out, golden, noise=noise, axes=axes)

    return comparator


def allclose(
    *, rtol: float = 0, atol: float = 0, outliers: float = 0, bound: float | None = None
) -> Comparator:
    """Allows `atol + rtol * abs(golden)`. A share `outliers` of the elements may be off by up to `bound`."""
    _check_tolerances(rtol=rtol, atol=atol, outliers=outliers, bound=bound or 0)
    if outliers >= 1 or (outliers > 0) != (bound is not None):
        raise ArgumentError(f"give outliers under 1 and a bound together, not {outliers=} and {bound=}")

    def comparator(out: torch.Tensor, golden: torch.Tensor) -> Comparison:
        apart = ~_within(out, golden, rtol, atol)
        if bound is None:
            return verdict(out, golden, apart)
        if int(apart.sum()) > outliers * out.numel():
            return verdict(out, golden, apart, f"are outliers, where {outliers * 100:g}% may be")
        return verdict(out, golden, apart & ~(distance(out, golden) <= bound), f"are off by over {bound:g}")

    return comparator


def relative_norm(limit: float) -> Comparator:
    """Allows the norm of the difference to be `limit` times that of the golden value."""
    _check_tolerances(limit=limit)

    def comparator(out: torch.Tensor, golden: torch.Tensor) -> Comparison:
        error = relative_error(out, golden)
        if error <= limit:
            return Comparison(error, None)
        typical = golden.double().nan_to_num(0, 0, 0).square().mean().sqrt()
        wrong = ~(distance(out, golden) <= limit * typical)
        return Comparison(error, f"the relative error is {error:.3g}, over the limit of {limit:g}", wrong)

    return comparator


@dataclass(frozen=True)
class TopK:
    """Judges the indices of a top-k along the last axis. Among equal scores, any index will do.

    `scores` names the input that was ranked, or computes it from the golden function's arguments.
    `values` names the output that must hold the scores at the indices. Scores within the tolerance tie.
    """

    scores: str | Callable[..., torch.Tensor]
    values: str | None = None
    rtol: float = 0
    atol: float = 0

    def __post_init__(self) -> None:
        _check_tolerances(rtol=self.rtol, atol=self.atol)

    def judge(
        self,
        out: torch.Tensor,
        golden: torch.Tensor,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, torch.Tensor],
    ) -> Comparison:
        scores = inputs[self.scores] if isinstance(self.scores, str) else self.scores(*inputs.values())
        indices = out.long()
        if (outside := (indices < 0) | (indices >= scores.shape[-1])).any():
            return verdict(out, golden, outside, "are out of range or never written")
        ordered, places = indices.sort(stable=True)
        repeats = torch.zeros_like(outside).scatter(
            -1, places[..., 1:], ordered[..., 1:] == ordered[..., :-1]
        )
        if repeats.any():
            return verdict(out, golden, repeats, "repeat an index of their row")
        chosen, best = scores.gather(-1, indices), scores.gather(-1, golden.long())
        if (misplaced := ~_within(chosen, best, self.rtol, self.atol)).any():
            return verdict(out, golden, misplaced, "point at a score of another rank")
        if (
            self.values is not None
            and (apart := ~_within(outputs[self.values], chosen, self.rtol, self.atol)).any()
        ):
            return verdict(out, golden, apart, f"do not point at what '{self.values}' holds")
        return Comparison(relative_error(chosen, best), None)


def judge(comparator: Comparator | None, out: torch.Tensor, golden: torch.Tensor) -> Comparison:
    """Applies a comparator, or the default for the dtype, and reads whichever kind of answer it gives."""
    answer = (comparator or (rounded() if out.is_floating_point() else allclose()))(out, golden)
    comparison = _as_comparison(answer, out, golden)
    if comparison.failure is None and (unwritten := out.isnan() & ~golden.isnan()).any():
        return verdict(out, golden, unwritten)  # a user's test such as `not difference > limit` misses NaN
    return comparison


def _as_comparison(answer: object, out: torch.Tensor, golden: torch.Tensor) -> Comparison:
    if isinstance(answer, Comparison):
        return answer
    if isinstance(answer, torch.Tensor) and answer.dtype == torch.bool:
        if answer.shape == out.shape:
            return verdict(out, golden, ~answer)
        answer = bool(answer) if answer.ndim == 0 else answer
    if answer is True:
        return Comparison(relative_error(out, golden), None)
    if answer is False:
        return Comparison(
            relative_error(out, golden), "its comparator returned False", distance(out, golden) != 0
        )
    raise ArgumentError(
        "a comparator must return a bool, a bool tensor of the output's shape or a Comparison, "
        f"not {_described(answer)}"
    )


def _described(x: object) -> str:
    return f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, torch.Tensor) else type(x).__name__


def _within(out: torch.Tensor, golden: torch.Tensor, rtol: float, atol: float) -> torch.Tensor:
    if not (rtol or atol or out.is_floating_point() or golden.is_floating_point()):
        return out.long() == golden.long()  # float64 cannot tell large integers apart
    return distance(out, golden) <= atol + rtol * golden.double().nan_to_num(0, 0, 0).abs()


def _check_tolerances(**tolerances: float) -> None:
    for name, x in tolerances.items():
        if not (isinstance(x, int | float) and 0 <= x < float("inf")):
            raise ArgumentError(f"{name} must be a finite number, zero or more, not {x!r}")
