"""Packed weights as 16-bit floats, made two at a time in the registers where an MMA wants them."""

from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.lowbit.layout import CHUNK, STRIP, WORDS, Format

_BOTH = 0x00010001  # times a 16-bit pattern, that pattern in each half of a word
_SIGNS = 0x8000 * _BOTH
_EVEN_BITS = 0x5555 * _BOTH


class Chunk(NamedTuple):
    """One chunk of some strips: for each plane [row, 1, word], and for each group [row, 1]."""

    planes: list[tw.Tile]
    scales: list[tw.Tile]

    @tw.inline
    def weights(self, start: int, width: int) -> tw.Tile:
        """Columns `start` to `start + width`, which lie in one group.

        Converting integers to floats is slow, so the floats' bits are put together, two to a 32-bit word.
        """
        scale = self.scales[start * len(self.scales) // CHUNK]
        pair = tw.arange(start // 8, (start + width) // 8, dtype=tw.uint32)[:, None]
        if len(self.planes) == 1:
            # A weight is -scale or +scale: the code, shifted to the sign bit, flips the sign of -scale.
            negated = (scale.view(tw.uint16).astype(tw.uint32) * _BOTH ^ _SIGNS)[:, None]
            return _halves(negated ^ (self.planes[0] << 15 - pair & _SIGNS), scale.dtype)
        # Each code's two bits go side by side: the even pairs in one word, and the odd in another.
        low, high = self.planes
        even = low & _EVEN_BITS | (high & _EVEN_BITS) << 1
        odd = low >> 1 & _EVEN_BITS | high & _EVEN_BITS << 1
        # A code is left where it lies in a mantissa, under the exponent that makes its low bit worth 1. That
        # float is 2**e + code, and subtracting 2**e + 1 leaves the level. One shift serves several pairs.
        mantissa_bits, bias = (10, 15) if scale.dtype == tw.float16 else (7, 127)
        place = pair // 2 % (mantissa_bits // 2) * 2
        ones = (2 * bias + 1 << mantissa_bits) * _BOTH
        source = tw.where(pair % 2 == 0, even, odd) >> pair // 2 * 2 - place | ones
        power = (bias + mantissa_bits - place << mantissa_bits) * _BOTH
        zero = tw.broadcast_to(power | _BOTH << place, (1, width // 8, WORDS))
        codes = _halves(source & (power | 3 * _BOTH << place), scale.dtype)
        weights: tw.Tile = (codes - _halves(zero, scale.dtype)) * scale
        return weights


class Packed(NamedTuple):
    """Strips of a matrix, each as one row: `codes` is [plane, strip, :] and `scales` [strip, :]."""

    codes: tw.Tensor
    scales: tw.Tensor

    @tw.inline
    def chunk(self, index: int, form: Format, dtype: tw.DType) -> Chunk:
        groups, size = CHUNK // form.group, WORDS * STRIP
        words = self.codes[:, :, index * size : index * size + size].reshape(form.bits, -1, WORDS, STRIP)
        starts = [(index * groups + g) * STRIP for g in range(groups)]
        return Chunk(
            [words[p].transpose(0, 2, 1).view(tw.uint32).reshape(-1, 1, WORDS) for p in range(form.bits)],
            [self.scales[:, at : at + STRIP].astype(dtype).reshape(-1, 1) for at in starts],
        )


@tw.inline
def matrices_of(
    codes: tw.Tensor,
    scales: tw.Tensor,
    gate_codes: tw.Tensor | None,
    gate_scales: tw.Tensor | None,
    rows: int,
    columns: int,
    form: Format,
) -> list[Packed]:
    """The weights and, if there is one, the gate."""
    gates = [] if gate_codes is None or gate_scales is None else [Packed(gate_codes, gate_scales)]
    matrices, strips, chunks = [Packed(codes, scales), *gates], -(-rows // STRIP), -(-columns // CHUNK)
    for matrix in matrices:
        assert matrix.codes.shape == (form.bits, strips, chunks * WORDS * STRIP)
        assert matrix.scales.shape == (strips, chunks * CHUNK // form.group * STRIP)
    return matrices


@tw.inline
def _halves(pairs: tw.Tile, dtype: tw.DType) -> tw.Tile:
    both = pairs[..., None] >> 16 * tw.arange(2, dtype=tw.uint32)
    halves: tw.Tile = both.astype(tw.uint16).view(dtype).reshape(pairs.shape[0], -1)
    return halves
