"""The steps that only a reference takes: it supplies arguments and weights, and measures its own noise."""

from __future__ import annotations

import contextlib
import copy
import math
import traceback
from collections.abc import Iterator

import torch
from torch.utils.flop_counter import FlopCounterMode

from tilewright.check.recipes import Recipe
from tilewright.check.worker import bits, constants, inputs, models, outputs, serialization
from tilewright.check.worker.gates import TINY, Gates
from tilewright.check.worker.runner import Runner
from tilewright.check.worker.tampering import Refusal
from tilewright.workers import Message


class Reference(Runner):
    def draw(self, slot: str, seed: int) -> Message:
        self._values[slot] = self._drawn("get_init_inputs" if slot == "init" else "get_inputs", seed)
        return self._values[slot].description()

    def weights(self) -> Message:
        state = {name: x for name, x in self._model.state_dict().items() if isinstance(x, torch.Tensor)}
        self._values["weights"] = serialization.pack([state], self._device)
        return self._values["weights"].description()

    def find_constants(self, paths: list[str], seed: int) -> Message:
        """Of these tensors, those to vary, each with whether a right candidate might rely on its values.

        Also the untested: others that are at least partly constant, such as masks.
        """
        wanted = set(paths)
        ours = [(path, name, x) for path, _, name, x in models.tensors(self._model) if path in wanted]
        found = {
            path: isinstance(x, torch.nn.Parameter) and not x.requires_grad
            for path, name, x in ours
            if constants.starts_constant(name, x)
        }
        rest = {path: x for path, name, x in ours if path not in found and name != "num_batches_tracked"}
        reseeded = {path: x for path, _, _, x in models.tensors(self._maker(seed)())} if rest else {}
        masks, untested = [x for x in rest.values() if not x.requires_grad], []
        self._elements: dict[str, torch.Tensor] = {}
        for path, x in rest.items():
            if (elements := constants.constant_elements(x, reseeded.get(path))) is not None:
                if (
                    isinstance(x, torch.nn.Parameter)
                    and x.requires_grad
                    and not constants.is_pruned(x, masks)
                ):
                    found[path], self._elements[path] = True, elements
                else:
                    untested.append(path)
        return {"varied": found, "untested": untested}

    def find_gates(self, paths: list[str]) -> Message:
        """Those of these tensors that hold one value, which switches work off or makes a scaling idle."""
        ours = {path: x for path, _, _, x in models.tensors(self._model) if path in paths}
        if not (uniform := {path: x for path, x in ours.items() if constants.is_uniform(x)}):
            return {"paths": []}
        gates = self._gates(uniform)
        # A whole number that Python reads is more likely a position.
        read = {
            x for x in gates.read if ours[x].is_floating_point() and ours[x].flatten()[0].item() in (0, 1)
        }
        return {"paths": sorted({path for path, _ in gates.shut} | gates.neutral | read)}

    def vary_constants(self, paths: list[str], seed: int, negated: list[str] | None) -> Message:
        """Leaves other values in the slot `constants`, for those that the model can take.

        Also gives those that still shut a gate, and those that the other sign might open. With `negated`,
        the values are the present ones, with these negated.
        """
        self._initial.restore(self._state)
        ours = {path: x for path, _, _, x in models.tensors(self._model)}
        if negated is None:
            varied = constants.varied({path: ours[path] for path in paths}, self._elements, seed)
        else:
            varied = {path: -ours[path] if path in negated else ours[path].clone() for path in paths}

        def count_nonfinite(values: dict[str, torch.Tensor]) -> float:
            arguments = self._arguments(Recipe())
            try:
                with _assigned(ours, values):
                    result = outputs.snapshot(outputs.Outputs(self._model(*arguments)).tensors)
                return sum(outputs.profile(x)["nonfinite"] for x in result.values())
            except Exception:
                traceback.print_exc()
                return math.inf

        if count_nonfinite(varied) > (usual := count_nonfinite({})):
            # The exponent of a signed input must stay whole, and a covariance positive definite.
            shift = 1 if negated is None else 0
            choices = [(path, y) for path, x in varied.items() for y in ((ours[path] + shift).to(x.dtype), x)]
            varied = {path: x for path, x in choices if count_nonfinite({path: x}) <= usual}
        self._values["constants"] = serialization.pack([varied], self._device)
        signed = [path for path in varied if ours[path].is_signed()]
        nonpositive = {path for path in signed if ours[path].real.max() <= TINY}
        with _assigned(ours, varied):
            gates = self._gates({path: ours[path] for path in varied})
        return {
            "paths": list(varied),
            "description": self._values["constants"].description(),
            "shut": sorted(x for x in gates.shut if x[0] in signed),
            "one_sided": sorted((gates.partly_shut | (gates.read & nonpositive)) & set(signed)),
        }

    def changed_buffers(self) -> Message:
        """The dtype and shape of each one in `state_dict` that the last call changed."""
        saved = self._model.state_dict()
        # A norm's count of batches only weighs its running statistics, which are compared.
        paths = [x for x in self._state if x in saved and not x.endswith("num_batches_tracked")]
        return {x: [serialization.dtype_name(saved[x]), saved[x].shape] for x in self._initial.changed(paths)}

    def survey(self) -> Message:
        first, second = (draw.tensors for draw in self._draws())
        return {
            "continuous": [
                name
                for name, x in first.items()
                if inputs.is_continuous(x) and name in second and second[name].dtype == x.dtype
            ],
            "state": self._initial.changed(),
            "batch_norm": models.has_batch_norm(self._model),
        }

    def profile(self) -> Message:
        return {name: outputs.profile(x) for name, x in self._slots["outputs"].items()}

    def sample(self, count: int) -> Message:
        """Leaves about so many evenly spaced elements of each output in the slot `sample`."""
        self._slots["sample"] = {
            name: bits.raw(x).view(-1, x.itemsize)[:: x.numel() // count | 1].clone().view(x.dtype)
            for name, x in self._slots["outputs"].items()
            if x.numel()
        }
        return {name: len(x) for name, x in self._slots["sample"].items()}

    def keep(self, slot: str) -> None:
        self._slots[slot] = {name: x.cpu() for name, x in self._slots["outputs"].items()}

    def exact(self, slot: str, recipes: list[Message], steps: list[float]) -> Message:
        """Repeats the last calls in float64, or else float32, and leaves the result in a slot.

        Inputs are jittered by some steps of their dtype: the first number for 16 bits or less, or the second.
        """
        # The model is in the middle of a trial, so its state is put back only in a copy.
        for dtype in (torch.float64, torch.float32):
            try:
                model, initial = copy.deepcopy((self._model, self._initial))
                initial.restore(self._state)
                models.widen(model, dtype)
                for recipe in recipes:
                    exact = self._call_widened(model, dtype, Recipe(**recipe), steps)
            except Exception:
                traceback.print_exc()
                continue
            own = self._slots["outputs"]
            self._slots[slot] = {
                name: exact[name].double() if x.is_floating_point() else exact[name].to(x.dtype)
                for name, x in own.items()
                if name in exact and exact[name].shape == x.shape
            }
            return {"names": list(self._slots[slot])}
        return {"names": []}

    def typical_sizes(self, recipe: Message, seeds: list[int]) -> Message:
        """Each output's root mean square over other draws."""
        squares: dict[str, float] = {}
        model, initial = copy.deepcopy((self._model, self._initial))
        for seed in seeds:
            draws = [self._drawn("get_inputs", seed), self._drawn("get_inputs", seed + len(seeds))]
            arguments = inputs.Buffers(self._device).fill(draws, Recipe(**recipe), self._continuous)
            initial.restore(self._state)
            result = outputs.Outputs(model(*arguments))
            for name, x in outputs.snapshot(result.tensors).items():
                squares[name] = squares.get(name, 0) + outputs.profile(x)["typical"] ** 2
        return {name: (total / len(seeds)) ** 0.5 for name, total in squares.items()}

    def work(self) -> Message:
        """The bytes that a call takes and gives, and the FLOPs of its GEMMs and convolutions."""
        arguments = self._arguments(Recipe())
        with FlopCounterMode(display=False) as counter:
            result = outputs.Outputs(self._model(*arguments))
        given = list(self._buffers.tensors.values())
        tensors = [*given, *self._unshared(result.tensors).values()]
        return {
            "bytes": sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors),
            "flops": counter.get_total_flops(),
            "narrow": any(x.itemsize == 1 and x.dtype != torch.bool for x in given),
        }

    def _gates(self, tensors: dict[str, torch.Tensor]) -> Gates:
        arguments, gates = self._buffers.fill(self._draws(), Recipe(), self._continuous), Gates(tensors)
        try:
            with gates:
                self._model(*arguments)
        except Exception:  # what was seen until then still holds
            traceback.print_exc()
        return gates

    def _drawn(self, function: str, seed: int) -> serialization.Serialized:
        models.seed_all(seed)
        value = getattr(self._module, function)()
        if not isinstance(value, list | tuple):
            raise Refusal(f"must return a list from {function}(), not a {type(value).__name__}")
        return serialization.pack(list(value), self._device)

    def _call_widened(
        self, model: torch.nn.Module, dtype: torch.dtype, recipe: Recipe, steps: list[float]
    ) -> dict[str, torch.Tensor]:
        packed, tensors = self._draws()[recipe.draw], {}
        buffers = inputs.Buffers(self._device)
        buffers.fill(self._draws(), recipe, self._continuous)
        for name in packed.tensors:
            x = buffers.tensors.pop(name)
            tensors[name] = packed.empty_like(
                name, self._device, dtype if x.is_floating_point() else None
            ).copy_(x)
            if name in self._continuous:
                inputs.jitter(tensors[name], steps[x.itemsize > 2] * torch.finfo(x.dtype).eps)
        with _default_dtype(dtype):
            result = outputs.Outputs(model(*packed.value(tensors)))
        tensors |= {f"buffer {path}": x for path, _, _, x in models.tensors(model)}
        changed = {name: x for name, x in tensors.items() if name in self._slots["outputs"]}
        return outputs.snapshot(result.tensors | changed)


@contextlib.contextmanager
def _assigned(tensors: dict[str, torch.Tensor], values: dict[str, torch.Tensor]) -> Iterator[None]:
    before = {path: tensors[path].clone() for path in values}
    try:
        for path, x in values.items():
            tensors[path].copy_(x)
        yield
    finally:
        for path, x in before.items():
            tensors[path].copy_(x)


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
