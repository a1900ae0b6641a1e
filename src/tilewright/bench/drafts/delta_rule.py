"""The gated delta rule of linear attention, in chunks."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.bench.drafts.draft import BF16, ROUNDED_OPERANDS, Draft, Fill, Tensors, randn

_NOISE = 2 * ROUNDED_OPERANDS  # a value is rounded four times in a row on its way to the result


@tw.jit
def delta_prepare(
    k: tw.Tensor, v: tw.Tensor, g: tw.Tensor, beta: tw.Tensor, w: tw.Tensor, u: tw.Tensor, *, chunk: int = 64
) -> None:
    B, H, L, _ = k.shape
    for b, h, c in tw.parallel((B, H, L), (None, None, chunk)):
        decay, rate, i = g[b, h, c].cumsum(0), beta[b, h, c], tw.arange(len(c))
        a = k[b, h, c, :] @ k[b, h, c, :].T * rate[:, None] * tw.exp(decay[:, None] - decay)
        t = -tw.where(i[:, None] > i, a, 0)
        for r in range(1, len(c)):  # forward substitution
            t[r, :] += (t[r, :][:, None] * t).sum(0)
        t = (t + (i[:, None] == i)).astype(k.dtype)
        u[b, h, c, :] = t @ (v[b, h, c, :] * rate[:, None]).astype(k.dtype)
        w[b, h, c, :] = t @ (k[b, h, c, :] * (rate * tw.exp(decay))[:, None]).astype(k.dtype)


@tw.jit
def delta_prepare_by_products(
    k: tw.Tensor, v: tw.Tensor, g: tw.Tensor, beta: tw.Tensor, w: tw.Tensor, u: tw.Tensor, *, chunk: int = 64
) -> None:
    """A rewrite: 1 / (1 - a) = (1 + a)(1 + a^2)(1 + a^4)..., in TF32."""
    B, H, L, _ = k.shape
    for b, h, c in tw.parallel((B, H, L), (None, None, chunk)):
        decay, rate, i = g[b, h, c].cumsum(0), beta[b, h, c], tw.arange(len(c))
        a = k[b, h, c, :] @ k[b, h, c, :].T * rate[:, None] * tw.exp(decay[:, None] - decay)
        a = -tw.where(i[:, None] > i, a, 0)
        t = a + (i[:, None] == i)
        for _ in range(chunk.bit_length() - 2):
            a = tw.matmul(a, a, tf32=True)
            t += tw.matmul(t, a, tf32=True)
        t = t.astype(k.dtype)
        u[b, h, c, :] = t @ (v[b, h, c, :] * rate[:, None]).astype(k.dtype)
        w[b, h, c, :] = t @ (k[b, h, c, :] * (rate * tw.exp(decay))[:, None]).astype(k.dtype)


@tw.jit
def delta_scan(
    q: tw.Tensor,
    k: tw.Tensor,
    w: tw.Tensor,
    u: tw.Tensor,
    g: tw.Tensor,
    out: tw.Tensor,
    *,
    chunk: int = 64,
    bv: int = 64,
) -> None:
    B, H, L, D = k.shape
    for b, h, e in tw.parallel((B, H, u.shape[3]), (None, None, bv)):
        state = tw.zeros((D, e))
        for c in tw.tiles(L, chunk):
            decay, i = g[b, h, c].cumsum(0), tw.arange(len(c))
            whole, held = decay[-1], state.astype(k.dtype)
            new = u[b, h, c, e] - w[b, h, c, :] @ held
            scores = (
                q[b, h, c, :] @ k[b, h, c, :].T * tw.where(i[:, None] >= i, tw.exp(decay[:, None] - decay), 0)
            )
            out[b, h, c, e] = q[b, h, c, :] @ held * tw.exp(decay)[:, None] + scores.astype(
                k.dtype
            ) @ new.astype(k.dtype)
            state = state * tw.exp(whole) + k[b, h, c, :].T @ (new * tw.exp(whole - decay)[:, None]).astype(
                k.dtype
            )


def _exact(*inputs: Tensor) -> Tensor:
    """By the recurrence, a token at a time."""
    q, k, v, g, beta = (x.double() for x in inputs)
    B, H, L, D = k.shape
    state, out = v.new_zeros(B, H, D, v.shape[3]), torch.empty_like(v)
    for i in range(L):
        at = slice(None), slice(None), slice(i, i + 1)
        state = state * g[at].exp()[..., None]
        state = state + k[at].mT @ ((v[at] - k[at] @ state) * beta[at][..., None])
        out[at] = q[at] @ state
    return out


def draft(device: str, small: bool, *, by_products: bool) -> Draft:
    B, H, L, D, Q = (1, 2, 128, 64, 64) if small else (4, 16, 2048, 128, 64)

    def make_inputs() -> Tensors:
        q, k = (F.normalize(torch.randn(B, H, L, D, device=device), dim=-1).to(BF16) for _ in "qk")
        g, beta = -0.1 * torch.rand(B, H, L, device=device), torch.rand(B, H, L, device=device)
        return q, k, randn(device, B, H, L, D), g, beta

    def ours(fill: Fill, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        w, u, out = (fill(torch.empty_like(x)) for x in (k, v, v))
        (delta_prepare_by_products if by_products else delta_prepare)(k, v, g, beta, w, u)
        delta_scan(q, k, w, u, g, out)
        return out

    def peer(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        q, k, v, g, beta = (x.unflatten(2, (-1, Q)) for x in (q, k, v, g[..., None], beta[..., None]))
        decay = g.cumsum(3)
        fade = (decay - decay.mT).clamp(max=0).exp().tril()
        a = (k @ k.mT * beta * fade).tril(-1)
        eye = torch.eye(Q, device=q.device).expand_as(a)
        t = torch.linalg.solve_triangular(a, eye, upper=False, unitriangular=True).to(k.dtype)
        u, w = t @ (v * beta).to(k.dtype), t @ (k * beta * decay.exp()).to(k.dtype)
        faded, last = (k * (decay[..., -1:, :] - decay).exp()).to(k.dtype), decay[..., -1:, :].exp()
        state, states, news = g.new_zeros(B, H, D, D), [], []
        for c in range(L // Q):
            states.append(state.to(k.dtype))
            news.append(u[:, :, c] - w[:, :, c] @ states[-1])
            state = state * last[:, :, c] + faded[:, :, c].mT @ news[-1]
        out = q @ torch.stack(states, 2) * decay.exp() + (q @ k.mT * fade).to(k.dtype) @ torch.stack(news, 2)
        return out.to(k.dtype).flatten(2, 3)

    return Draft(make_inputs, ours, peer, _exact, _NOISE, compile_peer=False)
