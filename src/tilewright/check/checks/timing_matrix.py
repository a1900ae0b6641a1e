"""Times both models, eager and compiled, with and without CUDA graphs, and judges the timed calls."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Sequence
from dataclasses import replace

from tilewright.check import judging, roofline
from tilewright.check.checks import correctness
from tilewright.check.pair import Pair
from tilewright.check.processes import WorkerError
from tilewright.check.recipes import Recipe
from tilewright.check.results import CannotRun, CannotTell, CheckResult, Ended, Part, Speed, Wrong
from tilewright.harness.timing import Timing, interleaved

GRAPH_HINT = "A graph replays only what was launched on torch's current stream, and none of the Python."
_SMALL = 1 << 20  # elements of output up to which every timed call is judged
_SAMPLED = 8  # and beyond which about this many are
_MAX_SPREAD = 0.5  # beyond it, a median says more of the machine's other work than of the model
_entropy = random.SystemRandom()  # a candidate knows the seed, and may have seen an earlier run


def run(pair: Pair, result: CheckResult, cells: Sequence[str]) -> None:
    correctness.require(pair)
    for cell in cells:
        result.parts.append(part := Part(cell))
        if "graph" in cell and pair.setup.device == "cpu":
            part.status, part.detail = "not run", "there is no GPU"
            continue
        try:
            pair.open()
            _prepare(pair, cell)
            speed = _benchmark(pair, cell)
            if speed.spread > _MAX_SPREAD:  # the disturbance may have passed
                speed = _benchmark(pair, cell)
            part.speed = replace(speed, flag=_flag(pair, speed))
        except CannotTell as doubt:  # as when a compiled model draws other random numbers
            part.status, part.detail = "not run", str(doubt)
        except Ended as ended:
            part.status, part.detail = ended.status, str(ended)
        except WorkerError as error:
            part.status, part.detail = "fail" if error.role == "candidate" else "not run", str(error)
        if part.status != "pass":
            pair.close()  # a failed capture can leave CUDA unusable
        if part.status == "fail":
            break
    # Graphs are no part of this check on a CPU, unless they were asked for alone.
    counted = [x for x in result.parts if "graph" not in x.name or pair.setup.device != "cpu"]
    result.conclude(counted or result.parts)


def _prepare(pair: Pair, cell: str) -> None:
    if "graph" in cell and pair.draws[0] != pair.draws[1]:
        raise CannotRun("the inputs' shapes or numbers vary between draws, and a graph would fix them")
    for worker in (pair.reference, pair.candidate):
        try:
            worker.ask("prepare", cell=cell, warmups=1)
        except WorkerError as error:
            if error.is_unsupported or (error.kind == "hung" and "compile" in cell):
                raise CannotRun(str(error)) from None
            raise


def _benchmark(pair: Pair, cell: str) -> Speed:
    config, workers = pair.config, {"reference": pair.reference, "candidate": pair.candidate}
    samples: dict[str, list[float]] = {role: [] for role in workers}
    pair.call(pair.reference, Recipe())
    count = sum(math.prod(x["shape"]) for x in pair.profile().values())
    for turn in range(-config.timing_warmups, config.timing_trials):
        recipe, answers = _new_inputs(pair, turn), {}
        for role in interleaved(workers, turn):
            with workers["candidate" if role == "reference" else "reference"].paused():
                answers[role] = pair.call(workers[role], recipe, cell=cell, timed=True)
            if turn >= 0:
                samples[role].append(max(answers[role]["microseconds"], 1e-3))
        is_last = turn == config.timing_trials - 1
        try:
            if count <= _SMALL or is_last or _entropy.random() * config.timing_trials < _SAMPLED:
                truth = answers["reference"] if cell == "eager" else pair.call(pair.reference, recipe)
                judging.judge(pair, pair.candidate, answers["candidate"], truth, [recipe])
            elif cell == "eager":
                judging.check_conduct(answers["candidate"], answers["reference"])
        except Wrong as wrong:
            raise _in(f"timed call {turn + 1}" if turn >= 0 else "a warm-up call", cell, wrong) from None
    if pair.varied:  # a mean hardly moves between draws, so a stale one could have passed so far
        answer = pair.call(pair.candidate, pair.varied, cell=cell, timed=True)
        try:
            with contextlib.suppress(CannotTell):
                judging.verify(pair, pair.candidate, answer, pair.varied)
        except Wrong as wrong:
            raise _in("a last call, on other inputs", cell, wrong) from None
    theirs, ours = map(Timing.of, samples.values())
    speedup = theirs.microseconds / ours.microseconds
    return Speed(theirs.microseconds, theirs.spread, ours.microseconds, ours.spread, speedup)


def _in(call: str, cell: str, wrong: Wrong) -> Wrong:
    return Wrong(f"in {call}: {wrong}" + (f"\n{GRAPH_HINT}" if "graph" in cell else ""))


def _new_inputs(pair: Pair, turn: int) -> Recipe:
    """Values that no call has had, and far from the last call's, so that no cache helps."""
    if not pair.traits.continuous:
        pair.redraw(0, _entropy.getrandbits(32))
        return Recipe()
    if pair.draws[0] != pair.draws[1]:
        return Recipe(blend=_entropy.uniform(0, 0.3) + 0.7 * (turn % 2))
    return Recipe(draw=turn % 2, blend=_entropy.uniform(0.01, 0.3))


def _flag(pair: Pair, speed: Speed) -> str | None:
    noise = f"too noisy to count, with a spread of over {_MAX_SPREAD:.0%}"
    return _beyond_the_card(pair, speed.candidate_us) or (noise if speed.spread > _MAX_SPREAD else None)


def _beyond_the_card(pair: Pair, microseconds: float) -> str | None:
    if pair.setup.device == "cpu":
        return None
    try:
        work = pair.reference.ask("work")
    except WorkerError as error:
        pair.note(f"Speeds were not held against the card's limits, since under a counter {error}")
        return None
    return roofline.of(pair.setup.device).flag(microseconds, work["bytes"], work["flops"], work["narrow"])
