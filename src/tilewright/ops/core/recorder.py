"""Records the allocations and launches of one call of a function, under a torch function mode."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tilewright import torch_internals
from tilewright.backends.launching import CacheableProgram
from tilewright.language import nesting
from tilewright.ops.core.replay_writer import Place, ReplayWriter
from tilewright.ops.core.tensors import SCALAR_TYPES, Geometry, geometry_of, tensors_in
from tilewright.runtime import hooks, jit
from tilewright.runtime.call_cache import Entry, Values

# What a function may do to a tensor. Anything else might read or compute values, which a replay would miss.
SIZE_QUERIES = frozenset(
    {"shape", "size", "stride", "numel", "nelement", "nbytes", "__len__", "is_contiguous"}
)
ADDRESS_QUERIES = frozenset({"data_ptr", "storage_offset"})
_QUERIES = SIZE_QUERIES | {
    "ndim", "dim", "ndimension", "dtype", "element_size", "itemsize", "is_floating_point", "is_complex",
    "layout", "device", "get_device", "is_cpu", "is_cuda", "is_mps", "is_meta", "is_nested", "is_sparse",
    "is_neg", "is_conj", "requires_grad",
}  # fmt: skip
_VIEWS = frozenset({
    "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "broadcast_to", "permute",
    "transpose", "mT", "T", "t", "narrow", "select", "__getitem__", "as_strided", "contiguous", "detach",
    "to", "float", "swapaxes", "movedim", "split", "chunk", "unbind",
})  # fmt: skip
_VIEWS_LIKE_ANOTHER = frozenset({"view_as", "reshape_as", "expand_as"})
_ZEROS = frozenset({"zeros", "zeros_like", "new_zeros"})
_ALLOCATIONS = _ZEROS | {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}

_current: ContextVar["Recorder | None"] = ContextVar("recorder", default=None)
current_recorder = _current.get


class Recorder(TorchFunctionMode):
    """It goes on running the function after the function has done something that cannot be replayed."""

    is_dynamic = False

    def __init__(self, values: Values, writer: ReplayWriter | None = None) -> None:
        super().__init__()
        self.writer = writer or ReplayWriter(values)
        # Each tensor is held, so that no other takes its id.
        self.places = {
            id(root.tensor): (root.tensor, Place(i, 0, root.geometry))
            for i, root in enumerate(self.writer.roots)
        }
        self.has_written = False
        self._is_replayable, self._is_watching, self._is_in_library = True, True, False
        self._given = {id(x): name for name, x in self.writer.tensors.items()}  # and their transposes
        self._device = self.writer.roots[0].tensor.device
        self._stream = self._current_stream()

    def run(self, function: Callable[[], Any]) -> tuple[Any, Entry | None]:
        token = _current.set(self)
        try:
            with self, hooks.intercept(self._intercept):
                result = function()
        finally:
            _current.reset(token)
        outputs = result if isinstance(result, (tuple, list)) else [result]
        if not self._is_replayable or not self._knows(x for x in outputs if x is not None):
            return result, None
        return result, self.writer.write(result, [None if x is None else self.places[id(x)] for x in outputs])

    @contextmanager
    def nested(self, *, is_pure: bool, is_library: bool) -> Iterator[None]:
        """While an operator's Python runs."""
        self._is_replayable &= is_pure
        outer, self._is_in_library = self._is_in_library, is_library
        try:
            yield
        finally:
            self._is_in_library = outer

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        outer, self._is_watching = self._is_watching, False
        try:
            yield
        finally:
            self._is_watching = outer

    def note_write(self, x: Tensor) -> None:
        self.has_written = True
        self._is_replayable &= self._knows([x])
        if self._is_replayable:
            self.writer.written.add(self.places[id(x)][1].root)

    def delegate(self, function: Callable[..., Any], arguments: Values) -> Any:
        """Calls a function that autograd must see. It may take the given tensors, and their transposes."""
        was_replayable, self._is_replayable = self._is_replayable, False
        result = function(*arguments)
        outputs = result if isinstance(result, tuple) else (result,)
        if was_replayable and all(id(x) in self._given or type(x) in SCALAR_TYPES for x in arguments):
            texts = [self._given.get(id(x)) or self.writer.name(x) for x in arguments]
            for x, root in zip(outputs, self.writer.delegate(function, texts, result), strict=True):
                self.places[id(x)] = x, Place(root, 0, None)
            self._is_replayable = all(isinstance(x, Tensor) for x in outputs) and self._is_on_own_stream()
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*self._concrete(args), **self._concrete(kwargs))
        if not (self._is_replayable and self._is_watching):
            return result
        name, tensors = _name_of(func), tensors_in((*args, *kwargs.values()))
        # The library asks where a tensor is only to learn its alignment. Others may tell foreign code.
        is_query = name in _QUERIES or (self._is_in_library and name in ADDRESS_QUERIES)
        if not self._knows(tensors):
            self._is_replayable = False
        elif is_query and args and tensors and args[0] is tensors[0]:
            return self._answer(name, args, kwargs, result)
        elif not self._note(name, args, kwargs, result):
            self._is_replayable = False
        elif name in ("T", "mT") and id(args[0]) in self._given:
            self._given[id(result)] = f"{self._given[id(args[0])]}.{name}"
        return result

    def _note(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
        if name in _ALLOCATIONS:
            if result.device != self._device or result.requires_grad or result.layout != torch.strided:
                return False
            geometry = self._geometry(result, None, name, args, kwargs)
            self.places[id(result)] = result, Place(self.writer.allocate(result, geometry), 0, geometry)
            if kwargs.get("pin_memory") or kwargs.get("out") is not None or not self._is_on_own_stream():
                return False
            return name not in _ZEROS or self._note("zero_", args, kwargs, result)
        if name == "zero_":
            return self.writer.zero(result, self.places[id(result)][1]) and self._is_on_own_stream()
        if name == "broadcast_tensors":
            return all(self._note_view(*pair, name, args, kwargs) for pair in zip(result, args, strict=True))
        if name == "as_strided" and len(args) + len(kwargs) > 3:  # an offset into the storage, not the tensor
            return False
        is_view = name in _VIEWS and len(tensors_in((*args, *kwargs.values()))) == 1
        if not args or not (is_view or name in _VIEWS_LIKE_ANOTHER):
            return False
        return all(self._note_view(view, args[0], name, args, kwargs) for view in tensors_in([result]))

    def _note_view(self, view: Tensor, base: Tensor, *call: Any) -> bool:
        if view.untyped_storage() is not base.untyped_storage():
            return False
        (root, offset, _), geometry = self.place(base), self._geometry(view, base, *call)
        if view is not base:  # what `contiguous` or `to` gave back unchanged keeps its place
            self.places[id(view)] = (
                view,
                Place(root, offset + geometry.offset * view.itemsize, geometry._replace(offset=0)),
            )
        return True

    def _intercept(self, kernel: jit.Kernel, args: Values, kwargs: dict[str, Any]) -> None:
        with self._unwatched():
            launch = jit.resolve(kernel, self._concrete(args), kwargs)
            launch.run()
            tensors = tensors_in(launch.given)
            self._is_replayable &= (
                launch.is_cacheable
                and isinstance(launch.program, CacheableProgram)
                and len(tensors) == len(launch.call.arrays)
                and self._knows(tensors)
                and self._is_on_own_stream()
            )
            if self._is_replayable:
                items = nesting.flattened((str(i), x) for i, x in enumerate(args)).values()
                launch.given = *items, *launch.given[len(items) :]
                # The library's kernels read no globals that could change.
                is_library = kernel.__module__.startswith("tilewright.")
                self.writer.launch(launch, list(map(self.place, tensors)), may_go_stale=not is_library)

    def _knows(self, tensors: Iterable[Any]) -> bool:
        return all(id(x) in self.places for x in tensors)

    def _current_stream(self) -> int:
        return torch_internals.current_stream(self._device.index) if self._device.type == "cuda" else 0

    def _is_on_own_stream(self) -> bool:
        return self._current_stream() == self._stream

    # `SymbolicRecorder` overrides the rest.

    def place(self, x: Tensor) -> Place:
        return self.places[id(x)][1]

    def _concrete(self, arguments: Any) -> Any:
        return arguments

    def _answer(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        return result

    def _geometry(self, x: Tensor, base: Tensor | None, name: str, args: Any, kwargs: Any) -> Geometry:
        """Of what a call gave: a view of `base`, or else a new tensor."""
        moved = (
            0 if base is None else x.storage_offset() - base.storage_offset() * base.itemsize // x.itemsize
        )
        return geometry_of(x)._replace(offset=moved)


def _name_of(func: Any) -> str:
    """A registered operator may have any name, such as a harmless one, so it gets none."""
    name = str(func.__name__) if inspect.isroutine(func) else ""
    return str(getattr(func.__self__, "__name__", "")) if name == "__get__" else name
