"""The GEMM for many rows, on CUDA's tensor cores.

Only the left operand of Hopper's MMA can come from registers, so this computes the transpose: weights times
`h.T`. They reach shared memory packed, and are widened on their way to the tensor cores. While one warpgroup
does that, the others' MMAs run.
"""

from typing import Any, NamedTuple

import tilewright as tw
from tilewright.kernels.common.staging import staged
from tilewright.kernels.lowbit.layout import CHUNK, STRIP, WORDS, Format
from tilewright.kernels.lowbit.rows import Result
from tilewright.kernels.lowbit.widen import Packed, matrices_of

SUBTILE = 32  # rows of an epilogue subtile
_FEW_SUMS = 16384  # more need registers from the producer, which only Hopper can hand over
_BUDGETS = {2: (40, 232), 3: (32, 160)}


class Pipeline(NamedTuple):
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
    assert bm % min(bm, 2 * SUBTILE) == 0, "subtiles leave in pairs"
    matrices = matrices_of(codes, scales, gate_codes, gate_scales, N, K, form)
    result, grid = Result(out, factors, residual), ((parts, N, M), (None, bn, bm))
    # Where registers allow, the residual is read before the sums are made, which hides its latency.
    prefetches = residual is not None and parts == 1 and len(matrices) * bm * bn <= _FEW_SUMS
    budgets = _BUDGETS[groups] if (len(matrices) + prefetches) * bm * bn > _FEW_SUMS else (None, None)
    if parts > 1:
        partial = tw.workspace((parts, len(matrices), M, -(-N // 4) * 4))  # rows of whole 16-byte pieces
    with tw.launch(tw.sm_count() // cluster * cluster, cluster=cluster):
        pipe = Pipeline(
            tw.shared((stages, bm, bk), h.dtype),
            [_shared_weights(stages, bn // STRIP, bk, form) for _ in matrices],
            tw.ring(stages),
        )
        if parts == 1:
            height = min(bm // 2, SUBTILE)
            staging = tw.shared((2, height, bn), out.dtype)
        with tw.role("producer", warps=4, registers=budgets[0]):
            for part, n, m in tw.persistent(*grid):
                # Each MMA truncates its sums, which costs least while they are small.
                for term in reversed(range(terms)):
                    for k in tw.tiles(K, bk, start=part * bk, step=parts * bk):
                        _fetch(pipe, h[term, m, k], matrices, n.start // STRIP, k.start // bk, cluster > 1)
        with tw.role("consumer", warps=4 * groups, registers=budgets[1]):
            for part, n, m in tw.persistent(*grid):
                if parts == 1:
                    subtiles = [
                        result.part(m, n).part(slice(i, i + height), slice(None))
                        for i in range(0, bm, height)
                    ]
                    subtiles = [subtile.read() if prefetches else subtile for subtile in subtiles]
                sums = [tw.zeros((bn, bm)) for _ in matrices]
                for _ in range(terms * -((part * bk - K) // (parts * bk))):
                    sums = _multiply(pipe, sums, form, width)
                if parts == 1:
                    for i, subtile in tw.unroll(enumerate(subtiles)):
                        rows, columns = subtile.out.shape
                        accs = [x[:, i * height : i * height + height].T[:rows, :columns] for x in sums]
                        tw.copy_async(staged(subtile.of(accs), staging, i), subtile.out)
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
def _shared_weights(stages: int, strips: int, bk: int, form: Format) -> Packed:
    return Packed(
        tw.shared((stages, form.bits, strips, bk // CHUNK * WORDS * STRIP), tw.int32, swizzle=0),
        tw.shared((stages, strips, bk // form.group * STRIP), tw.float16, swizzle=0),
    )


@tw.inline
def _fetch(pipe: Pipeline, h: tw.Tensor, matrices: list[Packed], strip: int, step: int, shares: bool) -> None:
    s = pipe.ring.acquire()
    tw.copy_async(h, pipe.h[s], done=pipe.ring.full[s], multicast=shares)
    for matrix, buffers in zip(matrices, pipe.matrices, strict=True):
        planes = [(matrix.codes[p], buffers.codes[s, p]) for p in range(buffers.codes.shape[1])]
        for source, there in [*planes, (matrix.scales, buffers.scales[s])]:
            height, width = there.shape
            box = source[strip : strip + height, step * width : step * width + width]
            tw.copy_async(box, there, done=pipe.ring.full[s])


@tw.inline
def _multiply(pipe: Pipeline, sums: list[tw.Tile], form: Format, width: int) -> list[tw.Tile]:
    s = pipe.ring.wait()
    for j in tw.unroll(range(pipe.h.shape[2] // CHUNK)):
        chunks = [Packed(x.codes[s], x.scales[s]).chunk(j, form, pipe.h.dtype) for x in pipe.matrices]
        for k in tw.unroll(range(0, CHUNK, width)):
            rows = pipe.h[s, :, j * CHUNK + k : j * CHUNK + k + width]
            sums = [tw.mma_async(x.weights(k, width), rows.T, sums[i]) for i, x in enumerate(chunks)]
            tw.mma_wait((2 if width == 16 else 1) * len(sums))  # frees the registers of older weights
    tw.mma_wait()
    pipe.ring.release(s)
    return sums
