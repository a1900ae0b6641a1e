"""The block-scaled GEMM for Hopper: `fp8_sm90.py`, with a producer that also carries the scales."""

from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.gemm.blockscale import BLOCK
from tilewright.kernels.gemm.epilogue import Epilogue
from tilewright.kernels.gemm.fp8_sm90 import BM, BN, STAGES, Fp8Pipeline, fp8_pipeline


class ScaledPipeline(NamedTuple):
    fp8: Fp8Pipeline
    scales: tw.Tensor  # for each half of the tile, each row's scale times the block's

    @tw.inline
    def fetch(
        self, a: tw.Tensor, b: tw.Tensor, a_scale: tw.Tensor, b_scale: tw.Tensor, n: tw.Span, K: int
    ) -> None:
        """The producer's work for one tile. Its threads carry the scales, which spares the consumers."""
        columns = [min(n.start // BLOCK + half, b_scale.shape[0] - 1) for half in (0, 1)]
        for j, k in enumerate(tw.tiles(K, BLOCK)):
            rows, blocks = a_scale[:, j].copy(), [b_scale[column, j] for column in columns]
            s = self.fp8.fetch(a[:, k], b[n, k])
            self.scales[s, 0], self.scales[s, 1] = rows * blocks[0], rows * blocks[1]
            self.fp8.ring.full[s].arrive()

    @tw.inline
    def multiply(self, K: int, out: tw.Tensor) -> None:
        """The consumer's work for one tile."""
        self.fp8.store(self.fp8.multiply(K, self.scales), out, Epilogue())


@tw.inline
def scaled_pipeline(result: tw.DType) -> ScaledPipeline:
    fp8 = fp8_pipeline(tw.float8_e4m3fn, tw.float8_e4m3fn, result, subtile_bytes=64)
    return ScaledPipeline(fp8, tw.shared((STAGES, 2, BM), tw.float32))


@tw.jit
def blockscale_matmul_hopper(
    a: tw.Tensor, b: tw.Tensor, a_scale: tw.Tensor, b_scale: tw.Tensor, out: tw.Tensor
) -> None:
    (M, K), N = a.shape, b.shape[0]
    assert b.shape[1] == K > 0 and out.shape == (M, N)
    assert a_scale.shape == (M, -(-K // BLOCK)) and b_scale.shape == (-(-N // BLOCK), -(-K // BLOCK))
    with tw.launch(blocks=tw.sm_count() // 2 * 2, cluster=2):
        pipeline = scaled_pipeline(out.dtype)
        with tw.role("producer", warps=4, registers=40):
            for m, n in tw.persistent((M, N), (BM, BN)):
                pipeline.fetch(a[m], b, a_scale[m], b_scale, n, K)
        with tw.role("consumer", warps=8, registers=232):
            for m, n in tw.persistent((M, N), (BM, BN)):
                pipeline.multiply(K, out[m, n])
