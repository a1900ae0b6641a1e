"""Tiles that are cheap functions of their indices. They take no registers: each use spells one out."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence

from tilewright import ir
from tilewright.backends.expressions import c_type, digit, times, total
from tilewright.ir import facts
from tilewright.ir.ops import COMPARISONS, MOVES


class Rematerializer:
    def __init__(
        self, scalar: Callable[[ir.Value], str], expression: Callable[[ir.Op, Sequence[str]], str]
    ) -> None:
        self._scalar, self._expression = scalar, expression
        self._index_parts: dict[str, tuple[str, str]] = {}

    def index(self, of_thread: str, of_register: str) -> str:
        """The sum of an index's two terms, which a comparison can take apart again."""
        parts = of_thread, of_register
        self._index_parts[total(parts)] = parts
        return total(parts)

    def element(self, value: ir.Value, indices: Sequence[str]) -> str:
        if value.is_scalar:
            return self._scalar(value)
        op = value.definition
        indices = _operand_indices(op, indices)
        if op.name == "iota":
            return str(indices[op.attrs["axis"]])
        if op.name == "undefined":
            return f"{c_type(value)}()"
        if op.name in MOVES:
            return self.element(op.operands[0], indices)
        texts = [self.element(x, indices) for x in op.operands]
        return self.comparison(op, indices, texts) if compares_indices(op) else self._expression(op, texts)

    def comparison(
        self, op: ir.Op, indices: Sequence[str], texts: Sequence[str], held: Container[ir.Value] = ()
    ) -> str:
        """Has the registers' constants on one side. Else each index is computed, and kept in a register.

        `texts` are the operands' elements, and `held` the operands that are no functions of their indices.
        """
        (a, ahead), (b, behind) = (
            (text, "0") if x in held else self._terms(x, indices)
            for x, text in zip(op.operands, texts, strict=True)
        )
        gap = facts.infer("sub", [x.facts for x in op.operands[::-1]], ir.dtypes.int64)
        reach = max(-gap.low, gap.high) + 2 * max(op.result.shape)
        if ahead == behind == "0" or (reach >= 1 << 62 and op.name not in ("eq", "ne")):
            return self._expression(op, texts)
        difference = f"({'(i64)' * (reach >= 1 << 31)}{b} - {a})"
        if reach >= 1 << 62:  # equality survives a difference that wraps
            difference = f"(i64)((u64){b} - (u64){a})"
        return self._expression(op, [f"({ahead} - {behind})", difference])

    def _terms(self, value: ir.Value, indices: Sequence[str]) -> tuple[str, str]:
        """A tile as a sum, whose second term is known once the loop over registers is unrolled."""
        op = value.made_by("iota", "add", "broadcast", *MOVES) if value.is_tile else None
        if op is None or not value.facts.fits(ir.dtypes.int32):
            return self.element(value, indices), "0"
        indices = _operand_indices(op, indices)
        if op.name == "iota":
            index = indices[op.attrs["axis"]]
            return self._index_parts.get(index, (index, "0"))
        varying, constant = zip(*(self._terms(x, indices) for x in op.operands), strict=True)
        return total(varying), total(constant)


def compares_indices(op: ir.Op) -> bool:
    return op.name in COMPARISONS and all(x.dtype is ir.dtypes.int64 for x in op.operands)


def _operand_indices(op: ir.Op, indices: Sequence[str]) -> list[str]:
    """Where an operation reads its operands, for one element of its result."""
    shape = op.result.shape
    indices = [index if size > 1 else "0" for index, size in zip(indices, shape, strict=True)]
    match op.name:
        case "slice":
            return [total([i, str(start)]) for i, start in zip(indices, op.attrs["starts"], strict=True)]
        case "transpose":
            return [indices[op.attrs["order"].index(axis)] for axis in range(len(shape))]
        case "reshape":
            return _reshaped(indices, shape, op.operands[0].shape)
    return indices


def _reshaped(indices: Sequence[str], shape: ir.Shape, source: ir.Shape) -> list[str]:
    wide = [index for index, size in zip(indices, shape, strict=True) if size > 1]
    if [size for size in shape if size > 1] == [size for size in source if size > 1]:
        return [wide.pop(0) if size > 1 else "0" for size in source]
    flat = total([times(index, math.prod(shape[axis + 1 :])) for axis, index in enumerate(indices)])
    return [digit(flat, math.prod(source[axis + 1 :]), size, 1 << 62) for axis, size in enumerate(source)]
