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
        x = heads[..., :width].astype(tw.float32)
        turned: tw.Tile = x * self.own + _partners(heads, width) * self.partner
        if self.eps is not None:
            turned *= tw.rsqrt((x * x).sum(-1, keepdims=True) * (1 / width) + self.eps)
        return turned


@tw.inline
def turn_at(turns: tw.Tensor, place: int, gains: tw.Tensor | None, eps: float) -> Turn:
    cos = (turns[place, 0, :] * tw.ones((2, 1))).reshape(-1)
    sin = (turns[place, 1, :] * (2 * tw.arange(2)[:, None] - 1)).reshape(-1)
    if gains is None:
        return Turn(cos, sin, None)
    assert gains.shape == cos.shape
    return Turn(cos * gains[: cos.shape[0]], sin * _partners(gains, cos.shape[0]), eps)


@tw.inline
def _partners(heads: tw.Tensor, width: int) -> tw.Tile:
    """The heads with their halves swapped."""
    leading = heads.shape[:-1]
    swapped: tw.Tile = (
        heads.reshape(*leading, 2, width // 2)[..., ::-1, :].astype(tw.float32).reshape(*leading, width)
    )
    return swapped


@tw.inline
def softmax_step(top: tw.Tile, scores: tw.Tile, axis: int) -> tuple[tw.Tile, tw.Tile, tw.Tile]:
    """The greatest score so far, the weights of `scores` in base 2, and the factor for all earlier ones."""
    new_top = tw.maximum(top, scores.max(axis, keepdims=True))
    return new_top, tw.exp2(scores - new_top, flush=True), tw.exp2(top - new_top, flush=True)


@tw.inline
def check(qkv: tw.Tensor, keys: tw.Tensor, values: tw.Tensor, turns: tw.Tensor, out: tw.Tensor) -> None:
    (T, H, D), (G, S, _) = out.shape, keys.shape
    assert qkv.shape == (T, H + 2 * G, D) and keys.shape == values.shape == (G, S, D)
    assert turns.shape == (S, 2, D // 2) and H % G == 0 and D % 2 == 0
