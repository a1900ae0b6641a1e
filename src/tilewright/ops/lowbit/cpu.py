"""Chooses the tile for a low-bit product on a CPU."""

from typing import Any

from tilewright.kernels.lowbit.bytewise import DEFAULT_DIGITS, EXACT_DIGITS, bytewise_product
from tilewright.kernels.lowbit.layout import Format


def multiply(operands: tuple[Any, ...], form: Format, exact: bool) -> None:
    """`operands` are the kernel's own."""
    count = operands[0].shape[0]
    # A tile's rows share the unpacking, but its padding costs as much as they do, and each size is a compile.
    rows = 1 if count <= 2 else 4
    bytewise_product(*operands, form=form, rows=rows, digits=EXACT_DIGITS if exact else DEFAULT_DIGITS)
