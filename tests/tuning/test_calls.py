"""How a tuned kernel finds its winner, and when it searches."""

import runpy
import sys

import pytest
import torch

import tilewright as tw
from tilewright import ops
from tilewright.runtime import records
from tilewright.runtime.records import Record, Trial, TuningWarning
from tilewright.tuning import search, shape_classes

WIDTHS = {"width": [64, 128, 256]}


@tw.jit
def tell(x: tw.Tensor, out: tw.Tensor, shift: int = 0, *, width: int = 64, sign: int = 1):
    """It shows which candidate ran."""
    assert width < 256 or x.shape[0] % 256 == 0
    for i in tw.parallel(x.shape[0], width):
        out[i] = x[i] + shift + sign * width


@pytest.fixture
def rigged(monkeypatch):
    """Searches that find the last candidate fastest, at once. It lists their keys."""
    keys = []

    def run(job, **_):
        keys.append(job.key)
        trials = {label: Trial("timed", 100.0 - i) for i, label in enumerate(job.builders)}
        records.save(record := Record(job.key, "", list(trials)[-1], trials))
        return record

    monkeypatch.setattr(search, "run", run)
    return keys


def told(kernel, size=512, device="cpu", **constants):
    out = torch.full((size,), torch.nan, device=device)
    kernel(torch.zeros(size, device=device), out, **constants)
    (value,) = out.unique().tolist()
    return value


def test_a_class_is_tuned_once_and_a_winner_that_refuses_yields(rigged):
    kernel = tw.autotune(WIDTHS)(tell)
    assert [told(kernel, size) for size in (512, 512, 512, 400, 512, 400)] == [256, 256, 256, 128, 256, 128]
    assert told(tw.autotune(WIDTHS)(tell)) == 256 and len(rigged) == 1
    assert (told(kernel, 1024), told(kernel, 401), told(kernel, sign=-1)) == (256, 128, -256)
    assert [key.shape_class for key in rigged] == [
        "x=float32[512], out=float32[512], sign=1",
        "x=float32[1024], out=float32[1024], sign=1",
        "x=float32[512] unaligned, out=float32[512] unaligned, sign=1",
        "x=float32[512], out=float32[512], sign=-1",
    ]


def test_size_bounds_are_those_of_a_shape_class():
    def name(n):
        x = torch.empty(n, 4)
        return shape_classes.shape_class(["x"], tell._read((x, x, 0), {}).arguments[:1], {})

    for n in range(2, 70):
        low, high = shape_classes.size_bounds(n)
        assert name(low - 1) != name(low) == name(n) == name(high) != name(high + 1)


def test_a_constant_that_is_passed_is_not_tuned(rigged):
    assert told(tw.autotune(WIDTHS)(tell), width=32) == 32 and not rigged
    assert told(tw.autotune(WIDTHS | {"sign": [1, 2]})(tell), width=64) == 128


def test_new_candidates_are_tried_and_dropped_ones_do_not_run(rigged):
    assert [told(tw.autotune({"width": x})(tell)) for x in ([128], [128, 256], [128])] == [128, 256, 128]
    assert len(rigged) == 2


def test_options_reach_the_compiler_unless_a_constant_has_their_name(searches):
    @tw.autotune({"warps": [2], "stages": [3]})
    @tw.jit(cluster=1)
    def copy(x: tw.Tensor, out: tw.Tensor, *, stages: int = 1):
        for i in tw.parallel(x.shape[0], 64 * stages):
            out[i] = x[i]

    copy(torch.randn(9), torch.empty(9))
    options = {label: vars_of(build().kernel.options) for label, build in searches[0].builders.items()}
    assert options == {"stages=1, warps=None": (None, None, 1), "stages=3, warps=2": (2, None, 1)}


def vars_of(options):
    return options.warps, options.stages, options.cluster


def test_where_nothing_is_tuned(rigged, monkeypatch):
    kernel, x = tw.autotune(WIDTHS)(tell), torch.zeros(512)
    assert told(kernel.on("sim")) == 64
    assert kernel.compile(x, x, target="cpu").source == tell.compile(x, x, target="cpu").source
    kernel(x[:0], x[:0])
    with pytest.raises(tw.ArgumentError, match="only the cuda and cpu targets"):
        kernel.on("sim").tune(x, x)
    monkeypatch.setenv("TILEWRIGHT_TUNE", "0")
    assert told(kernel) == 64 and not rigged
    kernel.tune(x, x)
    assert told(kernel) == told(tw.autotune(WIDTHS)(tell)) == 256
    monkeypatch.setenv("TILEWRIGHT_TUNE", "no")
    with pytest.raises(tw.ArgumentError, match="must be 0 or 1"):
        told(kernel, 1024)


def test_a_bad_call_gets_the_kernels_own_error(folder):
    with pytest.raises(tw.ArgumentError, match="assert"):
        told(tw.autotune({"sign": [1, 2]})(tell), 100, width=256)
    assert not list(folder.rglob("*.json"))


SOURCE = """
import tilewright as tw
STEP = 1
@tw.native((tw.float32,), tw.float32, c="return x;")
def same(x):
    return x
@tw.inline
def helper(x):
    return same(x) + STEP
@tw.autotune({"width": [64, 128]})
def kernel(x: tw.Tensor, out: tw.Tensor, *, width: int = 64):
    for i in tw.parallel(x.shape[0], width):
        out[i] = helper(x[i])
"""


