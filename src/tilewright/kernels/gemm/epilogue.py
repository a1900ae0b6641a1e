"""What every dense GEMM may do to its float32 sums before it stores them."""

from typing import Any, NamedTuple

import tilewright as tw
from tilewright.kernels.common.activations import activate, normal_cdf


class Epilogue(NamedTuple):
    """`activation(sums * row_scale * column_scale + bias) + residual`, of which any part may be None."""

    bias: tw.Tensor | None = None
    residual: tw.Tensor | None = None
    row_scale: tw.Tensor | None = None
    column_scale: tw.Tensor | None = None
    activation: str | None = None
    result: tw.DType = tw.float32  # to which it will be rounded

    @tw.inline
    def check(self, out: tw.Tensor) -> None:
        assert self.residual is None or self.residual.shape == out.shape
        assert self.row_scale is None or self.row_scale.shape == (out.shape[-2],)
        assert self.column_scale is None or self.column_scale.shape == (out.shape[-1],)
        assert self.bias is None or self.bias.shape == (out.shape[-1],)

    @tw.inline
    def apply(self, x: tw.Tile, batch: list[int], m: Any, n: Any) -> tw.Tile:
        """`x` holds the sums for `out[*batch, m, n]`."""
        if self.row_scale is not None:
            x = x * self.row_scale[m][:, None]
        if self.column_scale is not None:
            x = x * self.column_scale[n]
        if self.bias is not None:
            x = x + self.bias[n]
        if self.activation == "gelu":
            gate = normal_cdf(x, self.result)
            return x * gate if self.residual is None else tw.fma(x, gate, self.residual[*batch, m, n])
        if self.activation is not None:
            x = activate(x, self.activation)
        return x if self.residual is None else x + self.residual[*batch, m, n]
