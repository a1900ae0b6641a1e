"""The backward pass of causal attention, in two kernels or in one with atomics."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

import tilewright as tw
from tilewright.bench.drafts.draft import F32, ROUNDED_OPERANDS, Draft, Fill, Tensors, randn

aten = torch.ops.aten


@tw.jit
def bwd_delta(o: tw.Tensor, do: tw.Tensor, delta: tw.Tensor, *, bm: int = 64) -> None:
    B, H, L, _ = o.shape
    for b, h, m in tw.parallel((B, H, L), (None, None, bm)):
        delta[b, h, m] = (o[b, h, m, :].astype(tw.float32) * do[b, h, m, :]).sum(1)


@tw.jit
def bwd_dkdv(
    q: tw.Tensor,
    k: tw.Tensor,
    v: tw.Tensor,
    do: tw.Tensor,
    lse: tw.Tensor,
    delta: tw.Tensor,
    dk: tw.Tensor,
    dv: tw.Tensor,
    *,
    bm: int = 64,
    bn: int = 128,
) -> None:
    B, H, L, D = q.shape
    scale = D**-0.5
    for b, h, n in tw.parallel((B, H, L), (None, None, bn)):
        dk_acc, dv_acc = tw.zeros((n, D)), tw.zeros((n, D))
        for m in tw.tiles(L, bm, start=n.start):
            st = k[b, h, n, :] @ q[b, h, m, :].T * scale
            pt = tw.where(m.indices()[None, :] >= n.indices()[:, None], tw.exp(st - lse[b, h, m][None, :]), 0)
            dv_acc += pt.astype(q.dtype) @ do[b, h, m, :]
            dpt = v[b, h, n, :] @ do[b, h, m, :].T
            dst = pt * (dpt - delta[b, h, m][None, :])
            dk_acc += dst.astype(q.dtype) @ q[b, h, m, :]
        dk[b, h, n, :] = dk_acc * scale
        dv[b, h, n, :] = dv_acc


@tw.jit
def bwd_dq(
    q: tw.Tensor,
    k: tw.Tensor,
    v: tw.Tensor,
    do: tw.Tensor,
    lse: tw.Tensor,
    delta: tw.Tensor,
    dq: tw.Tensor,
    *,
    bm: int = 128,
    bn: int = 64,
) -> None:
    B, H, L, D = q.shape
    scale = D**-0.5
    for b, h, m in tw.parallel((B, H, L), (None, None, bm)):
        acc = tw.zeros((m, D))
        for n in tw.tiles(m.stop, bn):
            s = q[b, h, m, :] @ k[b, h, n, :].T * scale
            p = tw.where(m.indices()[:, None] >= n.indices(), tw.exp(s - lse[b, h, m][:, None]), 0)
            dp = do[b, h, m, :] @ v[b, h, n, :].T
            ds = p * (dp - delta[b, h, m][:, None])
            acc += ds.astype(q.dtype) @ k[b, h, n, :]
        dq[b, h, m, :] = acc * scale


@tw.jit
def bwd_fused(
    q: tw.Tensor,
    k: tw.Tensor,
    v: tw.Tensor,
    do: tw.Tensor,
    lse: tw.Tensor,
    delta: tw.Tensor,
    dq: tw.Tensor,
    dk: tw.Tensor,
    dv: tw.Tensor,
    *,
    bm: int = 64,
    bn: int = 128,
) -> None:
    """FlashAttention-2's form: five products, and dq by atomics."""
    B, H, L, D = q.shape
    scale = D**-0.5
    for b, h, n in tw.parallel((B, H, L), (None, None, bn)):
        dk_acc, dv_acc = tw.zeros((n, D)), tw.zeros((n, D))
        for m in tw.tiles(L, bm, start=n.start):
            s = q[b, h, m, :] @ k[b, h, n, :].T * scale
            p = tw.where(m.indices()[:, None] >= n.indices(), tw.exp(s - lse[b, h, m][:, None]), 0)
            dv_acc += p.astype(q.dtype).T @ do[b, h, m, :]
            dp = do[b, h, m, :] @ v[b, h, n, :].T
            ds = (p * (dp - delta[b, h, m][:, None]) * scale).astype(q.dtype)
            dk_acc += ds.T @ q[b, h, m, :]
            tw.atomic_add(dq[b, h, m, :], ds @ k[b, h, n, :])
        dk[b, h, n, :] = dk_acc
        dv[b, h, n, :] = dv_acc


def _exact(q: Tensor, k: Tensor, v: Tensor, do: Tensor, o: Tensor, lse: Tensor, *_: Tensor) -> Tensors:
    """From the same forward results, a head at a time so that the scores fit in memory."""
    B, H, L, D = q.shape
    dq, dk, dv = (q.new_empty(q.shape, dtype=torch.float64) for _ in "qkv")
    for at in itertools.product(range(B), range(H)):
        queries, keys, values, grad, out = (x[at].double() for x in (q, k, v, do, o))
        p = (queries @ keys.T * D**-0.5 - lse[at].reshape(L, 1).double()).exp().tril()
        ds = p * (grad @ values.T - (out * grad).sum(1, keepdim=True)) * D**-0.5
        dq[at], dk[at], dv[at] = ds @ keys, ds.T @ queries, p.T @ grad
    return dq, dk, dv


def draft(device: str, small: bool, *, fused: bool) -> Draft:
    B, H, L, D = (1, 2, 200, 64) if small else (4, 16, 4096, 128)

    def make_inputs() -> Tensors:
        q, k, v, do = (randn(device, B, H, L, D) for _ in range(4))
        if device != "cpu":
            made = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, True, False)
            return q, k, v, do, made[0], made[1], made[6], made[7]
        o, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True)
        return q, k, v, do, o, lse, torch.zeros(()), torch.zeros(())

    def ours(fill: Fill, *inputs: Tensor) -> Tensors:
        q, k, v, do, o, lse, _, _ = inputs
        lse, delta = lse.reshape(B, H, L), fill(q.new_empty(B, H, L, dtype=F32))
        dk, dv = fill(torch.empty_like(k)), fill(torch.empty_like(v))
        bwd_delta(o, do, delta)
        if fused:
            dq = torch.zeros_like(q, dtype=F32)
            bwd_fused(q, k, v, do, lse, delta, dq, dk, dv)
            return dq.to(q.dtype), dk, dv
        dq = fill(torch.empty_like(q))
        bwd_dkdv(q, k, v, do, lse, delta, dk, dv)
        bwd_dq(q, k, v, do, lse, delta, dq)
        return dq, dk, dv

    def peer(*inputs: Tensor) -> Tensors:
        q, k, v, do, o, lse, seed, offset = inputs
        if device != "cpu":
            backward = aten._scaled_dot_product_cudnn_attention_backward
            return tuple(backward(do, q, k, v, o, lse, seed, offset, None, None, None, L, L, 0.0, True))
        return tuple(
            aten._scaled_dot_product_flash_attention_for_cpu_backward(do, q, k, v, o, lse, 0.0, True)
        )

    return Draft(make_inputs, ours, peer, _exact, ROUNDED_OPERANDS, compile_peer=False)
