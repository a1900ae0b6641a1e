"""Native blocks: foreign code that a kernel calls on each element."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tilewright import ir
from tilewright.language.arrays import Operand, Tile, as_tile
from tilewright.language.context import builder, fail
from tilewright.language.extents import broadcast
from tilewright.language.signatures import signature_of
from tilewright.pickling import FunctionLike, Recipe


class NativeFunction(FunctionLike):
    """A function with a body for each target. Outside a kernel, its `twin` computes the same in Python."""

    def __init__(self, twin: Callable[..., Any], signature: list[ir.DType], bodies: dict[str, str]) -> None:
        functools.update_wrapper(self, twin)
        self.twin = twin
        *self._takes, self._returns = signature
        parameters = tuple(signature_of(twin).parameters)
        if len(parameters) != len(self._takes):
            raise ir.CompileError(
                f"{twin.__name__} has {len(parameters)} parameters but {len(self._takes)} dtypes"
            )
        self._function = ir.Native(twin.__name__, parameters, tuple(bodies.items()), twin)

    def __call__(self, *arguments: Operand) -> Tile:
        tiles = [
            as_tile(x).astype(dtype) for x, dtype in zip(arguments, self._checked(arguments), strict=True)
        ]
        values, shape, extents = broadcast(tiles)
        type = ir.tile_type(self._returns, shape)
        return Tile(builder().emit("native", values, type, function=self._function), extents)

    def _recipe(self, function: object) -> Recipe:
        return NativeFunction, (function, [*self._takes, self._returns], dict(self._function.bodies))

    def _checked(self, arguments: tuple[Operand, ...]) -> list[ir.DType]:
        if len(arguments) != len(self._takes):
            fail(f"{self._function.name} takes {len(self._takes)} arguments, not {len(arguments)}")
        return self._takes


def native(
    takes: tuple[ir.DType, ...],
    returns: ir.DType,
    *,
    cuda: str | None = None,
    ptx: str | None = None,
    c: str | None = None,
    metal: str | None = None,
) -> Callable[[Callable[..., Any]], NativeFunction]:
    """Marks a Python function as the twin of foreign code. The simulator calls it on NumPy arrays.

    `cuda`, `c` and `metal` are function bodies that see the twin's parameters by name. In `ptx`, %0 is the
    result and %1, %2, ... are the arguments. The code must have no effect besides its result.

        @tw.native((tw.uint32,), tw.uint32, ptx="clz.b32 %0, %1;", c="return x ? __builtin_clz(x) : 32;")
        def leading_zeros(x):
            return 32 - np.frexp(x)[1]
    """
    given = {"cuda": cuda, "ptx": ptx, "c": c, "metal": metal}
    bodies = {language: code for language, code in given.items() if code is not None}
    signature = [*takes, returns] if isinstance(takes, tuple | list) else [takes, returns]
    if not bodies or len(signature) < 2 or not all(isinstance(dtype, ir.DType) for dtype in signature):
        raise ir.CompileError("tw.native needs the arguments' dtypes, the result's, and code for some target")
    return lambda twin: NativeFunction(twin, signature, bodies)
