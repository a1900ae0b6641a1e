"""What comes before and after a tensor-core GEMM: rows turned into float16, and sums into results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.kernels.common.rows import Walk

_TOP_EXPONENT = 14  # the exponent that a row's largest value gets; float16 ends at 2**16


@tw.jit
def narrow_rows(
    x: tw.Tensor,
    norm: tw.Tensor | None,
    h: tw.Tensor,
    factors: tw.Tensor,
    eps: float,
    *,
    rows: int = 1,
    width: int = 1024,
    held: bool = False,
) -> None:
    """Makes `h.sum(0) * factors[:, None]` equal `x` after its norm. Each term of `h` adds 11 bits.

    Rows are scaled by a power of two, which rounds nothing and keeps float16 from overflowing.
    """
    M, K = x.shape
    assert h.shape[1:] == (M, K) and factors.shape == (M,) and (norm is None or norm.shape == (K,))
    walk = Walk(K, rows, width, held)
    for m in tw.parallel(M, rows):
        row, norm_weight = walk.open(x[m]), None if norm is None else walk.open(norm[None])
        largest, squares = tw.zeros((m, 1)), tw.zeros((m, 1))
        for k in walk.pieces():
            piece = row[:, k].astype(tw.float32)
            squares += (piece * piece).sum(1, keepdims=True)
            piece = piece if norm_weight is None else piece * norm_weight[:, k]
            largest = tw.maximum(largest, tw.abs(piece).max(1, keepdims=True))
        exponent = tw.maximum((largest.view(tw.int32) >> 23 & 255) - _TOP_EXPONENT, 1)
        factor, inverse = (exponent << 23).view(tw.float32), (254 - exponent << 23).view(tw.float32)
        factors[m, None] = factor if norm is None else factor * tw.rsqrt(squares / K + eps)
        for k in walk.pieces():
            piece = row[:, k].astype(tw.float32)
            rest = (piece if norm_weight is None else piece * norm_weight[:, k]) * inverse
            for term in range(h.shape[0]):
                rounded = rest.astype(h.dtype)
                h[term, m, k] = rounded
                rest -= rounded


class Result(NamedTuple):
    """Where sums go, and what is done to them on the way."""

    out: tw.Tensor
    factors: tw.Tensor | None
    residual: tw.Tensor | tw.Tile | None

    @tw.inline
    def part(self, m: Any, n: Any) -> "Result":
        factors = None if self.factors is None else self.factors[m]
        return Result(self.out[m, n], factors, None if self.residual is None else self.residual[m, n])

    @tw.inline
    def read(self) -> "Result":
        """The same, with the residual in registers."""
        return self if self.residual is None else Result(self.out, self.factors, self.residual.copy())

    @tw.inline
    def of(self, sums: Sequence[tw.Tile]) -> tw.Tile:
        if self.factors is not None:
            sums = [x * self.factors[:, None] for x in sums]
        return gated(sums) if self.residual is None else gated(sums) + self.residual


@tw.inline
def gated(sums: Sequence[tw.Tile]) -> tw.Tile:
    """`sums` holds those of the weights and, if there is one, those of the gate."""
    return sums[0] if len(sums) == 1 else sums[0] * sums[1] * tw.sigmoid(sums[1])
