"""The arguments that the low-bit kernels have in common."""

from typing import NamedTuple

from torch import Tensor


class Operands(NamedTuple):
    """In the kernels' own order. `x`, `residual` and `out` are matrices."""

    x: Tensor
    codes: Tensor
    scales: Tensor
    gate_codes: Tensor | None
    gate_scales: Tensor | None
    norm: Tensor | None
    residual: Tensor | None
    out: Tensor
    eps: float
