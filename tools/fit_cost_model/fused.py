"""Kernels that do arithmetic between their dots, and random sizes for them."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

import tilewright as tw
from tilewright.runtime import jit

KINDS = "attention", "causal", "int8"


@functools.cache
def attention(is_causal: bool) -> jit.Kernel:
    @tw.jit
    def kernel(q: tw.Tensor, k: tw.Tensor, v: tw.Tensor, out: tw.Tensor) -> None:
        H, L, D = q.shape
        assert k.shape == v.shape == out.shape == q.shape
        for h, m in tw.parallel((H, L), (None, tw.auto)):
            row_max, row_sum, acc = tw.full((m, 1), -tw.inf), tw.zeros((m, 1)), tw.zeros((m, D))
            for n in tw.tiles(m.stop if is_causal else L, tw.auto):
                s = q[h, m, :] @ k[h, n, :].T * D**-0.5
                if is_causal:
                    s = tw.where(m.indices()[:, None] >= n.indices(), s, -tw.inf)
                new_max = tw.maximum(row_max, s.max(1, keepdims=True))
                p, alpha = tw.exp(s - new_max), tw.exp(row_max - new_max)
                row_max, row_sum = new_max, row_sum * alpha + p.sum(1, keepdims=True)
                acc = acc * alpha + p.astype(v.dtype) @ v[h, n, :]
            out[h, m, :] = acc * tw.reciprocal(row_sum)

    return kernel


@tw.jit
def int8_weights(x: tw.Tensor, w: tw.Tensor, out: tw.Tensor) -> None:
    assert out.shape == (x.shape[0], w.shape[0]) and x.shape[1] == w.shape[1]
    for m, n in tw.parallel(out.shape, tw.auto):
        acc = tw.zeros((m, n))
        for k in tw.tiles(x.shape[1], tw.auto):
            acc += x[m, k] @ w[n, k].astype(x.dtype).T
        out[m, n] = acc


class FusedCase(NamedTuple):
    """For attention, the sizes are the heads, the length and a head's width."""

    kind: str
    m: int
    n: int
    k: int

    def tensors(self, make: Callable[..., torch.Tensor]) -> tuple[torch.Tensor, ...]:
        kind, m, n, k = self
        if kind == "int8":
            return make(m, k), make(n, k // 2).view(torch.int8), make(m, n)
        return tuple(make(m, n, k) for _ in range(4))

    @property
    def kernel(self) -> jit.Kernel:
        return int8_weights if self.kind == "int8" else attention(self.kind == "causal")


def fused_cases(seed: int, kind: str) -> Iterator[FusedCase]:
    rng = random.Random(seed)

    def size(unit: int, octaves: float) -> int:
        return unit * round(2 ** rng.uniform(0, octaves))

    while True:
        if kind == "int8":
            case = FusedCase(kind, size(4, 8), size(1024, 3.5), size(1024, 3.5))
        else:
            case = FusedCase(kind, size(4, 6), size(256, 4.5), rng.choice((64, 128, 128, 256)))
        if case.m * case.n * case.k * (1 if kind == "int8" else case.n) < 4e10:
            yield case
