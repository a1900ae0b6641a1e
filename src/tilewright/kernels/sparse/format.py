"""Between a 2:4 sparse matrix and its packed form, which docs/sparse.md describes."""

import tilewright as tw

BLOCK_ROWS, BLOCK_K, LINE_WORDS = 16, 64, 32


@tw.inline
def _group(a: tw.Tensor, row: tw.Tile, group: tw.Tile) -> list[tw.Tile]:
    """The four elements of each group, with zeros past the matrix's edges."""
    M, K = a.shape
    columns = [4 * group + i for i in range(4)]
    return [
        tw.where((row < M) & (k < K), a[tw.minimum(row, M - 1), tw.minimum(k, K - 1)], 0) for k in columns
    ]


@tw.inline
def _kept(four: list[tw.Tile]) -> tuple[tw.Tile, tw.Tile]:
    """Two rising places that cover a group's non-zeros."""
    second = tw.where(four[3] != 0, 3, tw.where(four[2] != 0, 2, 1))
    later = tw.where((four[1] != 0) & (second > 1), 1, tw.where((four[2] != 0) & (second > 2), 2, 0))
    return tw.where(four[0] != 0, 0, later), second


@tw.jit
def pack(a: tw.Tensor, values: tw.Tensor, positions: tw.Tensor, crowded: tw.Tensor) -> None:
    """`crowded[0]` is lowered to the row-major number of the first group with more than two non-zeros."""
    M, groups = values.shape[0], values.shape[1] // 2
    for m, g in tw.parallel((M, groups), (16, 64)):
        row, group = m.indices()[:, None], g.indices()[None, :]
        four = _group(a, row, group)
        first, second = _kept(four)
        values[row, 2 * group] = tw.where(first == 0, four[0], tw.where(first == 1, four[1], four[2]))
        values[row, 2 * group + 1] = tw.where(second == 1, four[1], tw.where(second == 2, four[2], four[3]))
        counts = [(x != 0).astype(tw.int32) for x in four]
        is_crowded = counts[0] + counts[1] + counts[2] + counts[3] > 2
        earliest = tw.where(is_crowded, row * groups + group, M * groups).min()
        if earliest < M * groups:
            tw.atomic_min(crowded[0:1], earliest)
    for i, w in tw.parallel(positions.shape, (4, 64)):
        line, lane = w.indices()[None, :] // LINE_WORDS, w.indices()[None, :] % LINE_WORDS
        words = tw.zeros((i, w), tw.uint32)
        for code in range(8):
            if a.dtype.itemsize == 2:
                half, group = code // 4, lane % 4 * 4 + code % 4
            else:
                half, group = lane % 2, lane % 4 // 2 * 8 + code
            row = BLOCK_ROWS * i.indices()[:, None] + 8 * half + lane // 4
            first, second = _kept(_group(a, row, BLOCK_K // 4 * line + group))
            words |= ((first | second << 2) << 4 * code).astype(tw.uint32)
        positions[i, w] = words


@tw.jit
def unpack(values: tw.Tensor, positions: tw.Tensor, out: tw.Tensor) -> None:
    for m, k in tw.parallel(out.shape, (16, 128)):
        row, column = m.indices()[:, None], k.indices()[None, :]
        half, group = row % BLOCK_ROWS // 8, column % BLOCK_K // 4
        if values.dtype.itemsize == 2:
            member, code = group // 4, 4 * half + group % 4
        else:
            member, code = group // 8 * 2 + half, group % 8
        words = positions[row // BLOCK_ROWS, column // BLOCK_K * LINE_WORDS + row % 8 * 4 + member]
        places = tw.where(words == 0, 0x44444444, words).astype(tw.int64) >> 4 * code
        is_first, is_second = places & 3 == column % 4, places >> 2 & 3 == column % 4
        kept = values[row, column // 4 * 2 + tw.where(is_first, 0, 1)]
        out[m, k] = tw.where(is_first | is_second, kept, 0)
