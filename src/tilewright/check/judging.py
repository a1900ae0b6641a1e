"""Judges one call of a candidate by the same call of the reference."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

import torch

from tilewright.check import tolerance
from tilewright.check.pair import Pair
from tilewright.check.processes import CHUNK, Worker, WorkerError
from tilewright.check.recipes import Recipe
from tilewright.check.results import CannotTell, Wrong
from tilewright.check.tolerance import Expected, Finding
from tilewright.workers import Message

FEW = 32  # an output of fewer elements says little about its own typical size
_RARE = 0.01  # the share of the elements that could lie at a threshold
_NEARBY = {"above": (2, 1024), "below": (-2, -1024)}  # steps for narrow and wide inputs: about the tolerance
_LATE_SECONDS = 0.1


def verify(pair: Pair, worker: Worker, answer: Message, recipe: Recipe) -> float:
    """Judges a call that a candidate has just made."""
    return judge(pair, worker, answer, pair.call(pair.reference, recipe), [recipe])


def judge(pair: Pair, worker: Worker, answer: Message, truth: Message, recipes: Sequence[Recipe]) -> float:
    """Judges the last call of both, whose state comes from these calls. Gives the largest error."""
    check_conduct(answer, truth)
    outputs = list(expected(pair))
    for name in truth["changed"].keys() - answer["changed"].keys():
        if not any(x.name in truth["structure"] for x in outputs):
            raise Wrong(f"the reference's result is its change to {name}, which the candidate left alone")
        outputs = [x for x in outputs if x.name != name]
    findings = _compare(pair, worker, outputs, recipes)
    error = max((x.error for x in findings.values()), default=0)
    if failure := next((x.failure for x in findings.values() if x.failure), None):
        time.sleep(_LATE_SECONDS)
        if worker.ask("is_late")["late"]:
            raise Wrong("the outputs went on changing after the call returned: a thread was not joined")
        if pair.traits.is_random:
            raise CannotTell(f"the reference draws random numbers even in eval mode, and {failure}")
        raise Wrong(failure, error)
    if vague := next((name for name, x in findings.items() if x.is_mostly_noise), None):
        raise CannotTell(f"the reference's '{vague}' is mostly rounding error: in float64 it is another")
    return error


def judge_buffers(pair: Pair, recipes: Sequence[Recipe]) -> str | None:
    """Judges what the last call did to buffers. Gives a doubt if one is missing, or differs from a guess."""
    changed, missing = pair.read_buffers()
    if not changed:
        return None
    found = {x.name.removeprefix("buffer "): x for x in expected(pair)}
    for path, x in found.items():
        # A mean can be all rounding error, as that of normalised values is. Its scale is their deviation.
        if "mean" in path and (variance := found.get("var".join(path.rsplit("mean", 1)))):
            found[path] = replace(x, typical=max(x.typical, variance.typical**0.5))
    findings = _compare(
        pair, pair.candidate, [x for path, x in found.items() if path not in missing], recipes
    )
    for name, finding in findings.items():
        if finding.failure and pair.is_matched(name.removeprefix("buffer ")) and not pair.traits.is_random:
            raise Wrong(f"the candidate does not update a buffer as the reference does: {finding.failure}")
    unsure = missing + [name.removeprefix("buffer ") for name, x in findings.items() if x.failure]
    if unsure:
        return (
            f"the reference updates the buffer {unsure[0]}, and none of the candidate's is seen to follow it"
        )
    return None


def check_conduct(answer: Message, truth: Message) -> None:
    """All that can be told of a call without reading its values."""
    for name, label in truth["structure"].items():
        if (found := answer["structure"].get(name)) != label:
            raise Wrong(f"{name} is {found} and should be {label}")
    for name, label in answer["changed"].items():
        if truth["changed"].get(name) != label:
            raise Wrong(f"the candidate changed {name}, and the reference does not")
    for name in answer["recycled"]:
        if name not in truth["recycled"]:
            raise Wrong(f"the memory of {name} is recycled: a call overwrote the result of the one before")


def expected(pair: Pair) -> Iterator[Expected]:
    """The reference's last outputs, and the inputs that it changed."""
    for name, x in pair.profile().items():
        dtype = getattr(torch, x["dtype"])
        read = reader(pair, pair.reference, "outputs", name, dtype)
        yield Expected(name, dtype, tuple(x["shape"]), x["typical"], x["fill"], x["peak"], read)


