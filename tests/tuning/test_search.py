"""Which candidate wins, what the others are charged with, and what becomes of the caller's tensors."""

import os

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.kernels.matmul import matmul
from tilewright.runtime import records
from tilewright.runtime.records import TuningWarning
from tilewright.tuning import trials

WIDTHS = {"width": [64, 256]}


@tw.native(
    (tw.float32,), tw.float32, cuda='asm volatile("trap;"); return x;', c="__builtin_trap(); return x;"
)
def crash(x):
    raise AssertionError


@tw.jit
def double(x: tw.Tensor, out: tw.Tensor, *, width: int = 64, fault: str = "none"):
    twice(x, out, width, fault, 0)


@tw.inline
def twice(x, out, width, fault, delay):
    assert fault != "refuses"
    for i in tw.parallel(x.shape[0] - (fault == "skips"), width):
        y = x[i]
        for _ in range(delay):
            y = tw.maximum(y, tw.minimum(tw.sin(y), y))
        out[i] = y * (2.01 if fault == "drifts" else 2)
        if fault == "scribbles":
            x[i] = 0


def verdicts(record):
    return {label: trial.verdict for label, trial in record.trials.items()}


def test_the_fastest_right_candidate_wins(device):
    faults = ["skips", "drifts", "scribbles", "refuses"]

    @tw.autotune([{"delay": [100]}, {"delay": 0, "fault": faults}])
    def kernel(x: tw.Tensor, out: tw.Tensor, *, fault: str = "none", delay: int = 2000):
        twice(x, out, 64, fault, delay)

    x = torch.randn(5001, device=device)
    out = 2 * x  # right already, which must not hide the element that one candidate skips
    with pytest.warns(
        TuningWarning, match=r"(?s)misbehaved.*skips.*at \(5000,\).*drifts.*outside its outputs"
    ):
        record = kernel.tune(x, out)
    assert record.winner == "delay=100, fault='none'"
    assert list(verdicts(record).values()) == ["timed", "timed", "wrong", "wrong", "wrong", "refused"]
    assert records.find(record.key) == record
    kernel(x, out.fill_(torch.nan))
    assert torch.equal(out.double(), 2 * x.double())


def test_a_reference_overrules_wrong_defaults(device):
    @tw.autotune({"factor": [3, 2]}, reference=lambda x, out: out.copy_(2 * x.double()))
    def scale(x: tw.Tensor, out: tw.Tensor, *, factor: int):
        for i in tw.parallel(x.shape[0], 64):
            out[i] = x[i] * factor

    x, out = torch.randn(99, device=device), torch.empty(99, device=device)
    with pytest.warns(TuningWarning, match="factor=3: wrong"):
        scale(x, out)
    assert torch.equal(out, 2 * x)


def test_nothing_runs_if_nothing_passes():
    x, out = torch.randn(99), torch.zeros(99)
    with pytest.raises(tw.ExecutionError, match=r"(?s)no candidate.*width=64: wrong.*width=256: wrong"):
        tw.autotune(WIDTHS, reference=lambda x, out, **_: out.copy_(x))(double)(x, out)
    with pytest.raises(tw.ArgumentError, match=r"reference .* wrote nothing"):
        tw.autotune(WIDTHS, reference=lambda x, out, **_: 2 * x)(double)(x, out)
    assert not out.any()


@pytest.mark.parametrize("tolerance", [0.01, {"out": 0.01}, {"out": None}])
def test_a_tolerance_admits_a_candidate(tolerance):
    kernel = tw.autotune({"fault": ["drifts"]}, tolerance=tolerance)(double)
    assert set(verdicts(kernel.tune(torch.randn(99), torch.empty(99))).values()) == {"timed"}


def test_crashes_and_hangs_are_survived_and_named(device):
    timeout = 0.5 if device == "cpu" else 4  # a busy driver can take over half a second to report a fault

    @tw.autotune({"fault": ["crashes", "hangs", "harmless"]}, timeout=timeout)
    def copy(x: tw.Tensor, out: tw.Tensor, turns: int, *, fault: str = "none"):
        for i in tw.parallel(x.shape[0], 64):
            y = x[i]
            if fault == "crashes":
                y = crash(y)
            for _ in range(turns if fault == "hangs" else 0):
                y = tw.maximum(y, tw.minimum(tw.sin(y), y))
            out[i] = y

    x, out = torch.randn(64, device=device), torch.empty(64, device=device)
    with pytest.warns(TuningWarning, match=rf"(?s)crashes': crashed: \w.*hangs': hung: .* after {timeout} s"):
        record = copy.tune(x, out, 400_000_000)
    assert list(verdicts(record).values()) == ["timed", "crashed", "hung", "timed"]
    copy(x, out, 400_000_000)
    assert torch.equal(out, x)


def test_in_place_strided_and_aliased_arguments_change_once(device):
    @tw.autotune(WIDTHS)
    def add_to(x: tw.Tensor, y: tw.Tensor, out: tw.Tensor, *, width: int = 64):
        for i in tw.parallel(x.shape[0], width):
            out[i] = x[i] + y[i]

    memory = torch.randn(1001, 3, device=device)
    before, arguments = memory.clone(), (memory[:, 1], memory[:, 2], memory[:, 1])
    assert set(verdicts(add_to.tune(*arguments)).values()) == {"timed"}
    assert torch.equal(memory, before) and memory._version == 0
    add_to(*(x[:301] for x in arguments))  # another class, tuned by the call itself
    before[:301, 1] += before[:301, 2]
    assert torch.equal(memory, before)


