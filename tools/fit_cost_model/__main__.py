"""Fits the constants of the cost model of `tw.auto`.

python -m tools.fit_cost_model measure timings.json    # on a Hopper GPU; a few minutes
python -m tools.fit_cost_model fit [timings.json ...]  # anywhere; by default, to those in recorded/

With --no-dots, both are for the model of loops without dots.
"""

from __future__ import annotations

import itertools
import json
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
import typer

from tilewright import passes
from tilewright.bench.reductions import KERNELS
from tilewright.passes.auto import cost_model, streams
from tilewright.runtime import targets
from tilewright.runtime.files import write_atomically
from tools.fit_cost_model.fit import Problem, Timed
from tools.fit_cost_model.fused import KINDS, FusedCase, fused_cases
from tools.fit_cost_model.timings import (
    AnyCase,
    Bench,
    Case,
    RowCase,
    cases,
    kernel_with,
    row_cases,
    worth_timing,
)

RECORDED = Path(__file__).parent / "recorded"
app = typer.Typer(help=__doc__, add_completion=False)


def save(path: Path, device: str, bandwidth: float, timings: Mapping[AnyCase, Mapping[str, float]]) -> None:
    """A line for each case. A time of 0 stands for a tiling that was not timed."""
    labels = sorted({label for own in timings.values() for label in own})
    rows = [[*case, [own.get(x, 0) for x in labels]] for case, own in timings.items()]
    found = {"device": device, "bandwidth": bandwidth, "tilings": labels, "microseconds": rows}
    write_atomically(path, json.dumps(found, separators=(",", ":")).replace("]],", "]],\n").encode())


def load(path: Path, dots: bool) -> list[Timed]:
    found = json.loads(path.read_text())
    chip = replace(passes.architecture("sm_90a"), bandwidth=found["bandwidth"])
    timed: list[Timed] = []
    for *fields, times in found["microseconds"]:
        case = (FusedCase if fields[0] in KINDS else Case if dots else RowCase)(*fields)
        timed.append((chip, case, {label: x for label, x in zip(found["tilings"], times, strict=True) if x}))
    return timed


@app.command()
def measure(path: Path, count: int = 200, seconds: float = 60, dots: bool = True) -> None:
    """Times the tilings at `count` random shapes of each kernel and layout."""
    bench, chip = Bench(), targets.chip_of("cuda")
    for seed, kind in enumerate(("nk", "kn", *KINDS) if dots else KERNELS):
        found: Iterator[AnyCase] = (fused_cases if kind in KINDS else cases if dots else row_cases)(
            seed, kind
        )
        for case in itertools.islice(found, count):
            bench.add(case, {str(x): kernel_with(case.kernel, x) for x in worth_timing(case, chip)})
    save(path, torch.cuda.get_device_name(), chip.bandwidth, bench.run(seconds))


@app.command()
def fit(paths: Annotated[list[Path] | None, typer.Argument()] = None, dots: bool = True) -> None:
    """Prints the constants, and what choosing by the model loses against the fastest tiling."""
    paths = paths or sorted((RECORDED if dots else RECORDED / "no-dots").glob("*.json"))
    timings = [x for path in paths for x in load(path, dots)]
    present = cost_model.COSTS if dots else streams.COSTS
    whole, held_out = Problem(timings), Problem(timings[::4])
    others = Problem([x for i, x in enumerate(timings) if i % 4])
    costs = whole.fitted(present)
    for name, value in costs._asdict().items():
        print(f"{name} = {value}")
    for name, losses in (
        ("the present constants", whole.losses(present)),
        ("these", whole.losses(costs)),
        ("a fit to three quarters, on the other quarter", held_out.losses(others.fitted(present))),
    ):
        print(
            f"{name}: {statistics.geometric_mean(losses) - 1:.1%} on average, {max(losses) - 1:.1%} at most"
        )


if __name__ == "__main__":
    app()
