"""Runs the candidate's Tilewright kernels in the simulator, which finds races whatever the values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict

from tilewright.check import judging
from tilewright.check.pair import Pair
from tilewright.check.processes import WorkerError
from tilewright.check.recipes import Recipe
from tilewright.check.results import CannotRun, CheckResult, OutOfTime


def run(pair: Pair, result: CheckResult, parts: Sequence[str]) -> None:
    pair.open()
    # In a new process no operator has a plan yet, by which it would go round the simulator.
    worker, seconds = pair.new_candidate(), pair.config.tool_timeout_seconds
    try:
        worker.budget = seconds
        try:
            answer = worker.ask("simulate", recipe=asdict(Recipe()), seed=pair.call_seed)
        except WorkerError as error:
            if error.kind == "hung":
                raise OutOfTime("the simulator", seconds) from None
            raise
        worker.budget = None
        if not answer["kernels"]:
            raise CannotRun("the candidate launches no Tilewright kernel")
        judging.verify(pair, worker, answer, Recipe())
        result.detail = f"no fault in {', '.join(dict.fromkeys(answer['kernels']))}"
    finally:
        pair.close_worker(worker)
