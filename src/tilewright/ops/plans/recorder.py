"""Watches one call of a function, and writes down its allocations and launches to be repeated.

The function is shown symbols in place of the sizes that are to be free, and torch is shown their values.
"""

import contextlib
import threading
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tilewright.ops.plans import forms, geometry, symbols
from tilewright.ops.plans.eager import SIMPLE_TYPES
from tilewright.ops.plans.forms import Place, Slot
from tilewright.ops.plans.geometry import Geometry, NoRule
from tilewright.ops.plans.scripts import Allocate, Delegate, Launch, Script, View, Zero
from tilewright.ops.plans.traces import Trace
from tilewright.runtime import jit, watching
from tilewright.runtime.layouts import VECTOR_BYTES

# What a function may do to a tensor. Anything else might read or compute values, which a script would miss.
_OTHER_QUESTIONS = frozenset({
    "ndim", "dim", "ndimension", "dtype", "element_size", "itemsize", "is_floating_point", "is_complex",
    "layout", "device", "get_device", "is_cpu", "is_cuda", "is_mps", "is_meta", "is_nested", "is_sparse",
    "is_neg", "is_conj", "requires_grad",
})  # fmt: skip
_ADDRESS_QUESTIONS = frozenset({"data_ptr", "storage_offset"})
_VIEWS = frozenset({*geometry.VIEWS, "swapaxes", "movedim", "split", "chunk", "unbind"})
_VIEWS_LIKE_ANOTHER = frozenset({"view_as", "reshape_as", "expand_as"})
_EMPTY = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})
_ZEROS = frozenset({"zeros", "zeros_like", "new_zeros"})


