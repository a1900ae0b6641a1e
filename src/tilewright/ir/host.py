"""Evaluates the values that are known before launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.ir import scalars
from tilewright.ir.errors import ArgumentError
from tilewright.ir.nodes import Const, Kernel, Number, Value, sources_first


class HostValues:
    """The host values of a kernel for one launch, computed as they are asked for."""

    def __init__(self, parameters: Sequence[Number]) -> None:
        self._parameters = parameters
        self._known: dict[Value, Number] = {}

    def __getitem__(self, value: Value) -> Any:
        if isinstance(value, Const):
            return value.value
        for x in sources_first(value, lambda x: x in self._known or isinstance(x, Const)):
            op = x.definition
            if op.name == "param":
                self._known[x] = self._parameters[op.attrs["slot"]]
            else:
                self._known[x] = scalars.evaluate(op, [self[operand] for operand in op.operands])
        return self._known[value]


def interleave(texts: Sequence[str], values: Sequence[object]) -> str:
    """A message: its texts, with one value between each two."""
    return texts[0] + "".join(f"{value}{text}" for value, text in zip(values, texts[1:], strict=True))


def format_item(item: Any, specification: str) -> str:
    """One value of a `print`: a scalar, or a NumPy array."""
    if not specification:
        return str(item)
    if isinstance(item, np.ndarray):
        return np.array2string(item, formatter={"all": lambda x: format(x, specification)})
    return format(item, specification)


def admits(kernel: Kernel, parameters: Sequence[Number]) -> bool:
    """Whether this specialisation serves these arguments. Raises if they fail one of its asserts."""
    host = HostValues(parameters)
    for op in kernel.body.ops:
        if op.name == "require" and not host[op.operands[0]]:
            if op.attrs["message"] is None:
                return False
            raise ArgumentError(
                interleave(op.attrs["message"], [host[x] for x in op.operands[1:]]), op.location
            )
    return True
