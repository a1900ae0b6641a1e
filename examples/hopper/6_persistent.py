"""Persistent blocks: one for each SM, walking many tiles in an order that suits the L2 cache.

The producer fetches the next tile while the consumers, here one role of eight warps, send this one out
through a staging array.
"""

import torch

import tilewright as tw
from tilewright.harness import Case, Input, Output, main, rounded


@tw.jit
def gemm(a: tw.Tensor, b: tw.Tensor, out: tw.Tensor) -> None:
    (M, K), N = a.shape, b.shape[1]
    assert b.shape[0] == K and out.shape == (M, N)
    with tw.launch(blocks=tw.sm_count()):
        sa, sb = tw.shared((4, 128, 64), a.dtype), tw.shared((4, 64, 256), b.dtype)
        staging, ring = tw.shared((2, 128, 64), out.dtype), tw.ring(4)
        with tw.role("producer", warps=4, registers=40):
            for m, n in tw.persistent((M, N), (128, 256)):
                for k in tw.tiles(K, 64):
                    s = ring.acquire()
                    tw.copy_async(a[m, k], sa[s], done=ring.full[s])
                    tw.copy_async(b[k, n], sb[s], done=ring.full[s])
        with tw.role("consumers", warps=8, registers=232):
            for m, n in tw.persistent((M, N), (128, 256)):
                acc = tw.zeros((m, n))
                for k in tw.tiles(K, 64):
                    s = ring.wait()
                    acc = tw.mma_async(sa[s], sb[s], acc)
                    tw.mma_wait(1)
                    if k.start > 0:
                        ring.release()
                tw.mma_wait()
                if K > 0:
                    ring.release()
                for i, columns in enumerate(tw.unroll(tw.tiles(256, 64))):
                    tw.copy_wait(1)  # the copy that last read this half of the staging array has done so
                    staging[i % 2] = acc[:, columns]
                    tw.copy_async(staging[i % 2], out[m, n][:, columns])


def case(large: bool) -> Case:
    M, N, K = (4096, 4096, 4096) if large else (300, 264, 328)
    a, b = Input((M, K), torch.bfloat16), Input((K, N), torch.bfloat16)
    specs = {"a": a, "b": b, "out": Output((M, N), torch.bfloat16, compare=rounded(3e-4))}
    return Case(gemm, specs, torch.mm, flops=2 * M * N * K, peer=lambda a, b, out: torch.mm(a, b, out=out))


if __name__ == "__main__":
    main(case)