def test_an_atomic_counter_starts_each_run_afresh(device):
    @tw.autotune({"warps": [1, 2]}, tolerance={"slots": None})
    def append(count: tw.Tensor, slots: tw.Tensor):
        for i in tw.parallel(slots.shape[0]):
            place = tw.atomic_add(count[0], 1)
            if place >= slots.shape[0]:
                place = crash(place.astype(tw.float32)).astype(tw.int32)
            slots[place] = i

    count, slots = (torch.zeros(n, dtype=torch.int32, device=device) for n in (1, 50))
    append(count, slots)
    assert count.item() == 50 and sorted(slots.tolist()) == list(range(50))
    assert set(verdicts(append.tune(count, slots)).values()) == {"timed"}


def test_numpy_arrays_with_negative_strides():
    def reference(x, out, **_):
        out[:] = 2 * x

    x, out = np.random.default_rng(0).standard_normal(301)[::-1], np.zeros(602)
    tw.autotune(WIDTHS, reference=reference)(double)(x, out[::2])
    assert np.array_equal(out[::2], 2 * x) and not out[1::2].any()


def test_torchs_modes_do_not_reach_the_copies():
    x, out = torch.nn.Parameter(torch.randn(99)), torch.empty(99)
    with torch.device("meta"), torch.inference_mode():
        tw.autotune(WIDTHS, reference=lambda x, out, **_: out.copy_(2 * x))(double)(x, out)
    assert torch.equal(out, 2 * x)


def test_degenerate_data_is_pointed_out():
    with pytest.warns(TuningWarning, match="all zero or NaN"):
        tw.autotune(WIDTHS)(double).tune(torch.zeros(99), torch.empty(99))


def test_a_spent_budget_leaves_a_winner_and_resuming_finishes(searches, capsys):
    def kernel():
        return tw.autotune({"width": [64, 128, 256]}, budget=1e-6)(double)

    x, out = torch.randn(99), torch.empty(99)
    first = kernel().tune(x, out)
    assert first.winner == "width=64" and len(first.with_verdict("untried")) == 2
    kernel()(x, out)
    assert len(searches) == 1  # calls make do with what the budget allowed
    assert [len(kernel().tune(x, out).with_verdict("untried")) for _ in range(3)] == [1, 0, 0]
    progress = [line.split(":")[0].strip() for line in capsys.readouterr().err.splitlines() if "/3]" in line]
    assert progress == ["[1/3] width=64", "[2/3] width=128", "[3/3] width=256"]


def test_an_interrupted_search_keeps_its_verdicts_and_leaves_no_worker(monkeypatch, capsys):
    x, out, benchmark, pids = torch.randn(99), torch.empty(99), trials.Trials.benchmark, []

    def interrupt(self, labels):
        pids.append(self._runner.pid)
        if labels == ["width=256"]:
            raise KeyboardInterrupt
        return benchmark(self, labels)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trials.Trials, "benchmark", interrupt)
        tw.autotune(WIDTHS)(double)(x, out)
    with pytest.raises(ProcessLookupError):
        os.kill(pids[-1], 0)
    capsys.readouterr()
    tw.autotune(WIDTHS)(double)(x, out)
    assert "1 of 2 candidates to try" in capsys.readouterr().err and torch.equal(out, 2 * x)


@pytest.mark.parametrize(
    ("spilled", "expected"),
    [((0, 8, 0), "timed spills timed"), ((8, 8, 0), "timed spills timed"), ((8, 8, 8), "timed timed timed")],
)
def test_spilling_candidates_are_tried_only_for_want_of_others(spilled, expected, monkeypatch):
    sizes = dict(zip(("width=64", "width=128", "width=256"), spilled, strict=True))
    monkeypatch.setattr(trials.Trials, "compile", lambda self, batch, _: {x: sizes[x] for x in batch})
    record = tw.autotune({"width": [128, 256]})(double).tune(torch.randn(99), torch.empty(99))
    assert " ".join(verdicts(record).values()) == expected


def test_it_tunes_with_the_cache_off_or_unwritable(monkeypatch, tmp_path, searches):
    x, out = torch.randn(99), torch.empty(99)
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILEWRIGHT_TUNING_DIR", str(tmp_path / "file" / "records"))
    with pytest.warns(TuningWarning, match="cannot write a tuning record"):
        tw.autotune(WIDTHS)(double)(x, out)
    monkeypatch.delenv("TILEWRIGHT_TUNING_DIR")
    monkeypatch.setenv("TILEWRIGHT_CACHE", "0")
    kernel = tw.autotune(WIDTHS)(double)
    kernel.tune(x, out)
    kernel(x, out)
    assert len(searches) == 2 and torch.equal(out, 2 * x)


@pytest.mark.gpu
def test_resources_prune_products():
    grid = [{"bm": 128, "bn": 128}, {"stages": 16}, {"bm": 256, "bn": 256, "warps": 8}, {"cluster": 2}]
    a, b = (torch.randn(shape, device="cuda").bfloat16() for shape in ((1000, 520), (520, 904)))
    record = tw.autotune(grid)(matmul).tune(a, b, a.new_empty(1000, 904))
    _, small, deep, large, shared = record.trials.values()
    assert small.verdict == shared.verdict == "timed" and large.verdict in ("refused", "spills")
    assert deep.verdict == "refused" and "shared memory" in deep.detail
