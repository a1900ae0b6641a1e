"""What the kernels share: the norm and RoPE of a head, and a step of the online softmax."""

from typing import NamedTuple

import tilewright as tw

Halves = tuple[tw.Tile, tw.Tile]


class Turn(NamedTuple):
    """What happens to a head of Q or K: an RMS norm if there are `gains`, and then RoPE."""

    cos: tw.Tile
    sin: tw.Tile
    gains: Halves | None
    eps: float

    @tw.inline
    def of(self, heads: tw.Tensor) -> Halves:
        a, b = halves(heads, self.cos.shape[0])
        if self.gains is not None:
            factor = tw.rsqrt((a * a + b * b).sum(-1, keepdims=True) * (0.5 / self.cos.shape[0]) + self.eps)
            a, b = a * self.gains[0] * factor, b * self.gains[1] * factor
        return a * self.cos - b * self.sin, a * self.sin + b * self.cos


@tw.inline
def turn_at(turns: tw.Tensor, place: int, gains: tw.Tensor | None, eps: float) -> Turn:
    cos, sin = turns[place, 0, :].copy(), turns[place, 1, :].copy()
    assert gains is None or gains.shape == (2 * cos.shape[0],)
    return Turn(cos, sin, None if gains is None else halves(gains, cos.shape[0]), eps)


@tw.inline
def halves(heads: tw.Tensor, pairs: int) -> Halves:
    return heads[..., :pairs].astype(tw.float32), heads[..., pairs : 2 * pairs].astype(tw.float32)


@tw.inline
def put(heads: tw.Tensor, both: Halves) -> None:
    pairs = both[0].shape[-1]
    heads[..., :pairs], heads[..., pairs : 2 * pairs] = both


@tw.inline
def softmax_step(top: tw.Tile, scores: tw.Tile, axis: int) -> tuple[tw.Tile, tw.Tile, tw.Tile]:
    """The greatest score so far, the weights of `scores` in base 2, and the factor for all earlier ones."""
    new_top = tw.maximum(top, scores.max(axis, keepdims=True))
    return new_top, tw.exp2(scores - new_top), tw.exp2(top - new_top)


@tw.inline
def check(qkv: tw.Tensor, keys: tw.Tensor, values: tw.Tensor, turns: tw.Tensor, out: tw.Tensor) -> None:
    (T, H, D), (G, S, _) = out.shape, keys.shape
    assert qkv.shape == (T, H + 2 * G, D) and keys.shape == values.shape == (G, S, D)
    assert turns.shape == (S, 2, D // 2) and H % G == 0 and D % 2 == 0
