"""8-bit floats on Hopper, in tiles of 128x256.

The tensor cores add these with few bits, so each step's product is added to sums in float32. A tile's sums
take 128 registers of each thread, and a product of the whole tile would take as many again. So its two halves
are multiplied in turn. While one warpgroup adds, the other keeps the tensor cores busy.
"""

from typing import Any, NamedTuple

import tilewright as tw
from tilewright.kernels.gemm.epilogue import Epilogue

HEIGHT, WIDTH, STAGES = 128, 256, 4
_HALF, _DEPTH = WIDTH // 2, 128


class Halves(NamedTuple):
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
    def multiply(self, depth: int, scales: tw.Tensor | None = None) -> tuple[tw.Tile, tw.Tile]:
        """The sums of a tile's halves. `scales` has a factor for each stage, half and row."""
        first, second = tw.zeros((HEIGHT, _HALF)), tw.zeros((HEIGHT, _HALF))
        s = self.ring.wait()
        for k in tw.tiles(depth, _DEPTH):
            product = tw.mma_async(self.a[s], self.b[s, :_HALF].T)
            factors = [1 if scales is None else scales[s, half, :, None].copy() for half in (0, 1)]
            tw.mma_wait()
            first += product * factors[0]
            product = tw.mma_async(self.a[s], self.b[s, _HALF:].T)
            if k.start + _DEPTH < depth:  # here the wait hides behind the MMA
                s = self.ring.wait()
            tw.mma_wait()
            self.ring.release()
            second += product * factors[1]
        return first, second

    @tw.inline
    def store(self, sums: tuple[tw.Tile, tw.Tile], out: tw.Tensor, epilogue: Epilogue) -> None:
        """The result leaves in slabs, so that one is written while the other is copied out."""
        width = self.staging.shape[2]
        for i in tw.unroll(range(WIDTH // width)):
            half, start = divmod(i * width, _HALF)
            slab, columns = sums[half][:, start : start + width], slice(i * width, (i + 1) * width)
            slab = epilogue.apply(slab, [], slice(None), columns)
            tw.copy_wait(1)
            self.staging[i % 2] = slab
            tw.copy_async(self.staging[i % 2], out[:, columns])


@tw.inline
def declare_halves(a: tw.DType, b: tw.DType, result: tw.DType, slab_bytes: int) -> Halves:
    return Halves(
        tw.shared((STAGES, HEIGHT, _DEPTH), a),
        tw.shared((STAGES, WIDTH, _DEPTH), b),
        tw.ring(STAGES),
        tw.shared((2, HEIGHT, slab_bytes // result.itemsize), result),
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
    N, tiles = b.shape[-1], (*[None] * len(batch), HEIGHT, WIDTH)
    assert b.shape == (*batch, K, N) and out.shape == (*batch, M, N) and K > 0 and residual is None
    Epilogue(bias, residual, row_scale, column_scale).check(out)
    with tw.launch(tw.sm_count()):
        halves = declare_halves(a.dtype, b.dtype, out.dtype, slab_bytes=128)
        # Vectors in shared memory are zero past the edges, and so need no masks.
        sizes = (bias, WIDTH), (row_scale, HEIGHT), (column_scale, WIDTH)
        arrays = [None if x is None else tw.shared(size, tw.float32) for x, size in sizes]
        with tw.role("producer", warps=4, registers=40):
            for *i, m, n in tw.persistent(out.shape, tiles):
                for k in tw.tiles(K, _DEPTH):
                    halves.fetch(a[*i, m, k], b[*i, k, n].T)
        with tw.role("consumer", warps=8, registers=232):
            for *i, m, n in tw.persistent(out.shape, tiles):
                # Asked for ahead of the products, which hides their latency.
                given = (bias, n), (row_scale, m), (column_scale, n)
                loaded = [None if x is None else x[span].copy() for x, span in given]
                sums = halves.multiply(K)
                for array, vector in zip(arrays, loaded, strict=True):
                    if array is not None and vector is not None:
                        array[:] = vector
                halves.store(sums, out[*i, m, n], Epilogue(arrays[0], None, arrays[1], arrays[2], activation))
