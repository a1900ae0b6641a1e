"""Shape classes: the calls that share a winner."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.ir.integers import power_of_two
from tilewright.runtime.arguments import Argument, Array
from tilewright.runtime.tensor_spec import ALIGNED, UNIT, VECTOR_BYTES
from tilewright.tuning.space import label


def shape_class(names: Sequence[str], arguments: Sequence[Argument], constants: Mapping[str, Any]) -> str:
    """Sizes are rounded up to powers of two, and the values of scalars do not count."""
    parts = [
        f"{name}={x and _class_of(x)}"
        for name, x in zip(names, arguments, strict=True)
        if x is None or isinstance(x, Array)
    ]
    return ", ".join([*parts, label(dict(constants))] if constants else parts)


def _class_of(x: Array) -> str:
    axes = x.spec.traits[2:]
    dense = next((axis for axis, known in enumerate(axes) if known & UNIT), None)
    order = "" if dense == len(axes) - 1 or not axes else " strided" if dense is None else f" along {dense}"
    is_aligned = not x.pointer % VECTOR_BYTES and all(known & ALIGNED for known in axes)
    sizes = ",".join(str(n and power_of_two(n)) for n in x.shape)
    return f"{x.dtype}[{sizes}]{order}{'' if is_aligned else ' unaligned'}"


def size_bounds(size: int) -> tuple[int, int]:
    """The least and the greatest size in the class of one that is over 1."""
    return power_of_two(size) // 2 + 1, power_of_two(size)


def example(arrays: Sequence[Array]) -> str:
    return ", ".join(f"{x.name}={x.dtype}[{','.join(map(str, x.shape))}]" for x in arrays)
