"""A linear recurrence with a gate that depends on the input, as in Mamba and minGRU.

`h[t] = gate[t] * h[t - 1] + x[t]` looks sequential. But a step is the function `h -> gate * h + x`, and two
such functions compose into another, so `tw.scan` can take the steps of a chunk in parallel. The loop carries
the state from one chunk to the next.
"""

import torch

import tilewright as tw
from tilewright.harness import Case, Input, Output, main

Step = tuple[tw.Tile, tw.Tile]  # a gate, and what is added after it


@tw.inline
def compose(earlier: Step, later: Step) -> Step:
    return earlier[0] * later[0], tw.fma(earlier[1], later[0], later[1])


@tw.jit
def selective_scan(logits: tw.Tensor, x: tw.Tensor, out: tw.Tensor, *, chunk: int = 64, bd: int = 64) -> None:
    B, L, D = x.shape
    assert logits.shape == out.shape == x.shape
    for b, d in tw.parallel((B, D), (None, bd)):
        state = tw.zeros(d)
        for t in tw.tiles(L, chunk):
            gates, sums = tw.scan(compose, (tw.sigmoid(logits[b, t, d]), x[b, t, d]), 0)
            h = gates * state + sums
            out[b, t, d], state = h, h[-1]


def golden(logits: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """By the definition, a token at a time."""
    states = [x[:, 0]]
    for t in range(1, x.shape[1]):
        states.append(logits[:, t].sigmoid() * states[-1] + x[:, t])
    return torch.stack(states, 1)


def case(large: bool) -> Case:
    tokens = Input((16, 1024, 4096) if large else (2, 200, 72))
    return Case(selective_scan, {"logits": tokens, "x": tokens, "out": Output(tokens.shape)}, golden)


if __name__ == "__main__":
    main(case)
