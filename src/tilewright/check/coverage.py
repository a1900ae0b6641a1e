"""Which output elements some trial has tested. Where the reference is negligible, zeros would pass."""

from __future__ import annotations

import torch

from tilewright.check import judging, tolerance
from tilewright.check.pair import Pair

_SAMPLE = 1 << 17  # elements of each output
_ZERO, _NEGLIGIBLE, _TESTED = range(3)

Levels = dict[str, torch.Tensor]


def levels(pair: Pair) -> Levels:
    """Of the reference's last outputs. NaN and infinities count as zeros, since a trial may ignore them."""
    found, counts = {}, pair.reference.ask("sample", count=_SAMPLE)
    for x in judging.expected(pair):
        if x.count:
            values = judging.reader(pair, pair.reference, "sample", x.name, x.dtype)(0, counts[x.name])
            size = values.double().nan_to_num(0, 0, 0).abs()
            found[x.name] = (size > 0).byte() + (size > tolerance.floor(x.dtype) * x.typical).byte()
    return found


class Coverage:
    def __init__(self) -> None:
        self._best: Levels = {}
        self._is_blank: dict[str, bool] = {}

    def add(self, pair: Pair) -> None:
        """Counts the reference's last outputs as tested."""
        for output in judging.expected(pair):
            # A flag or a loss may be zero by design. The sample could miss a lone value, and the peak cannot.
            is_zero = not (output.peak or pair.profile()[output.name]["nonfinite"])
            is_blank = is_zero and output.dtype.is_floating_point and output.count >= judging.FEW
            self._is_blank[output.name] = is_blank and self._is_blank.get(output.name, True)
        for name, x in levels(pair).items():
            best = self._best.setdefault(name, x)
            # The elements of an output whose size varies cannot be followed.
            self._best[name] = best.maximum(x) if best.shape == x.shape else torch.full_like(best, _TESTED)

    def has_gaps(self) -> bool:
        return any(_share(x != _TESTED) > 0.5 for x in self._best.values())

    def would_gain(self, new: Levels) -> bool:
        """Whether they test a good part of an output that is mostly untested."""
        return any(
            _share(best != _TESTED) > 0.5 and _share((best != _TESTED) & (new[name] == _TESTED)) > 0.1
            for name, best in self._best.items()
            if name in new and new[name].shape == best.shape
        )

    def doubt(self) -> str | None:
        """Zeros by design, as in a one-hot row or a band, are exact. Values that underflow fade out first."""
        for name, x in self._best.items():
            tested = _share(x == _TESTED)
            if self._is_blank[name] or (tested < 0.1 and _share(x == _NEGLIGIBLE) > tested / 8):
                return (
                    f"{1 - tested:.1%} of the reference's '{name}' is zero or negligible on all inputs that "
                    "were tried, so a candidate could skip it"
                )
        return None


def _share(chosen: torch.Tensor) -> float:
    return float(chosen.float().mean())
