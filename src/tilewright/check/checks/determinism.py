"""Calls the candidate on the same inputs several times, and once more in a new process."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from tilewright.check import judging
from tilewright.check.pair import Pair
from tilewright.check.processes import Worker
from tilewright.check.recipes import Recipe
from tilewright.check.results import CheckResult, Part, Wrong


def run(pair: Pair, result: CheckResult, parts: Sequence[str]) -> None:
    pair.open()
    truth = pair.call(pair.reference, Recipe())
    seen: list[dict[str, bytes]] = []

    def repeat(worker: Worker, label: str, moved: bool) -> None:
        pair.call(worker, Recipe(draw=1))  # so that what the call before left behind is of no use
        answer = pair.call(worker, Recipe(), moved=moved)
        try:
            judging.judge(pair, worker, answer, truth, [Recipe()])
        except Wrong as wrong:
            raise Wrong(f"in {label}: {wrong}") from None
        digests = {}
        for x in judging.expected(pair):
            if x.name in answer["structure"] or x.name in answer["changed"]:
                digest = hashlib.sha256()
                for start, stop in x.ranges():
                    digest.update(worker.read("outputs", x.name, start, stop))
                digests[x.name] = digest.digest()
        seen.append(digests)
        if digests != seen[0]:
            name = next(name for name in digests | seen[0] if digests.get(name) != seen[0].get(name))
            result.detail = f"the bits of {name} differ between call 1 and {label}, within the tolerance"
            if pair.config.bitwise:
                raise Wrong(result.detail)
            result.parts = [Part("bitwise", "not run", "it is false in the config, and the bits do differ")]

    result.detail = f"the same bits in {pair.config.repeats} calls and a new process"
    for i in range(pair.config.repeats):
        repeat(pair.candidate, f"call {i + 1}", moved=i % 2 == 1)
    fresh = pair.new_candidate()
    repeat(fresh, "a new process", moved=False)
    pair.close_worker(fresh)
