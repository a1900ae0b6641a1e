"""Runs a case once, and judges all that the kernel did to its tensors."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from tilewright.harness import golden_files, platforms
from tilewright.harness.case import Case, TensorSpec, golden_outputs, make_inputs, widened
from tilewright.harness.comparators import TopK, judge
from tilewright.harness.compare import verdict
from tilewright.harness.explain import explain
from tilewright.harness.guard_bands import Guarded, changed, poisoned


class Mismatch(AssertionError):
    """A kernel's results are wrong. The message shows where."""


@dataclass(frozen=True)
class Checked:
    """A call that passed."""

    inputs: dict[str, Any] = field(repr=False)
    outputs: dict[str, torch.Tensor] = field(repr=False)
    errors: dict[str, float]
    """For each output, the norm of the difference over that of the golden value."""


def validate(
    case: Case,
    platform: str = "sim",
    *,
    device: int = 0,
    golden: str | os.PathLike[str] | None = None,
    save_golden: str | os.PathLike[str] | None = None,
) -> Checked:
    """Runs a case on a platform, and raises `Mismatch` unless every output is right and all else untouched.

    `golden` is a folder to replay inputs and golden outputs from, and `save_golden` one to save them in.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    place = platforms.torch_device(platform, device)
    before = {} if save_golden is None else golden_files.dependencies_of(case)
    if golden is None:
        inputs = make_inputs(case)
        expected = golden_outputs(case, inputs)
    else:
        inputs, expected = golden_files.load(case, Path(golden))
    if save_golden is not None:
        golden_files.save(case, Path(save_golden), inputs, expected, before)

    guarded = {
        name: Guarded(
            spec, inputs[name] if name in inputs else poisoned(case.outputs[name], expected[name]), place
        )
        for name, spec in case.flat.items()
        if isinstance(spec, TensorSpec)
    }
    arguments = case.nested({**inputs, **{name: x.tensor for name, x in guarded.items()}})
    case.kernel.on(platform)(**arguments, **case.constants)

    failures, tensors, errors = [], {}, {}
    for name, x in guarded.items():
        tensors[name], stray = x.read_back()
        if stray:
            failures.append(f"'{name}': {stray}")
        if name not in expected and (touched := changed(tensors[name], inputs[name])).any():
            comparison = verdict(tensors[name], inputs[name], touched, "of this input were changed")
            failures.append(explain(name, tensors[name], inputs[name], comparison))
    outputs = {name: tensors[name] for name in expected}
    for name, spec in case.outputs.items():
        if isinstance(spec.compare, TopK):
            comparison = spec.compare.judge(outputs[name], expected[name], widened(inputs), outputs)
        else:
            comparison = judge(spec.compare, outputs[name], expected[name])
        errors[name] = comparison.error
        if comparison.failure:
            failures.append(explain(name, outputs[name], expected[name], comparison))
    if failures:
        raise Mismatch("\n".join([f"{case.name} on {platform}: FAILED", *failures]))
    return Checked(inputs, outputs, errors)
