"""The grouped block-scaled GEMM for Hopper: the dense kernel's roles, walking a table of tiles."""

import tilewright as tw
from tilewright.kernels.gemm.blockscale import BLOCK
from tilewright.kernels.gemm.blockscale.hopper import scaled_pipeline
from tilewright.kernels.gemm.fp8_sm90 import BM, BN
from tilewright.kernels.moe.tile_table import read_entry


@tw.jit
def grouped_blockscale_matmul_hopper(
    a: tw.Tensor,
    w: tw.Tensor,
    a_scale: tw.Tensor,
    w_scale: tw.Tensor,
    table: tw.Tensor,
    out: tw.Tensor,
) -> None:
    (M, K), (E, N, _) = a.shape, w.shape
    assert w.shape[2] == K > 0 and out.shape == (M, N)
    assert a_scale.shape == (M, -(-K // BLOCK)) and w_scale.shape == (E, -(-N // BLOCK), -(-K // BLOCK))
    with tw.launch(blocks=tw.sm_count()):
        pipeline = scaled_pipeline(out.dtype)
        with tw.role("producer", warps=4, registers=40):
            for t, n in tw.persistent((table.shape[0], N), (None, BN)):
                expert, start, stop = read_entry(table, t)
                if start < stop:
                    # TMA cannot stop where the expert does. The extra rows are never stored.
                    m = slice(start, start + BM)
                    pipeline.fetch(a[m], w[expert], a_scale[m], w_scale[expert], n, K)
        with tw.role("consumer", warps=8, registers=232):
            for t, n in tw.persistent((table.shape[0], N), (None, BN)):
                _, start, stop = read_entry(table, t)
                if start < stop:
                    pipeline.multiply(K, out[start:stop, n][:BM])
