"""However a loop with dots is spelt, its loads stay pipelined, with one fetch for each tile."""

import pytest
import torch

from passes.lowering import lowered
from passes.schedule.spellings import LOOPS, Spelling
from remarks import about, hows
from targets import Target
from tilewright.passes.explain import explain
from tilewright.passes.remarks import merged
from tilewright.passes.schedule.accumulation import Accumulation

SEEDS = range(2 * len(LOOPS))


def check(spelling, kernel, target, k):
    arguments = spelling.arguments(k)
    target.run(kernel, *arguments)
    assert torch.equal(arguments[-1].double(), spelling.expected(*arguments)), spelling.source()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("chip", ["sm_90a", "sm_80"])
def test_loads_stay_pipelined_and_free_of_races(seed, chip, tmp_path):
    spelling = Spelling.of(seed)
    kernel, arguments = spelling.kernel(tmp_path), spelling.arguments(200)
    result = lowered(kernel, *arguments, chip=chip)
    remarks, (schedule,) = merged(explain(result)), result.schedules
    has_producer = chip == "sm_90a" and spelling.loop != "tile break"
    how = "tma" if has_producer else "cp.async"
    loads = {name: way for name, way in hows(remarks, "load").items() if name != "table"}
    expected = {"x": "cp.async" if spelling.is_gathered or spelling.shift else how}
    expected["w" if spelling.is_chain else "a"] = how
    if spelling.has_bias:
        expected["a"] = how
    assert loads == expected, spelling.source()
    assert [one.how for one in about(remarks, "loop")] == ["pipelined"]
    fetched = sorted(buffer.view.base.name for buffer in schedule.plan.buffers)
    assert fetched == sorted(loads), str(schedule)
    streamed = [x.view.base.name for group in schedule.depths if group.is_innermost for x in group.buffers]
    assert "w" not in streamed, str(schedule)
    if has_producer:
        (overlap,) = schedule.overlaps.values()
        assert overlap.late if spelling.is_chain else isinstance(overlap, Accumulation), str(schedule)
    k = 200 if seed < len(LOOPS) else 8  # more steps than stages, or fewer
    check(spelling, kernel, Target(f"sim:{chip}"), k)


@pytest.mark.parametrize(
    "spelling",
    [
        Spelling(False, "both", is_copied=True, is_transposed=False, is_scaled=False, extra="after"),
        Spelling(True, "linked", is_copied=False, is_transposed=True, is_scaled=False, extra="before"),
    ],
    ids=["gemm", "chain"],
)
def test_a_far_fetched_spelling_on_each_target(target, spelling, tmp_path):
    check(spelling, spelling.kernel(tmp_path), target, 200)


@pytest.mark.parametrize("seed", range(0, len(LOOPS), 2))
def test_spellings_agree_with_float64_on_the_host_model(seed, tmp_path):
    spelling = Spelling.of(100 + seed)
    check(spelling, spelling.kernel(tmp_path), Target("shim" if seed % 3 else "shim:sm_80"), 200)
