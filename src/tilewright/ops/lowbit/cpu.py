"""Chooses the tile for a low-bit GEMM on a CPU."""

from tilewright.kernels.lowbit.bytewise import bytewise_product
from tilewright.kernels.lowbit.layout import Format
from tilewright.ops.lowbit.operands import Operands


def multiply(operands: Operands, form: Format, exact: bool) -> None:
    # A tile's rows share the unpacking, but its padding costs as much as they do, and each size is a compile.
    rows = 1 if operands.x.shape[0] <= 2 else 4
    bytewise_product(*operands, form=form, rows=rows, exact=exact)
