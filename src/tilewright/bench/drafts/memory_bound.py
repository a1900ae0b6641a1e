"""Kernels without a dot: an optimiser's step, two gradients and a short convolution."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.bench.drafts.draft import F32, Draft, Fill, Tensors, randn

_NOISE = 1e-4


@tw.jit
def adamw_kernel(
    p: tw.Tensor,
    g: tw.Tensor,
    m: tw.Tensor,
    v: tw.Tensor,
    new_p: tw.Tensor,
    new_m: tw.Tensor,
    new_v: tw.Tensor,
    lr: float,
    b1: float,
    b2: float,
    eps: float,
    decay: float,
    step: int,
    *,
    block: int = 2048,
) -> None:
    """A launch for each tensor."""
    for i in tw.parallel(p.shape[0], block):
        mean, square = b1 * m[i] + (1 - b1) * g[i], b2 * v[i] + (1 - b2) * g[i] * g[i]
        new_m[i], new_v[i] = mean, square
        new_p[i] = p[i] * (1 - lr * decay) - lr / (1 - b1**step) * mean / (
            tw.sqrt(square / (1 - b2**step)) + eps
        )


def adamw(device: str, small: bool) -> Draft:
    layer = [2048 * 6144, 2048, 2048 * 2048, 2048, 2048 * 8192, 8192, 8192 * 2048, 2048]
    sizes = [3000, 17, 4096] if small else layer * 2
    n, lr, b1, b2, eps, decay, step = len(sizes), 1e-1, 0.9, 0.95, 1e-8, 0.1, 10

    def make_inputs() -> Tensors:
        draws = torch.randn, torch.randn, torch.randn, torch.rand  # p, g, m and v
        return tuple(draw(size, device=device) for draw in draws for size in sizes)

    def ours(fill: Fill, *xs: Tensor) -> Tensors:
        ps, gs, ms, vs = (xs[i * n : (i + 1) * n] for i in range(4))
        new = [tuple(fill(torch.empty_like(p)) for p in ps) for _ in range(3)]
        for tensors in zip(ps, gs, ms, vs, *new, strict=True):
            adamw_kernel(*tensors, lr, b1, b2, eps, decay, step)
        return (*new[0], *new[1], *new[2])

    def peer(*xs: Tensor) -> Tensors:
        ps, gs, ms, vs = (list(xs[i * n : (i + 1) * n]) for i in range(4))
        means = torch._foreach_lerp(ms, gs, 1 - b1)
        squares = torch._foreach_addcmul(torch._foreach_mul(vs, b2), gs, gs, 1 - b2)
        below = torch._foreach_add(torch._foreach_sqrt(torch._foreach_div(squares, 1 - b2**step)), eps)
        decayed = torch._foreach_mul(ps, 1 - lr * decay)
        return (*torch._foreach_addcdiv(decayed, means, below, -lr / (1 - b1**step)), *means, *squares)

    return Draft(make_inputs, ours, peer, lambda *xs: peer(*(x.double() for x in xs)), _NOISE)


@tw.jit
def bias_grad_kernel(dy: tw.Tensor, db: tw.Tensor, *, bm: int = 128, bn: int = 32) -> None:
    for n in tw.parallel(dy.shape[1], bn):
        total = tw.zeros(n)
        for m in tw.tiles(dy.shape[0], bm):
            total += dy[m, n].sum(0)
        db[n] = total


def bias_gradient(device: str, small: bool) -> Draft:
    T, N = (300, 72) if small else (16384, 4096)

    def ours(fill: Fill, dy: Tensor) -> Tensor:
        db = fill(dy.new_empty(N, dtype=F32))
        bias_grad_kernel(dy, db)
        return db

    def peer(dy: Tensor) -> Tensor:
        return dy.sum(0, dtype=F32)

    return Draft(lambda: (randn(device, T, N),), ours, peer, lambda dy: dy.double().sum(0), _NOISE)


@tw.jit
def embedding_backward_kernel(
    dy: tw.Tensor, ids: tw.Tensor, dw: tw.Tensor, *, bm: int = 16, bn: int = 256
) -> None:
    for m, n in tw.parallel(dy.shape, (bm, bn)):
        tw.atomic_add(dw[ids[m], n], dy[m, n])


def embedding_backward(device: str, small: bool) -> Draft:
    T, V, D = (50, 20, 264) if small else (32768, 32000, 2048)

    def make_inputs() -> Tensors:
        return randn(device, T, D), torch.randint(V, (T,), device=device)

    def ours(fill: Fill, dy: Tensor, ids: Tensor) -> Tensor:
        dw = dy.new_zeros(V, D, dtype=F32)
        embedding_backward_kernel(dy, ids, dw)
        return dw

    def peer(dy: Tensor, ids: Tensor, dtype: torch.dtype = F32) -> Tensor:
        return dy.new_zeros(V, D, dtype=dtype).index_add_(0, ids, dy.to(dtype))

    return Draft(make_inputs, ours, peer, lambda dy, ids: peer(dy, ids, torch.float64), _NOISE)


@tw.jit
def conv1d_kernel(
    x: tw.Tensor, w: tw.Tensor, bias: tw.Tensor, out: tw.Tensor, *, bc: int = 8, bt: int = 512
) -> None:
    B, C, L = x.shape
    W = w.shape[1]
    padded = tw.pad(x, ((0, 0), (0, 0), (W - 1, 0)))
    for b, c, t in tw.parallel((B, C, L), (None, bc, bt)):
        acc = tw.zeros((c, t)) + bias[c][:, None]
        for j in tw.unroll(range(W)):
            acc += padded[b, c, t.start + j : t.stop + j].astype(tw.float32) * w[c, j][:, None]
        out[b, c, t] = acc * tw.sigmoid(acc)


def causal_conv1d(device: str, small: bool) -> Draft:
    B, C, L, W = (2, 12, 600, 4) if small else (4, 4096, 4096, 4)

    def make_inputs() -> Tensors:
        return randn(device, B, C, L), randn(device, C, W), randn(device, C)

    def ours(fill: Fill, x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
        out = fill(torch.empty_like(x))
        conv1d_kernel(x, w, bias, out)
        return out

    def peer(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
        return F.silu(F.conv1d(x, w[:, None], bias, padding=W - 1, groups=C)[..., :L])

    def exact(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
        padded, total = F.pad(x.double(), (W - 1, 0)), bias.double()[:, None]
        for j in range(W):
            total = total + padded[..., j : j + L] * w[:, j, None].double()
        return F.silu(total)

    return Draft(make_inputs, ours, peer, exact, _NOISE)
