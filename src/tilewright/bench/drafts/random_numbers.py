"""A dropout. torch's also stores its mask, which a backward pass can here draw again from the seed."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.bench.drafts.draft import Draft, Fill

_WORD = 0xFFFFFFFF


@tw.jit
def dropout_kernel(x: tw.Tensor, out: tw.Tensor, p: float, seed: int, *, block: int = 1024) -> None:
    for i in tw.parallel(x.shape[0], block):
        keep = tw.rand(seed, i.indices()) >= p
        out[i] = tw.where(keep, x[i] / (1 - p), 0)


def uniform(seed: int, count: int, device: torch.device) -> Tensor:
    """`tw.rand(seed, arange(count))` in torch. A product may wrap in int64, which keeps all of its bits."""
    a = torch.arange(tw.cdiv(count, 4), device=device)
    b = c = d = torch.zeros_like(a)
    for turn in range(10):
        low_key, high_key = seed + turn * 0x9E3779B9, (seed >> 32) + turn * 0xBB67AE85
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (word & _WORD for word in (q >> 32 ^ b ^ low_key, q, p >> 32 ^ d ^ high_key, p))
    return (torch.stack([a, b, c, d], 1).flatten()[:count] >> 8).float() / 2**24


def dropout(device: str, small: bool, dtype: torch.dtype) -> Draft:
    count, p, seed = 20_003 if small else 16384 * 4096, 0.1, 0x0123_4567_89AB_CDEF

    def ours(fill: Fill, x: Tensor) -> Tensor:
        dropout_kernel(x, out := fill(torch.empty_like(x)), p, seed)
        return out

    def peer(x: Tensor) -> Tensor:
        return F.dropout(x, p)

    def exact(x: Tensor) -> Tensor:
        return x.double() * (uniform(seed, count, x.device) >= p) / (1 - p)

    return Draft(
        lambda: (torch.randn(count, device=device).to(dtype),), ours, peer, exact, 1e-6, is_random=True
    )