@pytest.mark.parametrize(
    ("old", "new", "is_stale"),
    [
        ("    for", '    """Words."""\n\n    # More words.\n    for', False),
        ("STEP = 1", "\n\nSTEP = 1\nOTHER = 2", False),
        ("helper(x[i])", "helper(x[i] * 2)", True),
        ("+ STEP", "- STEP", True),
        ("STEP = 1", "STEP = 2", True),
        ("return x;", "return -x;", True),
    ],
)
def test_an_edit_makes_a_record_stale(old, new, is_stale, rigged, tmp_path):
    for number, text in enumerate((SOURCE, SOURCE.replace(old, new))):
        (path := tmp_path / str(number) / "mine.py").parent.mkdir()
        path.write_text(text)
        told(runpy.run_path(str(path))["kernel"])
    assert len(rigged) == 1 + is_stale and len(records.stale_paths(rigged[0])) == is_stale


def test_a_value_that_changes_in_the_process_is_tuned_anew(rigged):
    step = 1

    @tw.autotune(WIDTHS)
    def kernel(x: tw.Tensor, out: tw.Tensor, *, width: int = 64):
        for i in tw.parallel(x.shape[0], width):
            out[i] = x[i] + step

    assert [told(kernel) for _ in range(3)] == [1, 1, 1]
    step = 2
    assert told(kernel) == 2 and len(rigged) == 2


def test_damaged_and_newer_records(rigged, monkeypatch):
    told(tw.autotune(WIDTHS)(tell))
    path = records.path_of(rigged[0])
    path.write_text(newer := path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.warns(TuningWarning, match=f"{path.name} has version 2"):
        assert told(tw.autotune(WIDTHS)(tell)) == 64
    assert path.read_text() == newer
    path.write_text("{")
    monkeypatch.setenv("TILEWRIGHT_TUNE", "0")
    with pytest.warns(TuningWarning, match=f"{path.name} is damaged"):
        assert told(tw.autotune(WIDTHS)(tell)) == 64


def calls_made_by(function):
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return len(events)


@pytest.mark.parametrize("sizes", [(512,), (512, 1023)])  # the second takes two specialisations in turn
def test_a_repeated_call_does_no_more_than_a_plain_one(sizes, rigged, device):
    sets = [(torch.zeros(n, device=device), torch.zeros(n, device=device)) for n in sizes]

    def cost(kernel):
        return [calls_made_by(lambda: [kernel(*x) for x in sets]) for _ in range(5)][-1]

    assert cost(tw.autotune(WIDTHS)(tell)) <= cost(tw.jit(tell))


@pytest.mark.parametrize("pure", [False, True])
def test_inside_an_operator(rigged, monkeypatch, device, pure):
    kernel = tw.autotune(WIDTHS)(tell)

    @ops.custom_op(f"tuning_tests::tell_{device}_{pure}", pure=pure)
    def operator(x: torch.Tensor) -> torch.Tensor:
        kernel(x, out := torch.empty_like(x))
        return out

    x = torch.zeros(512, device=device)
    assert operator(x.to("meta")).shape == x.shape and not rigged
    monkeypatch.setenv("TILEWRIGHT_TUNE", "0")
    assert [operator(x)[0].item() for _ in range(6)] == [64] * 6
    kernel.tune(x, x.clone())
    assert [operator(x)[0].item() for _ in range(6)] == [256] * 6
    monkeypatch.delenv("TILEWRIGHT_TUNE")
    assert [operator(x[:400])[0].item() for _ in range(6)] == [128] * 6


@pytest.mark.gpu
def test_a_capture_runs_the_defaults_and_leaves_tuning_for_later(rigged):
    kernel, x, out = (
        tw.autotune(WIDTHS)(tell),
        torch.zeros(512, device="cuda"),
        torch.zeros(512, device="cuda"),
    )
    with pytest.warns(TuningWarning, match="graph"), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel(x, out)
        with pytest.raises(tw.ArgumentError, match="graph"):
            kernel.tune(x, out)
    graph.replay()
    assert out[0].item() == 64 and not rigged
    assert told(kernel, device="cuda") == 256
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tw.autotune(WIDTHS)(tell)(x, out)
    graph.replay()
    assert out[0].item() == 256 and len(rigged) == 1


def test_without_candidates_the_compilers_own_are_searched(rigged):
    @tw.autotune
    @tw.jit
    def starts(x: tw.Tensor):
        for i in tw.parallel(x.shape[0], tw.auto):
            x[i] = i.start

    starts(x := torch.empty(1 << 18))
    record = records.find(*rigged)
    assert next(iter(record.trials)) == "auto" and len(record.trials) > 2
    assert record.winner.startswith(f"tile=({int(x[x > 0][0])},)")


@pytest.mark.parametrize(
    ("candidates", "settings", "message"),
    [
        ("width", {}, "a dict of choices"),
        ({}, {}, "nothing to choose"),
        ({"width": []}, {}, "no choices for 'width'"),
        ({"shift": [1]}, {}, "cannot tune 'shift'"),
        ({"warps": [0]}, {}, "warps must be an integer"),
        ({"width": [torch.ones(1)]}, {}, "got an array"),
        ({"width": range(10**9)}, {}, "over 10,000"),
        (WIDTHS, {"budget": 0}, "budget must be"),
        (WIDTHS, {"timeout": float("nan")}, "timeout must be"),
        (WIDTHS, {"tolerance": -1}, "tolerance must be"),
        (WIDTHS, {"tolerance": {"y": 1}}, "names 'y'"),
        (WIDTHS, {"reference": 1}, "must be a function"),
    ],
)
def test_bad_settings(candidates, settings, message):
    with pytest.raises(tw.ArgumentError, match=message):
        tw.autotune(candidates, **settings)(tell)
