"""The product with many rows, on CUDA's tensor cores.

Only the left operand of Hopper's MMA can come from registers, so this computes the transpose: weights times
`h.T`. They reach shared memory packed, and are widened on their way to the tensor cores. While one warpgroup
does that, the others' MMAs run.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.kernels.lowbit.layout import CHUNK, STRIP, WORDS, Format
from tilewright.kernels.lowbit.rows import Result
from tilewright.kernels.lowbit.widen import Packed, matrices_of

SLAB = 32  # rows of the result that leave together
_FEW_SUMS = 16384  # more need registers from the producer, which only Hopper can hand over
_BUDGETS = {2: (40, 232), 3: (32, 160)}


class Stages(NamedTuple):
    h: tw.Tensor
    matrices: list[Packed]
    ring: Any


@tw.jit
def mma_product(
    h: tw.Tensor,
    codes: tw.Tensor,
    scales: tw.Tensor,
    gate_codes: tw.Tensor | None,
    gate_scales: tw.Tensor | None,
    factors: tw.Tensor | None,
    residual: tw.Tensor | None,
    out: tw.Tensor,
    *,
    form: Format,
    tile: tuple[int, int, int] = (128, 128, 128),
    groups: int = 2,
    stages: int = 4,
    parts: int = 1,
    width: int = 16,
    cluster: int = 1,
) -> None:
    """`h` and `factors` are as `narrow_rows` makes them. `tile` is along M, N and K.

    `groups` warpgroups share a tile, and widen `width` columns at a time. `parts` blocks take turns along K,
    and a second pass adds their sums in order, so results repeat.
    `cluster` neighbours along N fetch `h` together.
    """
    (terms, M, K), N, (bm, bn, bk) = h.shape, out.shape[1], tile
    assert out.shape[0] == M and K > 0 and bk % CHUNK == 0 and form.group % width == 0
    assert bm % min(bm, 2 * SLAB) == 0, "slabs leave in pairs"
    matrices = matrices_of(codes, scales, gate_codes, gate_scales, N, K, form)
    result, grid = Result(out, factors, residual), ((parts, N, M), (None, bn, bm))
    # Where registers allow, the residual is read before the sums are made, which hides its latency.
    is_early = residual is not None and parts == 1 and len(matrices) * bm * bn <= _FEW_SUMS
    budgets = _BUDGETS[groups] if (len(matrices) + is_early) * bm * bn > _FEW_SUMS else (None, None)
    if parts > 1:
        partial = tw.workspace((parts, len(matrices), M, -(-N // 4) * 4))  # rows of whole 16-byte pieces
    with tw.launch(tw.sm_count() // cluster * cluster, cluster=cluster):
        held = Stages(
            tw.shared((stages, bm, bk), h.dtype),
            [_room(stages, bn // STRIP, bk, form) for _ in matrices],
            tw.ring(stages),
        )
        if parts == 1:
            height = min(bm // 2, SLAB)
            staging = tw.shared((2, height, bn), out.dtype)
        with tw.role("producer", warps=4, registers=budgets[0]):
            for part, n, m in tw.persistent(*grid):
                # Each MMA truncates its sums, which costs least while they are small.
                for term in reversed(range(terms)):
                    for k in tw.tiles(K, bk, start=part * bk, step=parts * bk):
                        _fetch(held, h[term, m, k], matrices, n.start // STRIP, k.start // bk, cluster > 1)
        with tw.role("consumer", warps=4 * groups, registers=budgets[1]):
            for part, n, m in tw.persistent(*grid):
                if parts == 1:
                    slabs = [
                        result.part(m, n).part(slice(i, i + height), slice(None))
                        for i in range(0, bm, height)
                    ]
                    slabs = [slab.read() if is_early else slab for slab in slabs]
                sums = [tw.zeros((bn, bm)) for _ in matrices]
                for _ in range(terms * -((part * bk - K) // (parts * bk))):
                    sums = _multiply(held, sums, form, width)
                if parts == 1:
                    _store(sums, slabs, staging)
                else:
                    for i in tw.unroll(range(len(sums))):
                        partial[part, i, m, n] = sums[i].T[: len(m), : len(n)]
    if parts > 1:
        for m, n in tw.parallel((M, N), (1, 512)):
            totals = [tw.zeros((m, n)) for _ in matrices]
            for part in tw.unroll(range(parts)):
                totals = [total + partial[part, i, m, n] for i, total in enumerate(totals)]
            out[m, n] = result.part(m, n).of(totals)


@tw.inline
def _room(stages: int, strips: int, depth: int, form: Format) -> Packed:
    return Packed(
        tw.shared((stages, form.bits, strips, depth // CHUNK * WORDS * STRIP), tw.int32, swizzle=0),
        tw.shared((stages, strips, depth // form.group * STRIP), tw.float16, swizzle=0),
    )


@tw.inline
def _fetch(held: Stages, h: tw.Tensor, matrices: list[Packed], strip: int, step: int, shares: bool) -> None:
    s = held.ring.acquire()
    tw.copy_async(h, held.h[s], done=held.ring.full[s], multicast=shares)
    for matrix, room in zip(matrices, held.matrices, strict=True):
        planes = [(matrix.codes[p], room.codes[s, p]) for p in range(room.codes.shape[1])]
        for source, there in [*planes, (matrix.scales, room.scales[s])]:
            height, width = there.shape
            box = source[strip : strip + height, step * width : step * width + width]
            tw.copy_async(box, there, done=held.ring.full[s])


@tw.inline
def _multiply(held: Stages, sums: list[tw.Tile], form: Format, width: int) -> list[tw.Tile]:
    s = held.ring.wait()
    for j in tw.unroll(range(held.h.shape[2] // CHUNK)):
        chunks = [Packed(x.codes[s], x.scales[s]).chunk(j, form, held.h.dtype) for x in held.matrices]
        for k in tw.unroll(range(0, CHUNK, width)):
            rows = held.h[s, :, j * CHUNK + k : j * CHUNK + k + width]
            sums = [tw.mma_async(x.weights(k, width), rows.T, sums[i]) for i, x in enumerate(chunks)]
            tw.mma_wait((2 if width == 16 else 1) * len(sums))  # frees the registers of older weights
    tw.mma_wait()
    held.ring.release(s)
    return sums


@tw.inline
def _store(sums: Sequence[tw.Tile], slabs: Sequence[Result], staging: tw.Tensor) -> None:
    """One slab is written while the one before it is copied out."""
    height = staging.shape[1]
    for i, slab in tw.unroll(enumerate(slabs)):
        rows, columns = slab.out.shape
        value = slab.of([x[:, i * height : i * height + height].T[:rows, :columns] for x in sums])
        tw.copy_wait(1)
        staging[i % 2] = value
        tw.copy_async(staging[i % 2], slab.out)
