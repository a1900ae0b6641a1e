"""Causal attention in which each query sees only the last `window` keys, its own included.

The inner loop starts where the window does, so the work grows with the length and not with its square. The
mask is written for every step; on a GPU the compiler skips it in the steps where it hides nothing.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.harness import Case, Input, Output, main, rounded

LOWEST = -3e38  # from -inf, a query that has seen only hidden keys would compute inf - inf


@tw.jit
def sliding_window(
    q: tw.Tensor, k: tw.Tensor, v: tw.Tensor, window: int, out: tw.Tensor, *, bm: int = 128, bn: int = 128
) -> None:
    B, H, L, D = q.shape
    assert k.shape == v.shape == out.shape == q.shape and window > 0
    for b, h, m in tw.parallel((B, H, L), (None, None, bm)):
        row_max, row_sum, acc = tw.full((m, 1), LOWEST), tw.zeros((m, 1)), tw.zeros((m, D))
        for n in tw.tiles(m.stop, bn, start=max(m.start - window, 0)):
            scores = q[b, h, m, :] @ k[b, h, n, :].T * D**-0.5
            behind = m.indices()[:, None] - n.indices()
            scores = tw.where((behind >= 0) & (behind < window), scores, -tw.inf)
            new_max = tw.maximum(row_max, scores.max(1, keepdims=True))
            p, alpha = tw.exp(scores - new_max), tw.exp(row_max - new_max)
            row_max, row_sum = new_max, row_sum * alpha + p.sum(1, keepdims=True)
            acc = acc * alpha + p.astype(v.dtype) @ v[b, h, n, :]
        out[b, h, m, :] = acc * tw.reciprocal(row_sum)


def is_seen(query: torch.Tensor, key: torch.Tensor, window: int) -> torch.Tensor:
    return (query >= key) & (query - key < window)


def golden(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, window: int) -> torch.Tensor:
    places = torch.arange(q.shape[2], device=q.device)
    return F.scaled_dot_product_attention(q, k, v, is_seen(places[:, None], places, window))


def peers(length: int, window: int) -> dict[str, Callable[..., object]]:
    """Their masks are made once, off the clock."""
    from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

    @functools.cache
    def masks(device: torch.device) -> tuple[torch.Tensor, BlockMask]:
        places = torch.arange(length, device=device)
        blocks = create_block_mask(lambda b, h, i, j: is_seen(i, j, window), 1, 1, length, length, device)
        return is_seen(places[:, None], places, window), blocks

    flex = torch.compile(flex_attention)
    return {
        "eager masked": lambda q, k, v, *_: F.scaled_dot_product_attention(q, k, v, masks(q.device)[0]),
        "compiled flex": lambda q, k, v, *_: flex(q, k, v, block_mask=masks(q.device)[1]),
    }


def case(large: bool) -> Case:
    B, H, L, D, window = (4, 16, 4096, 128, 1024) if large else (1, 2, 600, 64, 300)
    heads = Input((B, H, L, D), torch.bfloat16)
    # The p are rounded to bfloat16 before they meet the values. Rows with few keys are larger.
    out = Output(heads.shape, heads.dtype, compare=rounded(noise=2**-6, axes=-1))
    return Case(
        sliding_window,
        {"q": heads, "k": heads, "v": heads, "window": window, "out": out},
        golden,
        constants={} if large else {"bn": 64},
        flops=4 * B * H * D * sum(min(i + 1, window) for i in range(L)),
        peer=peers(L, window) if large else None,
    )


if __name__ == "__main__":
    main(case)
