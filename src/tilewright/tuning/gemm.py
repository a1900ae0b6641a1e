"""Tunes the library's dense GEMM, among the candidates that `tw.auto` ranks."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from torch import Tensor

from tilewright import ir
from tilewright.ops.gemm import heuristics, launch, tuned
from tilewright.ops.gemm.heuristics import Choice, Problem
from tilewright.runtime import executors, hooks, jit, records, targets
from tilewright.tuning import job, search
from tilewright.tuning.space import Settings
from tilewright.tuning.worker import Built

Launch = tuple[jit.Kernel, tuple[Any, ...], dict[str, Any]]


def tune(a: Tensor, b: Tensor, settings: Settings, *, again: bool = False) -> records.Record:
    """For `a @ b`, whose batch axes must be equal. Each candidate is checked against a float64 GEMM."""
    out = a.new_empty((*a.shape[:-1], b.shape[-1]))
    executor = targets.executor(None, str(a.device))
    if records.device_name(executor) is None or executors.is_debugging():
        raise ir.ArgumentError("only the cuda and cpu targets can be tuned, and not in debug mode")
    problem, (*repacks, (kernel, args, kwargs)) = _launches(a, b, out, None)
    for repack in repacks:
        jit.resolve(*repack).run()
    arrays = kernel._read(*kernel._complete(args, kwargs)).arrays

    def build(choice: Choice) -> Built:
        return job.built(*_launches(a, b, out, choice)[1][-1], executor)

    def reference(copies: dict[str, Tensor]) -> None:
        left, right, result = copies.values()
        result.copy_(left.double() @ right.double())

    builders = {label: functools.partial(build, x) for label, x in tuned.choices(problem).items()}
    originals = dict(zip((x.name for x in arrays), args, strict=False))
    key, settings = tuned.key_of(problem, a.device), dataclasses.replace(settings, reference=reference)
    try:
        return search.run(
            job.Job(key, executor, None, arrays, originals, builders, settings), again=again, resume=True
        )
    finally:
        tuned.forget()


def _launches(a: Tensor, b: Tensor, out: Tensor, choice: Choice | None) -> tuple[Problem, list[Launch]]:
    """What the GEMM would launch with this choice, or else the model's."""
    problems: list[Problem] = []
    launches: list[Launch] = []

    def choose(problem: Problem, device: object) -> Choice:
        problems.append(problem)
        return choice or heuristics.choose(problem)

    with hooks.intercept(lambda *launch: launches.append(launch)):
        launch.multiply(a, b, out, choose=choose)
    return problems[0], launches
