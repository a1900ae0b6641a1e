"""What the kernels share: the norm and RoPE of a head, and the check of their operands."""

from typing import NamedTuple

import tilewright as tw


class NormRope(NamedTuple):
    """What happens to a head of Q or K: an RMS norm, unless `eps` is None, and then RoPE.

    RoPE mixes each element with its partner, half a head away. The two factors include the norm's weight.
    """

    own: tw.Tile
    partner: tw.Tile
    eps: float | None

    @tw.inline
    def apply(self, heads: tw.Tensor) -> tw.Tile:
        width = self.own.shape[0]
        x = heads[..., :width].astype(tw.float32)
        rotated: tw.Tile = x * self.own + _partners(heads, width) * self.partner
        if self.eps is not None:
            rotated *= tw.rsqrt((x * x).sum(-1, keepdims=True) * (1 / width) + self.eps)
        return rotated


@tw.inline
def norm_rope_at(cos_sin: tw.Tensor, pos: int, norm_weight: tw.Tensor | None, eps: float) -> NormRope:
    cos = (cos_sin[pos, 0, :] * tw.ones((2, 1))).reshape(-1)
    sin = (cos_sin[pos, 1, :] * (2 * tw.arange(2)[:, None] - 1)).reshape(-1)
    if norm_weight is None:
        return NormRope(cos, sin, None)
    assert norm_weight.shape == cos.shape
    return NormRope(cos * norm_weight[: cos.shape[0]], sin * _partners(norm_weight, cos.shape[0]), eps)


@tw.inline
def _partners(heads: tw.Tensor, width: int) -> tw.Tile:
    """The heads with their halves swapped."""
    leading = heads.shape[:-1]
    swapped: tw.Tile = (
        heads.reshape(*leading, 2, width // 2)[..., ::-1, :].astype(tw.float32).reshape(*leading, width)
    )
    return swapped


@tw.inline
def check(qkv: tw.Tensor, keys: tw.Tensor, values: tw.Tensor, cos_sin: tw.Tensor, out: tw.Tensor) -> None:
    (T, H, D), (G, S, _) = out.shape, keys.shape
    assert qkv.shape == (T, H + 2 * G, D) and keys.shape == values.shape == (G, S, D)
    assert cos_sin.shape == (S, 2, D // 2) and H % G == 0 and D % 2 == 0
