"""A vector times a low-bit matrix, without unpacking a weight.

The vector is rounded to int8 and cut into its 8 bit planes. One binary MMA then counts, for a chunk of a
strip, the bits that each row shares with each plane. Warps take different chunks, and each rounds its own.
"""

from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.lowbit.layout import CHUNK, STRIP, WORDS, Format

FIRST_HALF = 0x00FF00FF  # the bits of a word that belong to a chunk's first 64 columns
PAIRS = 4  # of planes; one thread holds both counts of a pair
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float32's low bits


class Overlap(NamedTuple):
    """The options of `tw.start_early`."""

    registers: int | None = None
    shared_bytes: int | None = None

    @tw.inline
    def start(self, *weights: tw.Tensor | None) -> None:
        tw.start_early(*weights, registers=self.registers, shared_bytes=self.shared_bytes)


ANYHOW = Overlap()


class Vector(NamedTuple):
    planes: tw.Tile  # [chunk, 1, word, plane]
    steps: tw.Tile  # [chunk, 1, 1, 1]: what a level of 1 stands for


class Weights(NamedTuple):
    planes: list[tw.Tile]  # for each bit of a code, [chunk, strip, word, row]
    scales: list[tw.Tile]  # for each group of a chunk, [chunk, strip, row]


@tw.inline
def in_chunks(x: tw.Tensor, chunks: int, room: int) -> tw.Tile:
    """[chunk, column], padded with zeros to `room` chunks."""
    values = x.reshape(chunks, CHUNK)[tw.minimum(tw.arange(room), chunks - 1)].astype(tw.float32)
    return tw.where(tw.arange(room)[:, None] < chunks, values, 0) if room > chunks else values


@tw.inline
def rounded(values: tw.Tile) -> Vector:
    room = values.shape[0]
    # Magnitudes are in the same order as their bits, NaN last, and a warp finds the greatest integer at once.
    greatest = tw.abs(values).view(tw.uint32).max(1, keepdims=True).view(tw.float32)
    steps = greatest * (1 / 127) + 2.0**-126
    levels = (values * tw.reciprocal(steps) + ROUNDER).view(tw.int32)
    by_bit = levels.reshape(room, 16, WORDS, 2).transpose(0, 2, 3, 1).reshape(room, 1, WORDS, 32)
    return Vector(tw.bit_planes(by_bit), steps.reshape(room, 1, 1, 1))


@tw.inline
def terms_of(x: Vector, weights: Weights, form: Format) -> tw.Tile:
    """[chunk, row, pair]: what adds up to each row's product."""
    chunks, strips = weights.scales[0].shape[:2]
    pair = tw.arange(PAIRS).astype(tw.int32)
    unit = x.steps * (1 << 2 * pair).astype(tw.float32)
    ratio = tw.where(pair == PAIRS - 1, -2, 2).astype(tw.int32)  # the last plane is the sign

    def dots(words: tw.Tile, planes: tw.Tile) -> tw.Tile:
        counts = tw.bit_matmul(words, planes).reshape(chunks, -1, STRIP * PAIRS, 2)
        low, high = [counts[..., i].reshape(chunks, -1, STRIP, PAIRS) for i in range(2)]
        both: tw.Tile = low + high * ratio
        return both

    terms = []
    for group, scales in enumerate(weights.scales):
        planes = x.planes if form.group == CHUNK else x.planes & (FIRST_HALF, ~FIRST_HALF)[group]
        sums = [dots(words.transpose(0, 1, 3, 2), planes) for words in weights.planes]
        coded = sums[0] if form.bits == 1 else sums[0] + 2 * sums[1]
        # A weight is 2 * code - 1, or code - 1, so the sum of all the levels comes off.
        offset = dots(tw.full((chunks, 1, STRIP, WORDS), -1, tw.int32), planes).astype(tw.float32) * unit
        unscaled = coded.astype(tw.float32) * (unit * (3 - form.bits)) - offset
        terms += [unscaled * scales.copy()[..., None].astype(tw.float32)]
    total = terms[0] if form.group == CHUNK else terms[0] + terms[1]
    by_row: tw.Tile = total.reshape(chunks, strips * STRIP, PAIRS)
    return by_row
