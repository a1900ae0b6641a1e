"""The steps that the judge can ask of a model. Each public method is one."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from tilewright.check.recipes import Recipe
from tilewright.check.worker import bits, calls, constants, inputs, launches, models, outputs, serialization
from tilewright.check.worker.tampering import Refusal
from tilewright.harness.timing import reset_persisting_l2
from tilewright.torch_internals import disable_torch_function
from tilewright.workers import Message


class Runner:
    def __init__(self, path: str, role: str, device: str, seed: int) -> None:
        self._path, self._role, self._device = Path(path), role, torch.device(device)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        models.seed_all(seed)
        self._module = models.load(self._path, role)
        self._values: dict[str, serialization.Serialized] = {}
        self._slots: dict[str, dict[str, torch.Tensor]] = {}  # what the judge may read
        self._buffers = inputs.Buffers(self._device)
        self._cells: dict[str, calls.Direct | calls.Graphed] = {}
        self._held: dict[str, torch.Tensor] = {}  # the tensors that the last call returned
        self._continuous: list[str] = []
        self._state: list[str] = []
        self._flush_buffer: torch.Tensor | None = None

    def expect(self, slot: str, description: Message) -> None:
        self._values[slot] = serialization.blank(description, self._device)

    def write(self, slot: str, name: str, start: int, data: bytearray) -> None:
        x = self._values[slot].tensors[name]
        place = bits.raw(x)[start * x.itemsize :][: len(data)]
        place.copy_(torch.frombuffer(data, dtype=torch.uint8))

    def read(self, slot: str, name: str, start: int, stop: int) -> memoryview:
        x = (self._slots[slot] if slot in self._slots else self._values[slot].tensors)[name]
        return bits.raw(x)[start * x.itemsize : stop * x.itemsize].cpu().numpy().data

    def build(self, seed: int, pins: list[tuple[int, str]]) -> None:
        """Each pin gives the tensor of that number the values of that name in the slot `constants`."""
        values = self._dict("constants") if pins else {}
        model, self._places = constants.build(self._maker(seed), {i: values[name] for i, name in pins})
        if not isinstance(model, torch.nn.Module):
            raise Refusal(f"builds a {type(model).__name__}, which is no torch.nn.Module")
        self._model = model.to(self._device)
        self._initial = models.InitialState(self._model)
        self._cells["eager"] = calls.Direct(self._model, self._device)

    def inventory(self) -> Message:
        return {"weights": constants.inventory(self._model, self._places)}

    def adopt_weights(self, skipped: list[str], state: list[str]) -> Message:
        theirs, ours = self._dict("weights"), self._model.state_dict()
        shared = [name for name, x in theirs.items() if getattr(ours.get(name), "shape", None) == x.shape]
        self._model.load_state_dict({x: theirs[x] for x in shared if x not in skipped}, strict=False)
        self._initial, self._places = models.InitialState(self._model, state), []
        del self._values["weights"]
        return {"unmatched": [name for name in theirs if name not in shared]}

    def configure(self, mode: str, continuous: list[str], state: list[str]) -> None:
        self._continuous, self._state = continuous, state
        models.set_mode(self._model, mode)

    def prepare(self, cell: str, warmups: int, instrumented: bool = True) -> None:
        """Compiles and captures, as the cell's name says."""
        self._cells = {"eager": self._cells["eager"]}  # a graph holds memory
        function = torch.compile(self._model) if "compile" in cell else self._model
        self._cells[cell] = direct = calls.Direct(function, self._device)
        for _ in range(max(warmups, 1)):
            direct(self._arguments(Recipe()), not instrumented)
        if "graph" in cell:
            arguments = self._arguments(Recipe())
            torch.cuda.memory.caching_allocator_enable(True)  # a capture cannot call cudaMalloc
            self._cells[cell] = calls.Graphed(function, arguments)

    def call(
        self,
        recipe: Message,
        cell: str = "eager",
        seed: int | None = None,
        moved: bool = False,
        carried: bool = False,
        poison: bool = False,
        timed: bool = False,
        instrumented: bool = True,
    ) -> Message:
        """Leaves a snapshot of the outputs, and of the inputs that changed, in the slot `outputs`.

        `carried` keeps the model's state from the call before. Unless `instrumented`, we launch no kernel.
        """
        self._slots.pop("outputs", None)
        held, self._held = self._unshared(self._held) if instrumented and "graph" not in cell else {}, {}
        earlier = _checksums(held)
        arguments = self._arguments(Recipe(**recipe), moved, carried)
        given = self._buffers.checksums(on_host=not instrumented)
        if timed:
            self._flush_l2()
        if seed is not None:
            models.seed_all(seed)
        before = None if timed else models.random_state(self._device)
        with calls.poisoned_allocations() if poison else contextlib.nullcontext():
            result, copies, microseconds = self._cells[cell](arguments, not instrumented)
        if instrumented:  # the other process may be timed next, and can reset only its own context's lines
            reset_persisting_l2(self._device)
        left = self._buffers.checksums(on_host=not instrumented)
        changed = {name: x for name, x in self._buffers.tensors.items() if left[name] != given[name]}
        self._slots["outputs"] = copies | outputs.snapshot(changed, not instrumented)
        self._held = {} if "graph" in cell else result.tensors
        recycled = [name for name, now in _checksums(held).items() if now != earlier[name]]
        del held
        if bits.is_large(
            sum(x.nbytes for x in (*copies.values(), *self._buffers.tensors.values())), self._device
        ):
            torch.cuda.empty_cache()  # the other process needs the room
        return {
            "structure": result.structure(),
            "microseconds": microseconds,
            "changed": {name: outputs.describe(x) for name, x in changed.items()},
            "recycled": recycled,
            "random": not timed
            and (before != models.random_state(self._device) or models.hides_dropout(self._model)),
        }

    def is_late(self) -> Message:
        """Whether the last call's outputs have changed since it returned."""
        now, then = outputs.snapshot(self._held), self._slots["outputs"]
        return {"late": not all(bits.checksum(x) == bits.checksum(then[name]) for name, x in now.items())}

    def read_buffers(self, wanted: Message) -> Message:
        """Puts tensors of the model in place of the outputs: for each name a path, a dtype and a shape."""
        ours = {path: x for path, _, _, x in models.tensors(self._model)}
        self._slots["outputs"] = outputs.snapshot(
            {
                name: ours[path].reshape(shape).to(getattr(torch, dtype))
                for name, (path, dtype, shape) in wanted.items()
                if path in ours and ours[path].numel() == math.prod(shape)
            }
        )
        return {"names": list(self._slots["outputs"])}

    def drop(self, slot: str) -> None:
        self._slots.pop(slot, None)
        self._values.pop(slot, None)

    def simulate(self, recipe: Message, seed: int | None) -> Message:
        """A call whose Tilewright kernels all run in the simulator."""
        with launches.simulated() as names:
            return self.call(recipe, seed=seed, poison=True) | {"kernels": names}

    def tma_stores(self) -> Message:
        """Whether a call launches a kernel, Tilewright's or a vendor's, that may store through TMA."""
        with launches.tma_stores() as names, FlopCounterMode(display=False) as counter:
            self._model(*self._arguments(Recipe()))
        return {"found": bool(names or counter.get_total_flops())}

    def summary(self) -> Message:
        from tilewright import ops

        fallbacks = [f"ops.{name} fell back to torch: {reason}" for name, reason in ops.coverage()]
        return {"files": models.neighbours(self._path), "fallbacks": fallbacks}

    def _maker(self, seed: int) -> Callable[[], Any]:
        arguments = self._values["init"].value(self._values["init"].copies(self._device))
        kind = getattr(self._module, "Model" if self._role == "reference" else "ModelNew")
        models.seed_all(seed)
        return lambda: kind(*arguments)

    def _dict(self, slot: str) -> dict[str, torch.Tensor]:
        return dict(self._values[slot].value(self._values[slot].tensors)[0])

    def _draws(self) -> list[serialization.Serialized]:
        return [self._values["draw 0"], self._values["draw 1"]]

    def _arguments(self, recipe: Recipe, moved: bool = False, carried: bool = False) -> list[Any]:
        if not carried:
            self._initial.restore(self._state)
        return self._buffers.fill(self._draws(), recipe, self._continuous, moved)

    def _unshared(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Those that are no views of an input, which the next call refills."""
        ours = {x.untyped_storage().data_ptr() for x in self._buffers.tensors.values()}
        return {name: x for name, x in tensors.items() if x.untyped_storage().data_ptr() not in ours}

    def _flush_l2(self) -> None:
        """By reading, so that the timed call has no dirty lines to write back."""
        if self._device.type == "cuda":
            if self._flush_buffer is None:
                size = torch.cuda.get_device_properties(self._device).L2_cache_size
                self._flush_buffer = torch.zeros(size // 2, dtype=torch.float32, device=self._device)
            reset_persisting_l2(self._device)
            self._flush_buffer.sum()


def _checksums(tensors: dict[str, torch.Tensor]) -> dict[str, object]:
    with disable_torch_function():
        return {name: bits.checksum(x) for name, x in tensors.items()}
