"""What to check: a kernel, a description of its arguments, and the golden function."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import torch

from tilewright.harness.comparators import Comparator, TopK
from tilewright.ir import ArgumentError
from tilewright.language import nesting
from tilewright.language.signatures import signature_of
from tilewright.runtime.jit import Kernel

Initialiser = Callable[[tuple[int, ...]], torch.Tensor] | torch.Tensor | float | None
"""A function of the shape such as `torch.rand`, the values themselves, or None for random ones."""


@dataclass(frozen=True, eq=False)
class TensorSpec:
    shape: Sequence[int]
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        if not isinstance(self.shape, Sequence) or not all(type(n) is int and n >= 0 for n in self.shape):
            raise ArgumentError(f"a shape must be a tuple of sizes, not {self.shape!r}")
        if not isinstance(self.dtype, torch.dtype):
            raise ArgumentError(f"a spec's dtype must be torch's, as in torch.float32, not {self.dtype!r}")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Input(TensorSpec):
    """A tensor that the kernel reads, and must leave as it was."""

    init: Initialiser = field(default=None, kw_only=True)


@dataclass(frozen=True, eq=False)
class Output(TensorSpec):
    """A tensor that starts poisoned, so the kernel must write all of it."""

    compare: Comparator | TopK | None = field(default=None, kw_only=True)


@dataclass(frozen=True, eq=False)
class InOut(Input, Output):
    """A tensor that the kernel updates: it starts as an input does, and is judged as an output."""


@dataclass(frozen=True, eq=False)
class Case:
    """One call of a kernel, and what it should compute.

    `arguments` maps the kernel's parameters to specs, numbers or None, or to lists of those. `golden` takes
    all but the `Output`s in that order, with floating tensors as float64 on the CPU, and returns the outputs
    in order.
    """

    kernel: Kernel
    arguments: Mapping[str, Any]
    golden: Callable[..., Any]
    _: KW_ONLY
    constants: Mapping[str, Any] = field(default_factory=dict)
    flops: float | None = None
    """The work of one call. Without it, a benchmark reports the rate at which the tensors' bytes move."""
    peer: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None
    """What a benchmark times in place of `golden`, or several by name. Each takes the kernel's arguments."""
    name: str = ""
    seed: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.kernel, Kernel):
            raise ArgumentError(f"a case needs a function marked @tw.jit, not {self.kernel!r}")
        object.__setattr__(self, "name", self.name or vars(self.kernel)["__name__"])
        if not isinstance(self.arguments, Mapping):
            raise ArgumentError(f"{self.name}: the arguments must be a dict from parameter names to specs")
        for name, x in self.flat.items():
            if not (x is None or isinstance(x, Input | Output | int | float)):
                raise ArgumentError(
                    f"{self.name}: '{name}' must be an Input, Output, InOut, number or None, "
                    f"not {type(x).__name__}",
                    hint="To pass given values, use Input(x.shape, x.dtype, init=x).",
                )
        for name, x in self.arguments.items():
            if len({item in self.given for item in nesting.flattened([(name, x)])}) > 1:
                raise ArgumentError(f"{self.name}: '{name}' must hold only Outputs, or none")
            if name in self.constants:
                raise ArgumentError(f"{self.name}: '{name}' is both an argument and a constant")
        if "tilewright" in self.peers or not all(map(callable, self.peers.values())):
            raise ArgumentError(
                f"{self.name}: peer= takes a function, or a dict of them with names other than 'tilewright'"
            )
        if not self.outputs:
            raise ArgumentError(
                f"{self.name}: no argument is an Output or InOut, so nothing would be checked"
            )
        for top in (spec.compare for spec in self.outputs.values() if isinstance(spec.compare, TopK)):
            if isinstance(top.scores, str) and not isinstance(self.flat.get(top.scores), Input):
                raise ArgumentError(f"{self.name}: TopK ranks '{top.scores}', which is not an input")
            if top.values is not None and top.values not in self.outputs:
                raise ArgumentError(f"{self.name}: TopK's values '{top.values}' are not an output")

    @cached_property
    def flat(self) -> dict[str, TensorSpec | float | None]:
        """The arguments, with each item of a list under a name such as `grads[2]`."""
        return nesting.flattened(self.arguments.items())

    def nested(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Values for some of `flat`, by parameter and in the lists that those take."""
        whole = [
            name
            for name, x in self.arguments.items()
            if nesting.flattened([(name, x)]).keys() <= values.keys()
        ]
        return {
            name: nesting.mapped(lambda item, _: values[item], name, self.arguments[name]) for name in whole
        }

    @property
    def outputs(self) -> dict[str, Output]:
        return {name: x for name, x in self.flat.items() if isinstance(x, Output)}

    @property
    def peers(self) -> Mapping[str, Callable[..., Any]]:
        if self.peer is None:
            return {}
        return self.peer if isinstance(self.peer, Mapping) else {"torch": self.peer}

    @cached_property
    def given(self) -> dict[str, Input | float | None]:
        """The arguments that have a value before the call."""
        return {
            name: x for name, x in self.flat.items() if isinstance(x, Input) or not isinstance(x, TensorSpec)
        }


def make_inputs(case: Case) -> dict[str, Any]:
    """The same values on every run. Each tensor has its own seed, so adding one leaves the others alone."""
    inputs: dict[str, Any] = dict(case.given)
    for name, spec in case.given.items():
        if isinstance(spec, Input):
            digest = hashlib.sha256(f"{case.seed} {name}".encode()).digest()
            with torch.random.fork_rng(devices=[]), torch.device("cpu"):
                torch.default_generator.manual_seed(int.from_bytes(digest[:4]))
                inputs[name] = _initial_value(name, spec)
    return inputs


def widened(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Copies for a golden function, which may then change them freely."""
    return {name: _wide(x) if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}


def golden_outputs(case: Case, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    _check_signature(case)
    returned = case.golden(*case.nested(widened(inputs)).values())
    values = list(nesting.flattened([("", returned)]).values())
    if len(values) != len(case.outputs):
        raise ArgumentError(
            f"{case.name}: the golden function must return a tensor for each of {', '.join(case.outputs)}, "
            f"but returned {len(values)}"
        )
    expected = {}
    for (name, spec), x in zip(case.outputs.items(), values, strict=True):
        if not isinstance(x, torch.Tensor) or x.shape != tuple(spec.shape):
            found = f"shape {tuple(x.shape)}" if isinstance(x, torch.Tensor) else type(x).__name__
            raise ArgumentError(
                f"{case.name}: '{name}' has shape {tuple(spec.shape)}, but the golden function gave {found}"
            )
        expected[name] = x.detach().to("cpu", torch.float64 if spec.dtype.is_floating_point else x.dtype)
    return expected


def _check_signature(case: Case) -> None:
    names = case.nested(case.given)
    try:
        signature_of(case.golden).bind(*names)
    except ValueError:  # torch's own functions have no signature
        return
    except TypeError as error:
        raise ArgumentError(
            f"{case.name}: the golden function is called with ({', '.join(names)}): {error}"
        ) from None


def _wide(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=True)


def _initial_value(name: str, spec: Input) -> torch.Tensor:
    shape = tuple(spec.shape)
    if spec.init is None:
        return _random(shape, spec.dtype)
    if isinstance(spec.init, int | float):
        return torch.full(shape, spec.init, dtype=spec.dtype)
    x = spec.init(shape) if callable(spec.init) else spec.init
    if not isinstance(x, torch.Tensor) or x.shape != shape:
        found = f"shape {tuple(x.shape)}" if isinstance(x, torch.Tensor) else type(x).__name__
        raise ArgumentError(f"'{name}' has shape {shape}, but its initialiser gave {found}")
    return x.detach().to("cpu", spec.dtype).contiguous()


def _random(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=dtype if dtype == torch.float64 else torch.float32).to(dtype)
    low, high = (0, 2) if dtype == torch.bool else (-100 * dtype.is_signed, 100)
    return torch.randint(low, high, shape).to(dtype)
