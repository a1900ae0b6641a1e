"""Causal linear attention with a decay for each head.

`out[i]` is the sum over j <= i of `decay ** (i - j) * (q[i] @ k[j]) * v[j]`. Inside a chunk that is two
GEMMs, as in attention. All earlier chunks are summed up in one matrix, the state, which the loop carries.
"""

import torch

import tilewright as tw
from tilewright.harness import Case, Input, Output, main, rounded


@tw.jit
def linear_attention(
    q: tw.Tensor, k: tw.Tensor, v: tw.Tensor, log_decay: tw.Tensor, out: tw.Tensor, *, chunk: int = 64
) -> None:
    (B, H, L, D), E = q.shape, v.shape[3]
    assert k.shape == q.shape and v.shape == out.shape == (B, H, L, E) and log_decay.shape == (H,)
    for b, h in tw.parallel((B, H)):
        rate, state = log_decay[h], tw.zeros((D, E))
        for c in tw.tiles(L, chunk):
            queries, keys, values = q[b, h, c, :], k[b, h, c, :], v[b, h, c, :]
            i = tw.arange(len(c))[:, None]
            scores = queries @ keys.T * tw.where(i >= i.T, tw.exp(rate * (i - i.T)), 0)
            earlier = queries @ state.astype(q.dtype) * tw.exp(rate * (i + 1))
            out[b, h, c, :] = earlier + scores.astype(v.dtype) @ values
            decayed = (keys * tw.exp(rate * (len(c) - 1 - i))).astype(k.dtype)
            state = state * tw.exp(rate * len(c)) + decayed.T @ values


def golden(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, log_decay: torch.Tensor) -> torch.Tensor:
    """By the definition, a head at a time."""
    places = torch.arange(q.shape[2], device=q.device)
    decays = ((rate * (places[:, None] - places)).exp().tril() for rate in log_decay)
    return torch.stack([(q[:, h] @ k[:, h].mT * decay) @ v[:, h] for h, decay in enumerate(decays)], 1)


def chunked(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, log_decay: torch.Tensor, chunk: int
) -> torch.Tensor:
    """All chunks at once, in batched products. One more product sums the states that come before each."""

    def decay(steps: torch.Tensor) -> torch.Tensor:
        return torch.where(steps >= 0, (log_decay.view(-1, 1, 1, 1) * steps).exp(), 0).to(q.dtype)

    q, k, v = (x.unflatten(2, (-1, chunk)) for x in (q, k, v))
    i, n = (torch.arange(size, device=q.device)[:, None] for size in (chunk, q.shape[2]))
    sums = (k * decay(chunk - 1 - i)).mT @ v
    states = (decay((n - 1 - n.T) * chunk)[:, 0] @ sums.flatten(3)).view(sums.shape)
    return ((q @ k.mT * decay(i - i.T)) @ v + q @ states * decay(i + 1)).flatten(2, 3)


def case(large: bool) -> Case:
    B, H, L, D = (8, 16, 4096, 128) if large else (2, 3, 200, 64)
    heads = Input((B, H, L, D), torch.bfloat16)
    log_decay = Input((H,), init=-torch.logspace(-3, -0.5, H))
    # The scores and the state are rounded to bfloat16 before their second products. Heads differ in scale.
    out = Output(heads.shape, heads.dtype, compare=rounded(noise=2**-5, axes=(2, 3)))
    baselines = {"eager": chunked, "compiled": torch.compile(chunked)} if large else {}
    return Case(
        linear_attention,
        {"q": heads, "k": heads, "v": heads, "log_decay": log_decay, "out": out},
        golden,
        peer={name: lambda *xs, call=call: call(*xs[:4], 128) for name, call in baselines.items()},
    )


if __name__ == "__main__":
    main(case)
