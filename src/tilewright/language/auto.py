"""`tw.auto`, and the sizes that stand for it while a kernel is built."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Sequence

from tilewright import ir
from tilewright.ir.auto import PROBE_UNIT, USUAL_SIZE, Site

_FIRST_PRIME = 1009  # large enough that no tile of the author's is taken for a multiple of it


class Auto(enum.Enum):
    """A tile size that the compiler chooses, for each call's shapes and target."""

    auto = "auto"

    def __repr__(self) -> str:
        return "tw.auto"


auto = Auto.auto


class OpenSizes:
    """With no sizes chosen, the build is a probe; see `passes.auto.workload`."""

    def __init__(self, chosen: Mapping[Site, int] | None, parameters: Sequence[ir.Number]) -> None:
        self.sizes, self._is_probe = dict(chosen or {}), chosen is None
        self._numbers = [n for n in parameters if type(n) is int and n]

    @property
    def is_probing(self) -> bool:
        return self._is_probe and bool(self.sizes)

    def size_at(self, site: Site) -> int:
        if site not in self.sizes:
            self.sizes[site] = PROBE_UNIT * self._next_prime() if self._is_probe else USUAL_SIZE
        return self.sizes[site]

    def keep_single(self, capacity: int) -> None:
        """If an axis has an open size, makes that 1. The probe must then start again."""
        if self._is_probe:
            self.sizes |= {site: 1 for site, size in self.sizes.items() if size == capacity}

    @property
    def singles(self) -> int:
        return sum(size == 1 for size in self.sizes.values())

    def _next_prime(self) -> int:
        n = max([_FIRST_PRIME, *(size // PROBE_UNIT + 2 for size in self.sizes.values())])
        while any(n % d == 0 for d in range(2, math.isqrt(n) + 1)) or any(x % n == 0 for x in self._numbers):
            n += 2
        return n
