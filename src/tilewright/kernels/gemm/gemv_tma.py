"""A vector times a matrix whose rows are contiguous, with TMA keeping memory busy."""

import tilewright as tw
from tilewright.kernels.gemm.epilogue import Epilogue


@tw.jit
def streamed_gemv(
    a: tw.Tensor,
    b: tw.Tensor,
    out: tw.Tensor,
    bias: tw.Tensor | None = None,
    residual: tw.Tensor | None = None,
    *,
    tile: tuple[int, int] = (32, 128),
    activation: str | None = None,
    stages: int = 4,
) -> None:
    *batch, M, K = a.shape
    N, (bn, bk) = b.shape[-1], tile
    assert b.shape == (*batch, K, N) and out.shape == (*batch, M, N)
    epilogue = Epilogue(bias, residual, activation=activation)
    epilogue.check(out)
    tiles = (*[None] * len(batch), 1, bn)
    with tw.launch(tw.sm_count()):
        sa, sb, ring = tw.shared((stages, bk), a.dtype), tw.shared((stages, bk, bn), b.dtype), tw.ring(stages)
        with tw.role("producer", warps=1):
            for *i, m, n in tw.persistent(out.shape, tiles):
                for k in tw.tiles(K, bk):
                    s = ring.acquire()
                    tw.copy_async(a[*i, m.start, k], sa[s], done=ring.full[s])
                    tw.copy_async(b[*i, k, n], sb[s], done=ring.full[s])
        with tw.role("consumer", warps=4):
            for *i, m, n in tw.persistent(out.shape, tiles):
                # K lies across the threads, which meet only once, at the end.
                acc = tw.zeros((bk, bn), tw.float32)
                for _ in tw.tiles(K, bk):
                    s = ring.wait()
                    acc += sb[s].astype(tw.float32) * sa[s][:, None].astype(tw.float32)
                    ring.release(s)
                out[*i, m, n] = epilogue.apply(acc.sum(0, keepdims=True)[:, : n.stop - n.start], i, m, n)
