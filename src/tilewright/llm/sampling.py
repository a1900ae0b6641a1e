"""Chooses the next token, on the device."""

from __future__ import annotations

import math
import secrets
from dataclasses import dataclass

import torch
from torch import Tensor

import tilewright as tw
from tilewright import ops

_MAX_TOPK = 128  # a kernel for more takes seconds to compile


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Temperature 0 is greedy. Otherwise `top_k` cuts first, and then `top_p` among what is left."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, int | float) or not 0 <= self.temperature < math.inf:
            raise tw.ArgumentError(f"the temperature must be finite and at least 0, not {self.temperature!r}")
        if self.top_k is not None and (not isinstance(self.top_k, int) or self.top_k < 1):
            raise tw.ArgumentError(f"top-k must be a positive integer, not {self.top_k!r}")
        if not isinstance(self.top_p, int | float) or not 0 < self.top_p <= 1:
            raise tw.ArgumentError(f"top-p must be above 0 and at most 1, not {self.top_p!r}")
        if self.seed is not None and (not isinstance(self.seed, int) or not 0 <= self.seed < 1 << 32):
            raise tw.ArgumentError(
                f"the seed must be an integer from 0 to {(1 << 32) - 1}, not {self.seed!r}"
            )


class Sampler:
    """Each position in the sequence has its own random number, made on the CPU, so all devices draw alike."""

    def __init__(self, sampling: Sampling, device: torch.device) -> None:
        self._sampling = sampling
        self._generator = torch.Generator().manual_seed(
            secrets.randbits(32) if sampling.seed is None else sampling.seed
        )
        self._draws = torch.empty(0, device=device)

    def reserve(self, positions: int) -> None:
        if (more := positions - len(self._draws)) > 0:
            fresh = torch.rand(more, generator=self._generator)
            self._draws = torch.cat([self._draws, fresh.to(self._draws.device)])

    def choose(self, logits: Tensor, position: Tensor) -> Tensor:
        """From one row of logits to one token. Nothing here waits for the device."""
        temperature, top_k, top_p = self._sampling.temperature, self._sampling.top_k, self._sampling.top_p
        if temperature == 0:
            return ops.argmax(logits, 1)
        k = min(top_k or logits.shape[1], logits.shape[1])
        values, tokens = (
            ops.topk(logits[0], k) if k <= _MAX_TOPK else logits[0].sort(stable=True, descending=True)
        )
        weights = ((values[:k] - values[0]) * min(1 / temperature, torch.finfo(torch.float32).max)).exp()
        # A GPU's order of summation varies, so the sum is in fixed point, where order does not matter.
        cdf = (weights * 2.0**40).long().cumsum(0)
        kept = cdf[torch.searchsorted(cdf, (cdf[-1:] * top_p).long()).clamp(max=k - 1)]
        return tokens[torch.searchsorted(cdf, (kept * self._draws[position]).long()).clamp(max=k - 1)]
