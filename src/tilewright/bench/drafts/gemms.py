"""GEMMs with something around them: a loss, gathered rows, and split-K by atomics."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.bench.drafts.draft import F32, SUMMATION, Draft, Fill, Tensors, randn


@tw.jit
def linear_ce_kernel(
    x: tw.Tensor,
    w: tw.Tensor,
    labels: tw.Tensor,
    loss: tw.Tensor,
    *,
    bm: int = 128,
    bn: int = 128,
    bk: int = 64,
) -> None:
    T, K = x.shape
    for m in tw.parallel(T, bm):
        top, total, picked = tw.full(m, -tw.inf), tw.zeros(m), tw.zeros(m)
        for n in tw.tiles(w.shape[0], bn):
            logits = tw.zeros((m, n))
            for k in tw.tiles(K, bk):
                logits += x[m, k] @ w[n, k].T
            new_top = tw.maximum(top, logits.max(1))
            top, total = new_top, total * tw.exp(top - new_top) + tw.exp(logits - new_top[:, None]).sum(1)
            picked += tw.where(labels[m][:, None] == n.indices(), logits, 0).sum(1)
        loss[m] = top + tw.log(total) - picked


def linear_cross_entropy(device: str, small: bool) -> Draft:
    T, K, V = (140, 128, 300) if small else (16384, 2048, 32000)

    def make_inputs() -> Tensors:
        return randn(device, T, K), randn(device, V, K, scale=K**-0.5), torch.randint(V, (T,), device=device)

    def ours(fill: Fill, x: Tensor, w: Tensor, labels: Tensor) -> Tensor:
        loss = fill(x.new_empty(T, dtype=F32))
        linear_ce_kernel(x, w, labels, loss)
        return loss

    def peer(x: Tensor, w: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy((x @ w.T).float(), labels, reduction="none")

    def exact(x: Tensor, w: Tensor, labels: Tensor) -> Tensor:
        w, parts = w.double(), zip(x.chunk(16), labels.chunk(16), strict=True)
        return torch.cat([F.cross_entropy(rows.double() @ w.T, y, reduction="none") for rows, y in parts])

    return Draft(make_inputs, ours, peer, exact, SUMMATION)


@tw.jit
def gather_gemm_kernel(
    x: tw.Tensor, rows: tw.Tensor, w: tw.Tensor, out: tw.Tensor, *, bm: int = 128, bn: int = 256, bk: int = 64
) -> None:
    for m, n in tw.parallel(out.shape, (bm, bn)):
        acc = tw.zeros((m, n))
        for k in tw.tiles(x.shape[1], bk):
            acc += x[rows[m], k] @ w[n, k].T
        out[m, n] = acc


def gather_gemm(device: str, small: bool) -> Draft:
    M, K, N = (140, 128, 264) if small else (8192, 4096, 4096)

    def make_inputs() -> Tensors:
        rows = torch.randint(M, (M,), device=device).int()
        return randn(device, M, K), rows, randn(device, N, K, scale=K**-0.5)

    def ours(fill: Fill, x: Tensor, rows: Tensor, w: Tensor) -> Tensor:
        out = fill(x.new_empty(M, N))
        gather_gemm_kernel(x, rows, w, out)
        return out

    def peer(x: Tensor, rows: Tensor, w: Tensor) -> Tensor:
        return x[rows] @ w.T

    return Draft(make_inputs, ours, peer, lambda x, rows, w: peer(x.double(), rows, w.double()), SUMMATION)


@tw.jit
def split_k_kernel(
    a: tw.Tensor, b: tw.Tensor, out: tw.Tensor, *, bm: int = 128, bn: int = 128, bk: int = 64, splits: int = 8
) -> None:
    (M, K), N = a.shape, b.shape[1]
    for m, n, part in tw.parallel((M, N, K), (bm, bn, (K + splits - 1) // splits)):
        acc = tw.zeros((m, n))
        for k in tw.tiles(part, bk):
            acc += a[m, k] @ b[k, n]
        tw.atomic_add(out[m, n], acc)


def split_k_gemm(device: str, small: bool) -> Draft:
    M, K, N = (70, 1024, 136) if small else (512, 32768, 512)

    def make_inputs() -> Tensors:
        return randn(device, M, K), randn(device, K, N, scale=K**-0.5)

    def ours(fill: Fill, a: Tensor, b: Tensor) -> Tensor:
        out = a.new_zeros(M, N, dtype=F32)
        split_k_kernel(a, b, out)
        return out.to(a.dtype)

    def peer(a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    return Draft(make_inputs, ours, peer, lambda a, b: peer(a.double(), b.double()), SUMMATION)
