"""Elementwise work on tensors of any rank and strides."""

import tilewright as tw
from tilewright.kernels.common.rows import patches


@tw.jit
def add(x: tw.Tensor, y: tw.Tensor, out: tw.Tensor, *, rows: int = 1, width: int = 2048) -> None:
    assert out.shape == x.shape == y.shape
    for i in patches(out.shape, rows, width):
        out[i] = x[i] + y[i]
