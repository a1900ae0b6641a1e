"""The batch-reduce GEMM, which is the gradient of an operand that was broadcast along a batch."""

from typing import Any

import tilewright as tw


@tw.jit
def summed_matmul(
    a: tw.Tensor,
    b: tw.Tensor,
    out: tw.Tensor,
    *,
    tile: tuple[Any, Any, Any] = (tw.auto,) * 3,
    tf32: bool = False,
) -> None:
    """`a @ b`, summed over the leading axes that `out` lacks."""
    *batch, M, N = out.shape
    terms, K, (bm, bn, bk) = a.shape[: a.ndim - out.ndim], a.shape[-1], tile
    assert a.shape == (*terms, *batch, M, K) and b.shape == (*terms, *batch, K, N)
    count = 1
    for size in terms:
        count *= size
    for *i, m, n in tw.parallel(out.shape, (*[None] * len(batch), bm, bn)):
        acc = tw.zeros((m, n), tw.float32)
        for term in range(count):
            j: list[int] = []
            for size in reversed(terms):
                term, j = term // size, [term % size, *j]
            for k in tw.tiles(K, bk):
                acc += tw.matmul(a[*j, *i, m, k], b[*j, *i, k, n], tf32=tf32)
        out[*i, m, n] = acc
