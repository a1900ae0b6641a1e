"""Ping-pong for Hopper: while one warpgroup finishes and stores a tile, the other has the tensor cores."""

import tilewright as tw
from tilewright.kernels.gemm.epilogue import Epilogue

_SUBTILE = 32  # columns of an epilogue subtile; the accumulator leaves few registers for it


@tw.jit
def pingpong_matmul(
    a: tw.Tensor,
    b: tw.Tensor,
    out: tw.Tensor,
    bias: tw.Tensor | None = None,
    residual: tw.Tensor | None = None,
    *,
    tile: tuple[int, int, int] = (128, 192, 64),
    activation: str | None = None,
    stages: int = 4,
) -> None:
    *batch, M, K = a.shape
    N, (bm, bn, bk) = b.shape[-1], tile
    assert b.shape == (*batch, K, N) and out.shape == (*batch, M, N) and K > 0 and bn % _SUBTILE == 0
    Epilogue(bias, residual).check(out)
    tiles, steps = (*[None] * len(batch), bm, bn), -(-K // bk)
    with tw.launch(tw.sm_count()):
        sa, sb = tw.shared((stages, bm, bk), a.dtype), tw.shared((stages, bk, bn), b.dtype)
        # Stages are filled in order, and each side hears only of its own. That alone makes them alternate.
        full, empty = tw.events(2 * stages, arrivals=2), tw.events(stages, arrivals=1, ready=True)
        result, biases = tw.shared((bm, bn), out.dtype), tw.shared((2, bn), tw.float32)
        order_barrier, has_residual = tw.events(2, arrivals=1), tw.events(2, arrivals=1)
        with tw.role("producer", warps=4, registers=24):
            s = 0
            for tile_id, (*i, m, n) in enumerate(tw.persistent(out.shape, tiles)):
                for k in tw.tiles(K, bk):
                    empty[s].wait()
                    landed = full[tile_id % 2 * stages + s]
                    tw.copy_async(a[*i, m, k], sa[s], done=landed)
                    tw.copy_async(b[*i, k, n], sb[s], done=landed)
                    s = (s + 1) % stages
        for side in (0, 1):
            with tw.role(("ping", "pong")[side], warps=4, registers=240):
                # Whole tiles in shared memory, zero past the edges, need no masks.
                addends = None if bias is None else biases[side], None if residual is None else result
                epilogue = Epilogue(*addends, activation=activation)
                for tile_id, (*i, m, n) in enumerate(tw.persistent(out.shape, tiles)):
                    if tile_id % 2 != side:
                        continue
                    if bias is not None:
                        biases[side] = bias[n]
                    acc, first = tw.zeros((bm, bn), tw.float32), tile_id * steps % stages
                    for step in range(steps):
                        s = (first + step) % stages
                        full[side * stages + s].wait()
                        acc = tw.mma_async(sa[s], sb[s], acc)
                        tw.mma_wait(1)
                        if step:
                            empty[(s + stages - 1) % stages].arrive()
                    tw.mma_wait(0)
                    empty[(first + steps - 1) % stages].arrive()

                    if tile_id:
                        order_barrier[side].wait()
                    if residual is not None:
                        tw.copy_async(residual[*i, m, n], result, done=has_residual[side])
                        has_residual[side].wait()
                    for columns in tw.unroll(tw.tiles(bn, _SUBTILE)):
                        result[:, columns] = epilogue.apply(acc[:, columns], [], slice(None), columns)
                    tw.copy_async(result, out[*i, m, n])
                    tw.copy_wait()
                    order_barrier[1 - side].arrive()
