"""`tilewright bench sustained`: the GEMMs and cuBLAS in short bursts, and under a load that never stops."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Sequence
from dataclasses import replace

from tilewright.bench import matmul
from tilewright.bench.comparison import METHOD
from tilewright.harness import machine
from tilewright.harness.report import Report, Result
from tilewright.harness.timing import time_sustained

SHAPES = matmul.GPU_SHAPES[:2]
_TURNS = 4  # for each kernel, after one that warms the card up
_COOLING_SECONDS = 1


def run(shapes: Sequence[Sequence[int]], dtypes: Sequence[str], seconds: float, rounds: int | None) -> Report:
    if reason := machine.why_no_gpu():
        return Report("sustained", [], notes=[f"This benchmark needs a GPU: {reason}."], inconclusive=True)
    cases = list(itertools.product(shapes or SHAPES, dtypes or ["bf16"], ["nk"]))
    timer = functools.partial(time_sustained, seconds=seconds)
    time.sleep(_COOLING_SECONDS)
    # All bursts come first, so that none meets a card that a long load has heated.
    bursts = [result for case in cases for result in matmul.race(*case, rounds=rounds)]
    loaded = [result for case in cases for result in matmul.race(*case, rounds=_TURNS, timer=timer)]
    time.sleep(_COOLING_SECONDS)
    how = f"Sustained: no rests, {_TURNS} turns of {seconds:g} s each, and the second half of a turn counts."
    results = _labelled(bursts, "burst") + _labelled(loaded, "sustained")
    return Report("sustained", results, "TFLOP/s", [machine.summary(), METHOD, how])


def _labelled(results: list[Result], load: str) -> list[Result]:
    return [replace(result, case=result.case | {"load": load}) for result in results]
