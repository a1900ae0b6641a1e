"""Copies an operand into a layout that TMA and the tensor cores take."""

import tilewright as tw


@tw.jit
def repack(x: tw.Tensor, out: tw.Tensor, *, tile: tuple[int, int] = (8, 512)) -> None:
    assert out.shape == x.shape
    for index in tw.parallel(x.shape, (*[None] * (x.ndim - 2), *tile)):
        out[index] = x[index]
