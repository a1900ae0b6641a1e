"""Records a call with some sizes left free. The function is shown symbols, and torch their values."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.core.recorder import ADDRESS_QUERIES, SIZE_QUERIES, Recorder
from tilewright.ops.core.replay_writer import Place
from tilewright.ops.core.symbolic import views
from tilewright.ops.core.symbolic.sizes import Unhashable, has_sizes, pinned, simplified, value_of
from tilewright.ops.core.symbolic.writer import Dim, SymbolicWriter
from tilewright.ops.core.tensors import PLAIN_TYPES, Geometry, geometry_of, tensors_in
from tilewright.runtime import jit
from tilewright.runtime.call_cache import Entry, Values
from tilewright.runtime.tensor_spec import VECTOR_BYTES

MAX_PATIENCE = 256


class DynamicDims:
    """The sizes and strides that have changed among calls with the same ranks and scalars."""

    def __init__(self, patience: int) -> None:
        self.free: set[Dim] = set()
        self.fixed: set[Dim] = set()  # those for which the function could not do with symbols
        self._first: dict[int, tuple[int, ...]] = {}
        self._misses, self._patience = 0, patience

    def observe(self, values: Values) -> bool:
        """Whether any are worth leaving free."""
        free = self.free
        for i, x in enumerate(values):
            if type(x) in PLAIN_TYPES and x.layout == torch.strided and not x.is_nested:
                numbers = (*x.shape, *x.stride())
                if numbers != (first := self._first.setdefault(i, numbers)):
                    free = free | {(i, j) for j, n in enumerate(numbers) if n != first[j]}
        self.free = free - self.fixed
        return bool(self.free)

    def is_due(self) -> bool:
        """Counts a miss, and says whether to record it."""
        self._misses += 1
        if self._misses < self._patience:
            return False
        self._misses, self._patience = 0, min(self._patience + 1, MAX_PATIENCE)
        return True

    def back_off(self) -> None:
        self._patience = min(2 * self._patience, MAX_PATIENCE)


class SymbolicRecorder(Recorder):
    writer: SymbolicWriter

    def __init__(self, values: Values, dims: DynamicDims) -> None:
        super().__init__(values, SymbolicWriter(values, dims.free))
        self._dims = dims

    def run(self, function: Callable[[], Any]) -> tuple[Any, Entry | None]:
        try:
            found = super().run(function)
        except Unhashable as error:
            self._dims.fixed |= self.writer.dims_behind(error.size)
            raise
        self.is_dynamic = has_sizes(simplified(self.writer.given_geometries))
        return found

    def delegate(self, function: Callable[..., Any], arguments: Values) -> Any:
        return super().delegate(function, pinned(arguments))

    def place(self, x: Tensor) -> Place:
        place = super().place(x)
        if place.geometry is None:  # nothing is known of how autograd's results follow from the given sizes
            pinned(self.writer.given_geometries)
            return place._replace(geometry=geometry_of(x))
        return place

    def _concrete(self, arguments: Any) -> Any:
        return value_of(arguments)

    def _answer(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        if name in ADDRESS_QUERIES:
            pinned(self.place(args[0]).offset % VECTOR_BYTES)
        elif name in SIZE_QUERIES:
            geometry = self.place(args[0]).geometry
            with contextlib.suppress(KeyError, TypeError):
                return views.QUERIES[name](simplified(geometry), *args[1:], **kwargs)
            pinned(geometry)
        return result

    def _geometry(self, x: Tensor, base: Tensor | None, name: str, args: Any, kwargs: Any) -> Geometry:
        """By a rule, if there is one and torch has just agreed with it. Else all that made `x` is pinned."""
        found, tensors = super()._geometry(x, base, name, args, kwargs), tensors_in((*args, *kwargs.values()))
        with contextlib.suppress(views.NoRule, KeyError, TypeError):
            geometry = self._by_rule(x, base, name, args, kwargs)
            if x.numel() and value_of(geometry) == found:
                # Torch has rules of its own for sizes of 0 and 1.
                return geometry._replace(shape=tuple(n if n > 1 else int(n) for n in geometry.shape))
        pinned([args, kwargs, *(self.place(y).geometry for y in tensors)])
        return found

    def _by_rule(self, x: Tensor, base: Tensor | None, name: str, args: Any, kwargs: Any) -> Geometry:
        def known(y: Tensor) -> Any:
            if not y.numel():
                raise views.NoRule
            return self.place(y).geometry

        if base is not None and name == "broadcast_tensors":
            return views.broadcast(known(base), list(map(known, args)))
        if base is not None:
            return views.VIEWS[name](known(base), *args[1:], **kwargs)
        if kwargs.keys() - {"dtype", "device"} or name.endswith("strided"):
            raise views.NoRule
        if name.endswith("like"):
            return views.like(known(args[0]), x.stride())
        return views.contiguous(*(args[1:] if name.startswith("new") else args))

    def _intercept(self, kernel: jit.Kernel, args: Values, kwargs: dict[str, Any]) -> None:
        super()._intercept(kernel, args, pinned(kwargs))
