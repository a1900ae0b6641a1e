"""The candidates that an author lists, and the settings of a search."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright import ir
from tilewright.runtime.arguments import check_constant
from tilewright.runtime.fingerprints import spelled
from tilewright.runtime.jit import jit

OPTIONS = ("warps", "stages", "cluster")
BUDGET, TIMEOUT = 60.0, 10.0
_MAX_CANDIDATES = 10_000

Candidate = dict[str, Any]
Grids = Mapping[str, Any] | Sequence[Mapping[str, Any]]
Tolerance = float | Mapping[str, float | None] | None


@dataclass(frozen=True)
class Settings:
    reference: Callable[..., object] | None = None
    tolerance: Tolerance = None
    budget: float = BUDGET
    timeout: float = TIMEOUT

    def __post_init__(self) -> None:
        if self.reference is not None and not callable(self.reference):
            raise ir.ArgumentError(f"reference must be a function, not {self.reference!r}")
        for name, seconds in (("budget", self.budget), ("timeout", self.timeout)):
            if not (_is_number(seconds) and seconds > 0):
                raise ir.ArgumentError(f"{name} must be a positive number of seconds, not {seconds!r}")
        for share in self.tolerance.values() if isinstance(self.tolerance, Mapping) else [self.tolerance]:
            if share is not None and not (_is_number(share) and 0 <= share < math.inf):
                raise ir.ArgumentError(f"a tolerance must be a finite number, zero or more, not {share!r}")


def _is_number(x: object) -> bool:
    return isinstance(x, int | float) and not isinstance(x, bool)


def expanded(grids: Grids, constants: Collection[str]) -> list[Candidate]:
    """Every combination of each grid. Only a list or a range is a choice, so a tuple can be a value."""
    listed = [grids] if isinstance(grids, Mapping) else grids
    if not (isinstance(listed, Sequence) and all(isinstance(grid, Mapping) for grid in listed)):
        raise ir.ArgumentError(
            f"autotune takes a dict of choices or a list of such dicts, not {grids!r:.80}",
            hint='Write @tw.autotune({"width": [256, 1024], "warps": [4, 8]}).',
        )
    candidates: list[Candidate] = []
    for grid in listed:
        choices = {name: x if isinstance(x, list | range) else [x] for name, x in grid.items()}
        if len(candidates) + math.prod(map(len, choices.values())) > _MAX_CANDIDATES:
            raise ir.ArgumentError(f"these choices make over {_MAX_CANDIDATES:,} candidates")
        for name, values in choices.items():
            _check(name, values, constants)
        candidates += [dict(zip(choices, pick, strict=True)) for pick in itertools.product(*choices.values())]
    if not any(candidates):
        raise ir.ArgumentError("autotune was given nothing to choose from")
    return candidates


def _check(name: str, values: Sequence[Any], constants: Collection[str]) -> None:
    if name not in constants and name not in OPTIONS:
        raise ir.ArgumentError(
            f"cannot tune {name!r}, which is neither a keyword-only parameter nor an option of jit",
            hint=f"Choose from {', '.join(dict.fromkeys([*constants, *OPTIONS]))}.",
        )
    if not values:
        raise ir.ArgumentError(f"there are no choices for {name!r}")
    for value in values:
        try:
            check_constant(name, value) if name in constants else jit(**{name: value})
        except TypeError as error:
            raise ir.ArgumentError(str(error)) from None


def label(candidate: Candidate) -> str:
    return ", ".join(f"{name}={spelled(candidate[name])}" for name in sorted(candidate))
