"""The GEMMs that the manual teaches with: two plain kernels, a fused one, and one scheduled by hand."""

import tilewright as tw


@tw.jit
def matmul_auto(a: tw.Tensor, b: tw.Tensor, out: tw.Tensor) -> None:
    """With any batch axes, and tiles that the compiler chooses for each call."""
    *batch, M, K = a.shape
    N = b.shape[-1]
    assert b.shape == (*batch, K, N) and out.shape == (*batch, M, N)
    for *i, m, n in tw.parallel(out.shape, (*[None] * len(batch), tw.auto, tw.auto)):
        acc = tw.zeros((m, n), tw.float32)
        for k in tw.tiles(K, tw.auto):
            acc += a[*i, m, k] @ b[*i, k, n]
        out[*i, m, n] = acc


@tw.jit
def matmul(a: tw.Tensor, b: tw.Tensor, out: tw.Tensor, *, bm: int = 128, bn: int = 256, bk: int = 64) -> None:
    M, K = a.shape
    N = b.shape[1]
    assert b.shape[0] == K and out.shape == (M, N)
    for m, n in tw.parallel((M, N), (bm, bn)):
        acc = tw.zeros((m, n), tw.float32)
        for k in tw.tiles(K, bk):
            acc += a[m, k] @ b[k, n]
        out[m, n] = acc


@tw.jit
def matmul_bias_relu_residual(
    a: tw.Tensor, b: tw.Tensor, bias: tw.Tensor, residual: tw.Tensor, out: tw.Tensor
) -> None:
    """`out = relu(a @ b + bias) + residual`. The scheduler treats it as it does the plain GEMM."""
    M, K = a.shape
    N = b.shape[1]
    assert b.shape[0] == K and bias.shape == (N,) and residual.shape == out.shape == (M, N)
    for m, n in tw.parallel((M, N), (128, 256)):
        acc = tw.zeros((m, n), tw.float32)
        for k in tw.tiles(K, 64):
            acc += a[m, k] @ b[k, n]
        out[m, n] = tw.maximum(acc + bias[n], 0) + residual[m, n]


@tw.jit
def matmul_explicit(a: tw.Tensor, b: tw.Tensor, out: tw.Tensor, *, stages: int = 4, cluster: int = 2) -> None:
    """`out = a @ b` for Hopper: one role fetches tiles into a ring, and another multiplies them."""
    M, K = a.shape
    N = b.shape[1]
    assert b.shape[0] == K and out.shape == (M, N)
    with tw.launch(blocks=tw.sm_count() // cluster * cluster, cluster=cluster):
        sa, sb = tw.shared((stages, 128, 64), a.dtype), tw.shared((stages, 64, 256), b.dtype)
        width = 128 // out.dtype.itemsize
        staging = tw.shared((2, 128, width), out.dtype)
        ring = tw.ring(stages)
        with tw.role("producer", warps=4, registers=40):
            for m, n in tw.persistent((M, N), (128, 256)):
                for k in tw.tiles(K, 64):
                    s = ring.acquire()
                    tw.copy_async(a[m, k], sa[s], done=ring.full[s])
                    # A cluster's blocks work on the same columns, so each fetches half of b for both.
                    tw.copy_async(b[k, n], sb[s], done=ring.full[s], multicast=True)
        with tw.role("consumer", warps=8, registers=232):
            for m, n in tw.persistent((M, N), (128, 256)):
                acc = tw.zeros((m, n), tw.float32)
                for k in tw.tiles(K, 64):
                    s = ring.wait()
                    acc = tw.mma_async(sa[s], sb[s], acc)
                    # One MMA stays in flight. Only the stage of the one before it is free.
                    tw.mma_wait(1)
                    if k.start > 0:
                        ring.release()
                tw.mma_wait(0)
                if K > 0:
                    ring.release()
                # The result leaves in subtiles, so that one is written while TMA reads the other.
                for i, columns in enumerate(tw.unroll(tw.tiles(256, width))):
                    tw.copy_wait(1)
                    staging[i % 2] = acc[:, columns]
                    tw.copy_async(staging[i % 2], out[m, n][:, columns])
