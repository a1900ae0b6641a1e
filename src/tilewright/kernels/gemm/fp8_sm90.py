"""The FP8 GEMM for Hopper, in tiles of 128x256.

The tensor cores accumulate FP8 with few bits, so each step's partial sum is promoted to a float32
accumulator. That takes 128 registers of each thread, and an MMA of the whole tile would take as many again.
So the tile's halves are multiplied in turn. While one warpgroup promotes, the other has the tensor cores.
"""

from typing import Any, NamedTuple

import tilewright as tw
from tilewright.kernels.common.staging import staged
from tilewright.kernels.gemm.epilogue import Epilogue

BM, BN, STAGES = 128, 256, 4
_HALF, _BK = BN // 2, 128


class Fp8Pipeline(NamedTuple):
    """What a block keeps in shared memory."""

    a: tw.Tensor
    b: tw.Tensor  # stored as [N, K]
    ring: Any
    staging: tw.Tensor  # for the result, on its way out

    @tw.inline
    def fetch(self, a: tw.Tensor, b: tw.Tensor) -> int:
        """Fills the next stage, and gives its number. A cluster's blocks fetch the same `b` together."""
        s: int = self.ring.acquire()
        tw.copy_async(a, self.a[s], done=self.ring.full[s])
        tw.copy_async(b, self.b[s], done=self.ring.full[s], multicast=True)
        return s

    @tw.inline
    def multiply(self, K: int, scales: tw.Tensor | None = None) -> tuple[tw.Tile, tw.Tile]:
        """The sums of a tile's halves. `scales` has a factor for each stage, half and row."""
        first, second = tw.zeros((BM, _HALF)), tw.zeros((BM, _HALF))
        s = self.ring.wait()
        for k in tw.tiles(K, _BK):
            partial = tw.mma_async(self.a[s], self.b[s, :_HALF].T)
            factors = [1 if scales is None else scales[s, half, :, None].copy() for half in (0, 1)]
            tw.mma_wait()
            first += partial * factors[0]
            partial = tw.mma_async(self.a[s], self.b[s, _HALF:].T)
            if k.start + _BK < K:  # here the wait hides behind the MMA
                s = self.ring.wait()
            tw.mma_wait()
            self.ring.release()
            second += partial * factors[1]
        return first, second

    @tw.inline
    def store(self, sums: tuple[tw.Tile, tw.Tile], out: tw.Tensor, epilogue: Epilogue) -> None:
        width = self.staging.shape[2]
        for i in tw.unroll(range(BN // width)):
            half, start = divmod(i * width, _HALF)
            acc, columns = sums[half][:, start : start + width], slice(i * width, (i + 1) * width)
            subtile = epilogue.apply(acc, [], slice(None), columns)
            tw.copy_async(staged(subtile, self.staging, i), out[:, columns])


@tw.inline
def fp8_pipeline(a: tw.DType, b: tw.DType, result: tw.DType, subtile_bytes: int) -> Fp8Pipeline:
    return Fp8Pipeline(
        tw.shared((STAGES, BM, _BK), a),
        tw.shared((STAGES, BN, _BK), b),
        tw.ring(STAGES),
        tw.shared((2, BM, subtile_bytes // result.itemsize), result),
    )


@tw.jit
def halved_matmul(
    a: tw.Tensor,
    b: tw.Tensor,
    out: tw.Tensor,
    bias: tw.Tensor | None = None,
    residual: None = None,
    row_scale: tw.Tensor | None = None,
    column_scale: tw.Tensor | None = None,
    *,
    activation: str | None = None,
) -> None:
    *batch, M, K = a.shape
    N, tiles = b.shape[-1], (*[None] * len(batch), BM, BN)
    assert b.shape == (*batch, K, N) and out.shape == (*batch, M, N) and K > 0 and residual is None
    Epilogue(bias, residual, row_scale, column_scale).check(out)
    with tw.launch(tw.sm_count()):
        pipeline = fp8_pipeline(a.dtype, b.dtype, out.dtype, subtile_bytes=128)
        # Vectors in shared memory are zero past the edges, and so need no masks.
        sizes = (bias, BN), (row_scale, BM), (column_scale, BN)
        arrays = [None if x is None else tw.shared(size, tw.float32) for x, size in sizes]
        with tw.role("producer", warps=4, registers=40):
            for *i, m, n in tw.persistent(out.shape, tiles):
                for k in tw.tiles(K, _BK):
                    pipeline.fetch(a[*i, m, k], b[*i, k, n].T)
        with tw.role("consumer", warps=8, registers=232):
            for *i, m, n in tw.persistent(out.shape, tiles):
                # Asked for ahead of the MMAs, which hides their latency.
                given = (bias, n), (row_scale, m), (column_scale, n)
                loaded = [None if x is None else x[span].copy() for x, span in given]
                sums = pipeline.multiply(K)
                for array, vector in zip(arrays, loaded, strict=True):
                    if array is not None and vector is not None:
                        array[:] = vector
                epilogue = Epilogue(arrays[0], None, arrays[1], arrays[2], activation)
                pipeline.store(sums, out[*i, m, n], epilogue)