def reader(pair: Pair, worker: Worker, slot: str, name: str, dtype: torch.dtype) -> tolerance.Reader:
    def read(start: int, stop: int) -> torch.Tensor:
        data, is_large = worker.read(slot, name, start, stop), stop - start > CHUNK // 4
        if len(data) != (stop - start) * dtype.itemsize:
            raise WorkerError(worker.role, "refused", f"sent {len(data):,} bytes that are not {name}")
        return torch.frombuffer(data, dtype=dtype).to(pair.setup.device if is_large else "cpu")

    return read


def _compare(
    pair: Pair, worker: Worker, outputs: list[Expected], recipes: Sequence[Recipe]
) -> dict[str, Finding]:
    """Each run of the reference in float64 only widens the tolerance, so none is made until it is needed."""
    findings: dict[str, Finding] = {}

    def failing(outputs: list[Expected]) -> list[Expected]:
        for x in outputs:
            read = reader(pair, worker, "outputs", x.name, x.dtype)
            findings[x.name] = tolerance.compare(x, read, pair.config, given=pair.is_given(recipes[-1]))
        return [x for x in outputs if findings[x.name].failure]

    if not (failed := failing(outputs)) or pair.traits.is_random:
        return findings
    # A step of a narrow dtype is much. It shows how ill-conditioned large inputs are, and where indices tie.
    is_sensitive = recipes[-1].scale > 1 or not all(x.dtype.is_floating_point for x in failed)
    exact = _in_float64(pair, "exact", failed, recipes, (is_sensitive, 1))
    if len(exact) < len(failed):
        pair.note("The reference does not run in float64, so its own error is not in the tolerance.")
    failed = failing([replace(x, exact=exact.get(x.name)) for x in _with_sizes(pair, failed, recipes[-1])])
    if failed and all(x.exact and findings[x.name].wrong <= x.count * _RARE for x in failed):
        runs = [_in_float64(pair, slot, failed, recipes, steps) for slot, steps in _NEARBY.items()]
        failing([replace(x, nearby=tuple(run[x.name] for run in runs if x.name in run)) for x in failed])
    for slot in ("exact", *_NEARBY):
        pair.reference.ask("drop", slot=slot)
    return findings


def _in_float64(
    pair: Pair, slot: str, outputs: list[Expected], recipes: Sequence[Recipe], steps: tuple[float, float]
) -> dict[str, tolerance.Reader]:
    names = pair.reference.ask("exact", slot=slot, recipes=list(map(asdict, recipes)), steps=steps)["names"]
    return {
        x.name: reader(
            pair, pair.reference, slot, x.name, torch.float64 if x.dtype.is_floating_point else x.dtype
        )
        for x in outputs
        if x.name in names
    }


def _with_sizes(pair: Pair, outputs: list[Expected], recipe: Recipe) -> list[Expected]:
    """A lone sum can be near zero by chance, so small outputs take their typical size from other draws."""
    sizes: Message = {}
    if any(x.count < FEW for x in outputs):
        with contextlib.suppress(WorkerError):
            seeds = [pair.config.seed + i for i in range(2, 6)]
            sizes = pair.reference.ask("typical_sizes", recipe=asdict(recipe), seeds=seeds)
    return [replace(x, typical=max(x.typical, sizes.get(x.name, 0))) if x.count < FEW else x for x in outputs]
