"""What the kernels share: the norm and RoPE of a head, and a step of the online softmax."""

from typing import NamedTuple

import tilewright as tw


class Turn(NamedTuple):
    """What happens to a head of Q or K: an RMS norm, unless `eps` is None, and then RoPE.

    RoPE mixes each element with its partner, half a head away. The two factors include the norm's gains.
    """

    own: tw.Tile
    partner: tw.Tile
    eps: float | None

    @tw.inline
    def of(self, heads: tw.Tensor) -> tw.Tile:
        width = self.own.shape[0]
        x, swapped = heads[..., :width].astype(tw.float32), heads[..., _partners(width)].astype(tw.float32)
        turned: tw.Tile = x * self.own + swapped * self.partner
        if self.eps is not None:
            turned *= tw.rsqrt((x * x).sum(-1, keepdims=True) * (1 / width) + self.eps)
        return turned


@tw.inline
def turn_at(turns: tw.Tensor, place: int, gains: tw.Tensor | None, eps: float) -> Turn:
    pairs = turns[place, 0, :].copy().shape[0]
    column = tw.arange(2 * pairs)
    cos, sin = turns[place, 0, column % pairs], turns[place, 1, column % pairs]
    sin = tw.where(column < pairs, -sin, sin)
    if gains is None:
        return Turn(cos, sin, None)
    assert gains.shape == (2 * pairs,)
    return Turn(cos * gains[column], sin * gains[_partners(2 * pairs)], eps)


@tw.inline
def _partners(width: int) -> tw.Tile:
    return (tw.arange(width) + width // 2) % width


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
