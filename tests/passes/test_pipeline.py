"""The list of passes, the checks between them, and the dump."""

import re
from pathlib import Path

import pytest

import tilewright as tw
from passes.lowering import find, gemm_ir
from tilewright import ir, passes
from tilewright.passes import pipeline
from tilewright.passes.target import CPU, METAL

HOPPER, AMPERE = map(passes.architecture, ("sm_90a", "sm_80"))
NAMES = [step.name for step in pipeline.PASSES]


def dumps(chip, setting, monkeypatch, capsys):
    monkeypatch.setenv("TILEWRIGHT_DUMP_IR", setting)
    passes.lower(gemm_ir(), chip)
    parts = re.split(rf"^# gemm for {chip.name}, after (\w+)", capsys.readouterr().err, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


@pytest.mark.parametrize("chip", [HOPPER, AMPERE, METAL, CPU], ids=lambda chip: chip.name)
def test_each_target_runs_its_share_of_the_list_once(chip, monkeypatch, capsys):
    ran = list(dumps(chip, "1", monkeypatch, capsys))
    assert ran == [name for name in NAMES if name in ran] and len(set(NAMES)) == len(NAMES)
    assert ("schedule" in ran, "split_dots" in ran, "pdl" in ran) == (
        chip != CPU,
        chip == METAL,
        chip == HOPPER,
    )


def test_a_dump_shows_what_the_passes_decided(monkeypatch, capsys):
    found = dumps(HOPPER, "outline,expand_bits,pdl", monkeypatch, capsys)
    assert list(found) == ["outline", "expand_bits", "pdl"]
    assert " dot " in found["outline"] and found["expand_bits"].strip() == ": no change"
    for decision in (
        "threads(",
        "swizzle 128",
        "at byte",
        "TMA",
        "one_thread",
        "by_warps",
        "pdl_wait",
        "packed",
    ):
        assert decision in found["pdl"]


def test_nothing_is_dumped_unasked(monkeypatch, capsys):
    assert dumps(HOPPER, "0", monkeypatch, capsys) == dumps(HOPPER, "", monkeypatch, capsys) == {}


def test_a_dump_of_no_pass_is_refused(monkeypatch, capsys):
    with pytest.raises(tw.ArgumentError, match=r"(?s)'shedule', which is no pass.*schedule"):
        dumps(HOPPER, "outline,shedule", monkeypatch, capsys)


def test_the_tests_blame_the_pass_that_broke_the_ir(monkeypatch):
    def forget_waits(state):
        for wait in find(state, "mma_wait"):
            wait.attrs["pending"] = 7

    steps = list(pipeline.PASSES)
    steps.insert(NAMES.index("schedule") + 1, pipeline.Pass("careless", forget_waits, lambda chip: True))
    monkeypatch.setattr(pipeline, "PASSES", steps)
    with pytest.raises(ir.MalformedIR, match="no mma_wait has covered, after pass 'careless'"):
        passes.lower(gemm_ir(), HOPPER)


def test_a_pass_out_of_order_is_refused(monkeypatch):
    monkeypatch.setattr(pipeline, "PASSES", [step for step in pipeline.PASSES if step.name != "conversions"])
    with pytest.raises(tw.CompileError, match="pass 'shuffles' runs without CONVERSIONS"):
        passes.lower(gemm_ir(), HOPPER)


@pytest.mark.parametrize("chip", [HOPPER, METAL, CPU], ids=lambda chip: chip.name)
def test_the_passes_leave_their_input_alone(chip):
    kernel = gemm_ir()
    before = ir.format_kernel(kernel)
    passes.lower(kernel, chip)
    assert ir.format_kernel(kernel) == before


def test_the_manual_lists_the_passes_in_their_order():
    page = (Path(__file__).parents[2] / "docs" / "compiler.md").read_text()
    table = page.partition("## The passes\n")[2].partition("\n#")[0]
    assert re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE) == NAMES
