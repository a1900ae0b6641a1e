"""A vector times a low-bit matrix, without unpacking a weight.

The vector is rounded to int16 and cut into its 16 bit planes. Two binary MMAs then count, for a chunk of a
strip, the bits that each row shares with each plane. Warps take different chunks, and each rounds its own.
Eight bits would not do: one large activation, which real models have, would erase the rest of its chunk.
"""

from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.lowbit.layout import CHUNK, STRIP, WORDS, Format

FIRST_HALF = 0x00FF00FF  # the bits of a word that belong to a chunk's first 64 columns
PAIRS = 4  # of planes in a byte; one thread holds both counts of a pair
MAX_LEVEL = 2**15 - 1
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
    scales: list[list[tw.Tile]]  # for each group of a chunk and each turn of the warps, [warp, strip, row]


@tw.inline
def in_chunks(x: tw.Tensor, chunks: int, padded: int) -> tw.Tile:
    """[chunk, column], padded with zeros to `padded` chunks."""
    values = x.reshape(chunks, CHUNK)[tw.minimum(tw.arange(padded), chunks - 1)].astype(tw.float32)
    return tw.where(tw.arange(padded)[:, None] < chunks, values, 0) if padded > chunks else values


@tw.inline
def rounded(values: tw.Tile) -> Vector:
    padded = values.shape[0]
    # A thread holds a pair from each half. Magnitudes are in the same order as their bits, NaN last, and a
    # warp finds the greatest integer at once.
    halves = tw.abs(values).reshape(padded, 2, CHUNK // 2)
    pairs = tw.maximum(halves[:, 0], halves[:, 1]).reshape(padded, 32, 2)
    by_thread = tw.maximum(pairs[..., 0], pairs[..., 1])
    greatest = by_thread.view(tw.uint32).max(1, keepdims=True).view(tw.float32)
    steps = tw.fma(greatest, 1 / MAX_LEVEL, 2.0**-126)
    levels = tw.fma(values, tw.reciprocal(steps, flush=True), ROUNDER).view(tw.int32)
    by_bit = levels.reshape(padded, 16, WORDS, 2).transpose(0, 2, 3, 1).reshape(padded, 1, WORDS, 32)
    return Vector(tw.bit_planes(by_bit, 16), steps.reshape(padded, 1, 1, 1))


@tw.inline
def partial_sums(x: Vector, weights: Weights, form: Format) -> tw.Tile:
    """[warp, row, pair]: what adds up to each row's dot product. Warps take the chunks in turn."""
    chunks, (warps, strips, _) = x.steps.shape[0], weights.scales[0][0].shape
    pair = tw.arange(PAIRS).astype(tw.int32)
    unit = x.steps * (1 << 2 * pair).astype(tw.float32)
    ratio = tw.where(pair == PAIRS - 1, -512, 512).astype(tw.int32)  # the last plane is the sign

    def dots(words: tw.Tile, planes: tw.Tile) -> tw.Tile:
        counts = tw.bit_matmul(words, planes).reshape(chunks, -1, 2, PAIRS, 2)
        low, high = counts[:, :, 0], counts[:, :, 1]
        weighted = low[..., 0] + 2 * low[..., 1] + 256 * high[..., 0] + ratio * high[..., 1]
        by_thread: tw.Tile = weighted.reshape(chunks, -1, 2, PAIRS)  # which holds two rows
        return by_thread

    sums = None
    for group, scales in enumerate(weights.scales):
        planes = x.planes if form.group == CHUNK else x.planes & (FIRST_HALF, ~FIRST_HALF)[group]
        by_bit = [dots(words.transpose(0, 1, 3, 2), planes) for words in weights.planes]
        coded = by_bit[0] if form.bits == 1 else by_bit[0] + 2 * by_bit[1]
        # A weight is 2 * code - 1, or code - 1, so the sum of all the levels comes off.
        ones = tw.full((chunks, 1, STRIP, WORDS), -1, tw.int32)
        offset = (dots(ones, planes)[:, :, :1].astype(tw.float32) * unit)[:, None]
        by_strip = coded.astype(tw.float32).reshape(chunks, strips, -1, 2, PAIRS)
        unscaled = tw.fma(by_strip, (unit * (3 - form.bits))[:, None], -offset).reshape(
            chunks, strips, STRIP, PAIRS
        )
        for turn, scale in enumerate(scales):
            term, factor = unscaled[turn * warps : (turn + 1) * warps], scale[..., None].astype(tw.float32)
            sums = term * factor if sums is None else tw.fma(term, factor, sums)
    assert sums is not None
    by_row: tw.Tile = sums.reshape(warps, strips * STRIP, PAIRS)
    return by_row
