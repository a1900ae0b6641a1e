"""Attention for one new token: over a paged cache, and in the latent form (MLA)."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.bench.drafts.draft import ROUNDED_OPERANDS, Draft, Fill, Tensors, randn


@tw.jit
def paged_decode_kernel(
    q: tw.Tensor,
    k_cache: tw.Tensor,
    v_cache: tw.Tensor,
    table: tw.Tensor,
    lengths: tw.Tensor,
    out: tw.Tensor,
    *,
    bn: int = 64,
) -> None:
    """As vLLM's: each token's page is looked up, and the rows are gathered."""
    B, H, D = q.shape
    _, page, HK, _ = k_cache.shape
    G = H // HK
    for b, h in tw.parallel((B, HK)):
        queries = q[b, h * G : (h + 1) * G, :]
        top, total, acc = tw.full((G, 1), -tw.inf), tw.zeros((G, 1)), tw.zeros((G, D))
        for n in tw.tiles(lengths[b], bn):
            pages, slots = table[b, n.indices() // page], n.indices() % page
            s = queries @ k_cache[pages, slots, h, :].T * D**-0.5
            new_top = tw.maximum(top, s.max(1, keepdims=True))
            p, fade = tw.exp(s - new_top), tw.exp(top - new_top)
            top, total = new_top, total * fade + p.sum(1, keepdims=True)
            acc = acc * fade + p.astype(q.dtype) @ v_cache[pages, slots, h, :]
        out[b, h * G : (h + 1) * G, :] = acc / total


@tw.jit
def paged_decode_by_page_kernel(
    q: tw.Tensor, k_cache: tw.Tensor, v_cache: tw.Tensor, table: tw.Tensor, lengths: tw.Tensor, out: tw.Tensor
) -> None:
    """A page at each step."""
    B, H, D = q.shape
    _, page, HK, _ = k_cache.shape
    G = H // HK
    for b, h in tw.parallel((B, HK)):
        queries = q[b, h * G : (h + 1) * G, :]
        top, total, acc = tw.full((G, 1), -tw.inf), tw.zeros((G, 1)), tw.zeros((G, D))
        for n in tw.tiles(lengths[b], page):
            at = table[b, n.start // page]
            s = queries @ k_cache[at, : len(n), h, :].T * D**-0.5
            new_top = tw.maximum(top, s.max(1, keepdims=True))
            p, fade = tw.exp(s - new_top), tw.exp(top - new_top)
            top, total = new_top, total * fade + p.sum(1, keepdims=True)
            acc = acc * fade + p.astype(q.dtype) @ v_cache[at, : len(n), h, :]
        out[b, h * G : (h + 1) * G, :] = acc / total


def paged(device: str, small: bool, *, page: int, by_page: bool) -> Draft:
    B, H, HK, D, L = (3, 8, 2, 64, 192) if small else (64, 32, 8, 128, 4096)

    def make_inputs() -> Tensors:
        pages = B * L // page
        table = torch.randperm(pages, device=device).int().view(B, -1)
        lengths = torch.randint(L // 2, L + 1, (B,), device=device, dtype=torch.int32)
        return randn(device, B, H, D), *(randn(device, pages, page, HK, D) for _ in "kv"), table, lengths

    def ours(fill: Fill, q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
        out = fill(torch.empty_like(q))
        (paged_decode_by_page_kernel if by_page else paged_decode_kernel)(q, k, v, table, lengths, out)
        return out

    def peer(q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
        k, v = (x[table].view(B, L, HK, D).transpose(1, 2) for x in (k, v))
        seen = (torch.arange(L, device=q.device) < lengths[:, None])[:, None, None, :]
        return F.scaled_dot_product_attention(q.view(B, HK, -1, D), k, v, seen).reshape(B, H, D)

    def exact(q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
        outs = []
        for queries, pages, length in zip(q, table, lengths.tolist(), strict=True):
            keys, values = (x[pages].view(L, HK, D)[:length].transpose(0, 1).double() for x in (k, v))
            outs.append((queries.view(HK, -1, D).double() @ keys.mT * D**-0.5).softmax(-1) @ values)
        return torch.stack(outs).view(B, H, D)

    return Draft(make_inputs, ours, peer, exact, ROUNDED_OPERANDS)


@tw.jit
def mla_kernel(
    q: tw.Tensor,
    kv: tw.Tensor,
    lengths: tw.Tensor,
    out: tw.Tensor,
    scale: float,
    *,
    bh: int = 64,
    bn: int = 64,
) -> None:
    B, H, _ = q.shape
    C = out.shape[2]
    for b, h in tw.parallel((B, H), (None, bh)):
        top, total, acc = tw.full((h, 1), -tw.inf), tw.zeros((h, 1)), tw.zeros((h, C))
        for n in tw.tiles(lengths[b], bn):
            latent = kv[b, n, :C]
            s = (q[b, h, :C] @ latent.T + q[b, h, C:] @ kv[b, n, C:].T) * scale
            new_top = tw.maximum(top, s.max(1, keepdims=True))
            p, fade = tw.exp(s - new_top), tw.exp(top - new_top)
            top, total = new_top, total * fade + p.sum(1, keepdims=True)
            acc = acc * fade + p.astype(q.dtype) @ latent
        out[b, h, :] = acc * tw.reciprocal(total)


def mla(device: str, small: bool) -> Draft:
    B, H, L, C, R = (2, 128, 150, 512, 64) if small else (64, 128, 4096, 512, 64)
    scale = (C + R) ** -0.5

    def make_inputs() -> Tensors:
        lengths = torch.randint(L - L // 8, L + 1, (B,), device=device, dtype=torch.int32)
        return randn(device, B, H, C + R), randn(device, B, L, C + R), lengths

    def ours(fill: Fill, q: Tensor, kv: Tensor, lengths: Tensor) -> Tensor:
        out = fill(q.new_empty(B, H, C))
        mla_kernel(q, kv, lengths, out, scale)
        return out

    def peer(q: Tensor, kv: Tensor, lengths: Tensor) -> Tensor:
        hidden = (torch.arange(L, device=q.device) >= lengths[:, None])[:, None]
        scores: Tensor = ((q @ kv.mT).float() * scale).masked_fill(hidden, -torch.inf)
        return scores.softmax(-1).to(q.dtype) @ kv[..., :C]

    def exact(q: Tensor, kv: Tensor, lengths: Tensor) -> Tensor:
        outs = []
        for queries, cache, length in zip(q, kv, lengths.tolist(), strict=True):
            keys = cache[:length].double()
            outs.append((queries.double() @ keys.T * scale).softmax(-1) @ keys[:, :C])
        return torch.stack(outs)

    return Draft(make_inputs, ours, peer, exact, ROUNDED_OPERANDS)