class Recorder(TorchFunctionMode):
    """`script` becomes None once the function does something that cannot be repeated."""

    def __init__(self, values: Sequence[Any], free: Container[Slot], is_ours: bool) -> None:
        super().__init__()
        trace = Trace()
        self.geometries = forms.given_geometries(values, free, trace)
        # Each tensor is held, so that no other takes its id.
        self._places = {
            id(values[i]): (values[i], Place(root, 0, form))
            for root, (i, form) in enumerate(self.geometries.items())
        }
        tensors, places = zip(*self._places.values(), strict=True)
        self.script: Script | None = Script(list(tensors), [place.geometry for place in places], trace)
        self._transposes: dict[int, View] = {}
        self.has_mutated = False
        self._given, self._is_ours, self._is_symbolic = len(tensors), is_ours, bool(free)
        self._device = tensors[0].device
        self._stream = self._current_stream()

    def run(self, function: Callable[[], Any]) -> Any:
        outer, _state.recorder = current_recorder(), self
        try:
            with self, watching.launches(self._launch):
                result = function()
        finally:
            _state.recorder = outer
        if self.script and not self._note_results(self.script, result):
            self.script = None
        return result

    def slots_behind(self, size: symbols.Size) -> set[Slot]:
        inputs = size.trace.inputs_of(size)
        return {
            (i, j)
            for i, form in self.geometries.items()
            for j, n in enumerate((*form.shape, *form.strides))
            if size.trace.inputs_of(n) & inputs
        }

    def note_mutation(self, x: Tensor) -> None:
        self.has_mutated = True
        if self.script and id(x) in self._places:
            if (root := self._places[id(x)][1].root) < self._given:
                self.script.mutated.add(root)
        else:
            self.script = None

    def delegate(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """Calls a function that autograd must see. It may have the tensors given, and their transposes."""
        script, self.script = self.script, None
        arguments = symbols.pinned(arguments)
        result = function(*arguments)
        outputs = result if isinstance(result, tuple) else (result,)
        given: dict[int, Place | View] = dict(self._transposes)
        given |= {id(x): self._places[id(x)][1] for x in script.roots[: self._given]} if script else {}
        if script and all(id(x) in given or type(x) in SIMPLE_TYPES for x in arguments):
            roots = range(len(script.roots), len(script.roots) + len(outputs))
            script.roots += outputs
            script.geometries += [None] * len(outputs)
            for root, x in zip(roots, outputs, strict=True):
                self._places[id(x)] = x, Place(root, 0, None)
            places = tuple(given.get(id(x), x) for x in arguments)
            script.steps.append(Delegate(function, places, roots if outputs is result else roots[0]))
            if all(isinstance(x, Tensor) for x in outputs) and self._is_on_own_stream():
                self.script = script
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_symbolic:
            result = func(*symbols.value_of(args), **symbols.value_of(kwargs))
        else:
            result = func(*args, **kwargs)
        if not self.script:
            return result
        name, tensors = _name_of(func), _tensors_in((*args, *kwargs.values()))
        if not all(id(x) in self._places for x in tensors):
            self.script = None
        elif args and tensors and args[0] is tensors[0] and self._is_question(name):
            return self._answer(name, args, kwargs, result)
        elif not self._note(self.script, name, args, kwargs, result):
            self.script = None
        elif name in ("T", "mT") and any(args[0] is x for x in self.script.roots[: self._given]):
            self._transposes[id(result)] = View(func, self._places[id(args[0])][1].root)
        return result

    def _is_question(self, name: str) -> bool:
        # The library asks where a tensor is only to learn its alignment. Others may tell foreign code.
        is_about_sizes = name in geometry.QUESTIONS or name == "nbytes"
        return is_about_sizes or name in _OTHER_QUESTIONS or (self._is_ours and name in _ADDRESS_QUESTIONS)

    def _answer(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        if name in _OTHER_QUESTIONS or not self._is_symbolic:
            return result
        place = self._place(args[0])
        if name in _ADDRESS_QUESTIONS:
            int(place.offset % VECTOR_BYTES)
            return result
        try:
            return geometry.QUESTIONS[name](symbols.settled(place.geometry), *args[1:], **kwargs)
        except (KeyError, TypeError):
            symbols.pinned(place.geometry)
            return result

    def _place(self, x: Tensor) -> Place:
        """With its geometry. Nothing is known of how autograd's results follow from the given sizes."""
        place = self._places[id(x)][1]
        if place.geometry is None:
            symbols.pinned(self.geometries)
            return place._replace(geometry=forms.geometry_of(x))
        return place

    def _note(self, script: Script, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
        if name in _EMPTY or name in _ZEROS:
            if result.device != self._device or result.requires_grad or result.layout != torch.strided:
                return False
            root = len(script.roots)
            form = self._geometry(result, (args, kwargs), lambda: self._allocated(name, args, kwargs, result))
            script.roots.append(result)
            script.geometries.append(form)
            self._places[id(result)] = result, Place(root, 0, form)
            script.steps += [Allocate(root), Zero(root)] if name in _ZEROS else [Allocate(root)]
            return not kwargs.get("pin_memory") and kwargs.get("out") is None and self._is_on_own_stream()
        if name == "zero_":
            root = self._places[id(result)][1].root
            script.steps.append(Zero(root))
            return result is script.roots[root] and self._is_on_own_stream()
        if name == "as_strided" and len(args) + len(kwargs) > 3:  # an offset into the storage, not the tensor
            return False
        if name == "broadcast_tensors":
            shapes = [self._place(x).geometry for x in args]
            return all(
                self._note_view(view, x, (args, kwargs), lambda x: geometry.broadcast(x, shapes))
                for view, x in zip(result, args, strict=True)
            )
        is_view = name in _VIEWS and len(_tensors_in((*args, *kwargs.values()))) == 1
        if not args or not (is_view or name in _VIEWS_LIKE_ANOTHER):
            return False
        return all(
            self._note_view(
                view, args[0], (args, kwargs), lambda x: geometry.VIEWS[name](x, *args[1:], **kwargs)
            )
            for view in _tensors_in([result])
        )

    def _allocated(self, name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> Geometry:
        if kwargs.keys() - {"dtype", "device"} or name.endswith("strided"):
            raise NoRule
        if name.endswith("like"):
            return geometry.like(self._form(args[0]), result.stride())
        return geometry.contiguous(*args[name.startswith("new") :])

    def _note_view(
        self, view: Tensor, base: Tensor, arguments: Any, rule: Callable[[Geometry], Geometry]
    ) -> bool:
        if not torch._C._is_alias_of(view, base):  # type: ignore[attr-defined]
            return False
        moved = int(view.storage_offset() * view.itemsize - base.storage_offset() * base.itemsize)
        root, offset, _ = self._place(base)
        form = self._geometry(view, arguments, lambda: rule(self._form(base)), moved)
        # What `contiguous` or `to` gave back unchanged keeps its place.
        if view is not base:
            moved = form.offset * base.itemsize if isinstance(form.offset, symbols.Size) else moved
            self._places[id(view)] = view, Place(root, offset + moved, form._replace(offset=0))
        return True

    def _form(self, x: Tensor) -> Geometry:
        form = self._place(x).geometry
        if form is None or not x.numel():
            raise NoRule
        return form

    def _geometry(self, x: Tensor, arguments: Any, rule: Callable[[], Geometry], moved: int = 0) -> Geometry:
        """By the rule, if there is one and torch agreed with it. Else all that went into `x` is pinned."""
        found = forms.geometry_of(x)
        if not self._is_symbolic:
            return found
        with contextlib.suppress(NoRule, KeyError, TypeError):
            form = rule()
            if x.numel() and symbols.value_of(form) == found._replace(offset=moved / x.itemsize):
                # Torch has rules of its own for sizes of 0 and 1.
                return form._replace(shape=tuple(n if n > 1 else int(n) for n in form.shape))
        args, kwargs = arguments
        symbols.pinned(
            [arguments, *(self._place(t).geometry for t in _tensors_in((*args, *kwargs.values())))]
        )
        return found

    def _launch(self, kernel: jit.Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with torch._C.DisableTorchFunction():
            given, constants = jit.complete(kernel, args, kwargs)
            constants = symbols.pinned(constants)
            _, plan = jit.launch(kernel, symbols.value_of(given), constants)
            tensors = [x for x in given if isinstance(x, Tensor)]
            if (
                self.script
                and plan
                and all(id(x) in self._places for x in tensors)
                and self._is_on_own_stream()
            ):
                places = list(map(self._place, tensors))
                reading = forms.read(kernel, given, constants, places)
                self.script.steps.append(Launch(plan, places, reading, is_ours(kernel)))
            else:
                self.script = None

    def _note_results(self, script: Script, result: Any) -> bool:
        is_delegated = any(isinstance(step, Delegate) for step in script.steps)
        if is_delegated and len(script.steps) > 1:
            return False
        for x in result if isinstance(result, (tuple, list)) else [result]:
            if x is None:
                script.results.append(None)
                continue
            if id(x) not in self._places:
                return False
            place = self._places[id(x)][1]
            root = script.roots[place.root]
            if x is not root and (is_delegated or place.root < self._given or x.dtype != root.dtype):
                return False
            script.results.append((x, place))
        return True

    def _current_stream(self) -> int:
        device = self._device
        return torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else 0

    def _is_on_own_stream(self) -> bool:
        return self._current_stream() == self._stream


class _State(threading.local):
    recorder: Recorder | None = None


_state = _State()


def current_recorder() -> Recorder | None:
    return _state.recorder


def is_ours(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("tilewright.")


def _tensors_in(values: Sequence[Any]) -> list[Tensor]:
    found = []
    for x in values:
        if isinstance(x, (tuple, list)):
            found += _tensors_in(x)
        elif isinstance(x, slice):
            found += _tensors_in((x.start, x.stop, x.step))
        elif isinstance(x, Tensor):
            found.append(x)
    return found


def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return str(getattr(func.__self__, "__name__", ""))
    # A registered operator may have any name, such as one of the harmless ones.
    return "" if isinstance(func, (torch._ops.OpOverloadPacket, torch._ops.OperatorBase)) else str(name)
