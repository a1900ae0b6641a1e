"""The low-bit GEMM on a CPU: `x` is rounded to bytes, and each vector lane sums one row of a strip.

What rounding leaves over is rounded in turn, and each such digit is one more row to multiply.
Two are enough, except beside an activation that is hundreds of times the others.
"""

from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.common.activations import silu
from tilewright.kernels.lowbit.binary import FIRST_HALF, MIN_IN_RANGE, RANGE, ROUNDER
from tilewright.kernels.lowbit.layout import CHUNK, STRIP, WORDS, Format, check_packed

DIGITS = 3  # each is worth 8 bits, and float32 has 24
EVEN_BITS = 0x55555555


class Rounded(NamedTuple):
    """Each is indexed by a tile of rows, a group of columns, and a digit of a row in that tile."""

    levels: tw.Tensor  # and the group's columns, in the order of its codes
    steps: tw.Tensor  # what a level times a code stands for
    offsets: tw.Tensor  # a weight is 2 * code - 1, or code - 1, so this comes off each sum


@tw.jit
def bytewise_product(
    x: tw.Tensor,
    codes: tw.Tensor,
    scales: tw.Tensor,
    gate_codes: tw.Tensor | None,
    gate_scales: tw.Tensor | None,
    norm: tw.Tensor | None,
    residual: tw.Tensor | None,
    out: tw.Tensor,
    eps: float,
    *,
    form: Format,
    rows: int = 1,
    exact: bool = False,
) -> None:
    """An iteration multiplies `rows` rows of `x` by one strip."""
    (M, K), N = x.shape, out.shape[1]
    assert out.shape[0] == M and M > 0 and K % form.group == 0
    check_packed(codes, scales, N, K, form)
    shape = (M + rows - 1) // rows, scales.shape[1], DIGITS * rows
    h = Rounded(
        tw.workspace((*shape, form.group), tw.int8),
        tw.workspace(shape, tw.float32),
        tw.workspace(shape, tw.float32),
    )
    is_coarse = tw.workspace((shape[0], rows), tw.int32)  # whether any chunk of a row needs the last digit
    for tile, row in tw.parallel((shape[0], rows), (None, None)):
        # The last row fills up the last tile.
        is_coarse[tile, row] = _round(x[min(tile * rows + row, M - 1)], norm, eps, h, tile, row, exact, form)
    matrices = [(codes, scales)]
    if gate_codes is not None and gate_scales is not None:
        matrices += [(gate_codes, gate_scales)]
    digits = DIGITS if exact else DIGITS - 1
    usual, last = [
        Rounded(*(each[:, :, lines] for each in h)) for lines in (slice(digits * rows), slice(-rows, None))
    ]
    for m, n in tw.parallel((M, N), (rows, STRIP)):
        tile, strip = m.start // rows, n.start // STRIP
        sums = [tw.zeros((digits * rows, STRIP)) for _ in matrices]
        for chunk in range(codes.shape[2] // WORDS):
            sums = _added(sums, usual, tile, matrices, strip, chunk, form)
        totals = [each.reshape(digits, rows, STRIP).sum(0) for each in sums]
        if not exact and is_coarse[tile].any():
            for chunk in range(codes.shape[2] // WORDS):
                if (last.steps[tile, chunk * (CHUNK // form.group)] != 0).any():
                    totals = _added(totals, last, tile, matrices, strip, chunk, form)
        result = totals[0] if gate_codes is None else totals[0] * silu(totals[1])
        out[m, n] = result[: len(m), : len(n)] + (
            0.0 if residual is None else residual[m, n].astype(tw.float32)
        )


@tw.inline
def _round(
    x: tw.Tensor,
    norm: tw.Tensor | None,
    eps: float,
    h: Rounded,
    tile: int,
    row: int,
    exact: bool,
    form: Format,
) -> bool:
    K, groups, spacing = x.shape[0], CHUNK // form.group, 3 - form.bits
    factor: tw.Tile | float = 1.0
    if norm is not None:
        squares = 0.0
        for k in tw.tiles(K, 8 * CHUNK):
            squares += (x[k].astype(tw.float32) * x[k].astype(tw.float32)).sum()
        factor = tw.rsqrt(squares / K + eps)
    is_coarse = False
    for k in tw.tiles(K, CHUNK):
        values = tw.zeros(CHUNK, tw.float32)
        values[: len(k)] = x[k].astype(tw.float32) * (1.0 if norm is None else norm[k].astype(tw.float32))
        in_range = tw.abs(values) >= tw.abs(values).max() * (1 / RANGE)
        needs_last = exact or in_range.astype(tw.int32).sum() < len(k) * MIN_IN_RANGE
        is_coarse = is_coarse or bool(needs_last)
        for digit in range(DIGITS):
            # Magnitudes are in the same order as their bits, NaN last.
            step = tw.abs(values).view(tw.uint32).max(keepdims=True).view(tw.float32) * (1 / 127) + 2.0**-126
            biased = values * tw.reciprocal(step) + ROUNDER
            levels = (biased - ROUNDER).reshape(groups, form.group)
            ordered = _in_code_order(biased.view(tw.int32).astype(tw.int8), form)
            line = digit * (h.steps.shape[2] // DIGITS) + row
            for part in tw.unroll(range(groups)):
                at = tile, k.start // form.group + part, line
                h.levels[at] = ordered[part]
                h.steps[at] = step[0] * factor * spacing if needs_last or digit < DIGITS - 1 else 0
                h.offsets[at] = levels[part].sum() / spacing
            values -= levels.reshape(CHUNK) * step
    return is_coarse


@tw.inline
def _in_code_order(levels: tw.Tile, form: Format) -> list[tw.Tile]:
    """For each group of a chunk, its levels in the order in which `_words` has their codes."""
    # Column `8 * i + 2 * word + h` is bit `i + 16 * h` of its word, and `packed_matmul` takes one bit from
    # each of a word's four bytes at a time. So the order is [word, bit of a byte, byte // 2, byte % 2].
    by_bit = levels.reshape(2, 8, WORDS, 2).transpose(2, 1, 3, 0)
    parts = [by_bit]
    if form.group < CHUNK:  # a group has every other byte, of two words at a time
        parts = [by_bit.reshape(2, 2, 16, 2)[..., half].transpose(0, 2, 1) for half in range(2)]
    if form.bits == 2:  # the codes at even bits come first
        parts = [part.reshape(-1, 4, 2, 4).transpose(2, 0, 1, 3) for part in parts]
    return [part.reshape(form.group) for part in parts]


@tw.inline
def _words(codes: tw.Tensor, chunk: int, part: int, form: Format) -> tw.Tile:
    """The codes of one group of a strip, as `tw.packed_matmul` takes them."""
    by_chunk = codes.reshape(form.bits, -1, WORDS, STRIP)
    planes: list[tw.Tile] = [by_chunk[p, chunk] for p in range(form.bits)]
    if form.group < CHUNK:
        # A group has every other byte, so two words make one.
        planes = [x[::2] >> 8 * part & FIRST_HALF | x[1::2] << 8 - 8 * part & ~FIRST_HALF for x in planes]
    if form.bits == 1:
        return planes[0]
    # The even bits of both planes side by side, and then the odd ones.
    odd = tw.arange(2).astype(tw.int32)[:, None, None]
    words: tw.Tile = (planes[0] >> odd & EVEN_BITS | planes[1] << 1 - odd & ~EVEN_BITS).reshape(-1, STRIP)
    return words


@tw.inline
def _added(
    sums: list[tw.Tile],
    h: Rounded,
    tile: int,
    matrices: list[tuple[tw.Tensor, tw.Tensor]],
    strip: int,
    chunk: int,
    form: Format,
) -> list[tw.Tile]:
    """Each matrix's `sums`, plus its dot products for one chunk of a strip."""

    def added(total: tw.Tile, codes: tw.Tensor, scales: tw.Tensor) -> tw.Tile:
        for part in tw.unroll(range(CHUNK // form.group)):
            group = chunk * (CHUNK // form.group) + part
            words = _words(codes[:, strip], chunk, part, form)
            dots = tw.packed_matmul(h.levels[tile, group], words, form.bits).astype(tw.float32)
            unscaled = (dots - h.offsets[tile, group, :, None]) * h.steps[tile, group, :, None]
            total += unscaled * scales[strip, group].astype(tw.float32)
        return total

    return [added(total, *matrix) for total, matrix in zip(sums, matrices, strict=True)]
