"""`out = a @ b` on the sparse tensor cores, from the kept values of a 2:4 sparse `a` and their positions."""

from typing import Any, NamedTuple

import tilewright as tw
from tilewright.kernels.common.staging import staged
from tilewright.kernels.sparse.format import BLOCK_ROWS


class SparsePipeline(NamedTuple):
    """A ring of operands in shared memory."""

    values: tw.Tensor
    positions: tw.Tensor
    b: tw.Tensor
    ring: Any

    @tw.inline
    def fetch(self, values: tw.Tensor, positions: tw.Tensor, b: tw.Tensor, row: int, k: int) -> None:
        """Fills the next stage with the step that starts at `k`. A cluster's blocks share the fetch of b."""
        _, bm, half = self.values.shape
        s, kept, line = self.ring.acquire(), slice(k // 2, k // 2 + half), row // BLOCK_ROWS
        tw.copy_async(
            positions[line : line + bm // BLOCK_ROWS, kept], self.positions[s], done=self.ring.full[s]
        )
        tw.copy_async(values[row : row + bm, kept], self.values[s], done=self.ring.full[s])
        tw.copy_async(b[k : k + 2 * half], self.b[s], done=self.ring.full[s], multicast=True)

    @tw.inline
    def multiply(self, first: int, rows: int, acc: tw.Tile | None) -> tw.Tile:
        """Starts the MMA of some rows of the next stage."""
        s, lines = self.ring.wait(), slice(first // BLOCK_ROWS, (first + rows) // BLOCK_ROWS)
        kept = self.values[s, first : first + rows]
        return tw.mma_async(kept, self.b[s], acc, positions=self.positions[s, lines])


@tw.inline
def _pipeline(count: int, tile: tuple[int, int, int], dtype: Any) -> SparsePipeline:
    bm, bn, bk = tile
    values, b = tw.shared((count, bm, bk // 2), dtype), tw.shared((count, bk, bn), dtype)
    positions = tw.shared((count, bm // BLOCK_ROWS, bk // 2), tw.uint32)
    return SparsePipeline(values, positions, b, tw.ring(count, fills=3))


@tw.inline
def _check(values: tw.Tensor, positions: tw.Tensor, b: tw.Tensor, out: tw.Tensor) -> None:
    (M, N), K = out.shape, b.shape[0]
    assert b.shape[1] == N and values.shape == (M, (K + 63) // 64 * 32)
    assert positions.shape == ((M + BLOCK_ROWS - 1) // BLOCK_ROWS, values.shape[1])


@tw.jit
def sparse_matmul_hopper(
    values: tw.Tensor,
    positions: tw.Tensor,
    b: tw.Tensor,
    out: tw.Tensor,
    *,
    tile: tuple[int, int, int] = (128, 256, 64),
    stages: int = 5,
    steps: int = 1,
    cluster: int = 2,
) -> None:
    """One role fetches, and up to two multiply half of the rows each, `steps` stages at a time."""
    _check(values, positions, b, out)
    (bm, bn, bk), K = tile, b.shape[0]
    groups = min(bm // 64, 2)
    rows, subtile = bm // groups, min(128 // out.dtype.itemsize, bn)
    whole = bn // subtile * subtile
    budget = 240 if b.dtype.itemsize == 1 and bn > 192 else 232  # the producer gets what is left
    with tw.launch(blocks=tw.sm_count() // cluster * cluster, cluster=cluster):
        pipeline, staging = _pipeline(stages, tile, b.dtype), tw.shared((groups, rows, subtile), out.dtype)
        rest = tw.shared((groups, rows, bn - whole), out.dtype) if bn > whole else staging
        with tw.role("producer", warps=4, registers=504 - 2 * budget):
            for m, n in tw.persistent(out.shape, (bm, bn)):
                for k in range(0, K, steps * bk):
                    for step in range(steps):
                        pipeline.fetch(values, positions, b[:, n], m.start, k + step * bk)
        for g in tw.unroll(range(groups)):
            with tw.role(f"consumer {g}", warps=4, registers=budget):
                for m, n in tw.persistent(out.shape, (bm, bn)):
                    acc = tw.zeros((rows, bn))
                    for _ in range(0, K, steps * bk):
                        # The tensor cores accumulate FP8 with few bits, so those sums are kept short.
                        sums = pipeline.multiply(g * rows, rows, None if b.dtype.itemsize == 1 else acc)
                        for _ in tw.unroll(range(1, steps)):
                            sums = pipeline.multiply(g * rows, rows, sums)
                            tw.mma_wait(1)
                            pipeline.ring.release()
                        # While this group waits, the other keeps the tensor cores busy.
                        tw.mma_wait()
                        pipeline.ring.release()
                        acc = acc + sums if b.dtype.itemsize == 1 else sums
                    row = m.start + g * rows
                    for j in tw.unroll(range(0, whole, subtile)):
                        left, buffer = n.start + j, staged(acc[:, j : j + subtile], staging[g, None], 0)
                        tw.copy_async(buffer, out[row : row + rows, left : left + subtile])
                    if bn > whole:  # this has a buffer of its own, which the waits above have freed
                        left = n.start + whole
                        rest[g] = acc[:, whole:]
                        tw.copy_async(rest[g], out[row : row + rows, left : left + (bn - whole)])


@tw.jit
def sparse_matmul_ampere(
    values: tw.Tensor,
    positions: tw.Tensor,
    b: tw.Tensor,
    out: tw.Tensor,
    *,
    tile: tuple[int, int, int] = (256, 64, 64),
    stages: int = 3,
) -> None:
    """Without TMA or register budgets, the warps that multiply also fetch, some steps ahead."""
    _check(values, positions, b, out)
    (M, N), K, (bm, bn, bk) = out.shape, b.shape[0], tile
    with tw.launch(blocks=((M + bm - 1) // bm) * ((N + bn - 1) // bn)):
        pipeline, lead = _pipeline(stages, tile, b.dtype), (stages - 1) * bk
        for m, n in tw.persistent((M, N), (bm, bn)):
            for k in range(0, min(lead, K), bk):
                pipeline.fetch(values, positions, b[:, n], m.start, k)
            acc = tw.zeros((m, n))
            for k in range(0, K, bk):
                acc = pipeline.multiply(0, bm, acc)
                tw.mma_wait()
                pipeline.ring.release()
                if k + lead < K:
                    pipeline.fetch(values, positions, b[:, n], m.start, k + lead)
            out[m, n] = acc
