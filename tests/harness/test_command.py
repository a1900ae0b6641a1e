import json
from dataclasses import replace

import pytest
import torch

import tilewright as tw
from tilewright import harness
from tilewright.harness import Case, InOut, Input, Output, Timing, benchmark


@tw.jit
def double(x, out, *, factor=2, step=64):
    for i in tw.parallel(x.shape[0], 64, step=step):
        out[i] = x[i] * factor


def case(large):
    shape = (4096 if large else 100,)
    return Case(double, {"x": Input(shape), "out": Output(shape)}, lambda x: x + x)


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(args, cases=case):
        status = 0
        try:
            harness.main(cases, args.split())
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run


def test_main_returns_the_outputs():
    assert harness.main(case, [])["out"].shape == (100,)


def test_a_wrong_case_lets_the_others_run_and_is_not_timed(run, tmp_path):
    def cases(large):
        return [replace(case(large), name="triple", constants={"factor": 3}), case(large)]

    status, text = run("-p cpu --bench --json out.json", cases)
    assert status == 1 and "triple on cpu: FAILED" in text and "double on cpu: passed" in text
    assert "double: x 4096 float32" in text and "triple: x" not in text and "GB/s" in text
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["kernel"] == "double" and result["ratios"]["torch"] > 0


def test_a_race_exits_with_1(run):
    status, text = run("", lambda large: replace(case(large), constants={"step": 32}))
    assert status == 1 and "out[i]" in text


def test_rates():
    timings = {"tilewright": Timing(2, 0), "torch": Timing(8, 0)}
    updating = Case(double, {"x": Input((10_000,)), "out": InOut((10_000,), torch.float16)}, torch.add)
    counted = replace(updating, flops=1e8)
    for cases, unit, rate in [([counted], "TFLOP/s", 50), ([counted, updating], "GB/s", 40)]:
        report = benchmark.report([(case, timings) for case in cases], torch.device("cpu"))
        assert report.unit == unit and report.results[0].rate == pytest.approx(rate)
        assert report.results[0].ratios == {"torch": 4}


def test_the_ratio_is_to_the_fastest_peer():
    timings = {"tilewright": Timing(2, 0), "eager": Timing(8, 0), "compiled": Timing(3, 0)}
    raced = replace(case(False), peer={"eager": torch.add, "compiled": torch.add})
    note = benchmark.report([(raced, timings)], torch.device("cpu")).notes[0]
    assert note.endswith("the fastest peer, compiled, takes 1.50 times as long")


@pytest.mark.parametrize("peer", [{"tilewright": torch.add}, {"eager": 3}, [torch.add]])
def test_bad_peers_are_refused(peer):
    with pytest.raises(tw.ArgumentError, match="peer= takes a function"):
        replace(case(False), peer=peer)


def test_several_peers_are_timed(run):
    peers = {"add": lambda x, out: torch.add(x, x, out=out), "mul": lambda x, out: torch.mul(x, 2, out=out)}
    status, text = run("-p cpu --bench", lambda large: replace(case(large), peer=peers))
    assert status == 0 and "add us" in text and "mul us" in text, text


def test_a_peer_that_fails_is_named(run):
    status, text = run("-p cpu --bench", lambda large: replace(case(large), peer=lambda x, out: x @ out[1:]))
    assert status == 2 and "the benchmark failed on cpu" in text


@pytest.mark.parametrize("platform", ["sim", "sim:sm_80", "cpu", "cuda:sm_80", "metal"])
def test_compile_only_makes_no_data(run, platform):
    def huge(large):
        return Case(double, {"x": Input((2**40,)), "out": Output((2**40,))}, None)

    status, text = run(f"-p {platform} --compile-only", huge)
    assert status == 0 and f"compiled for {platform.removeprefix('cuda:')}" in text


def test_save_and_replay(run):
    assert [run(args)[0] for args in ("--golden data", "--save-golden data", "--golden data")] == [2, 0, 0]
    status, text = run("--golden data --bench -p cpu")
    assert status == 2 and "is stale" in text
    status, text = run("--save-golden data", lambda large: [case(large)] * 2)
    assert status == 2 and "share a golden file" in text


@pytest.mark.parametrize(
    ("args", "level"), [("", 0), ("--timeline", 1), ("--enable-chip-swimlane", 1), ("--timeline 3 -p cpu", 3)]
)
def test_the_timeline_level(args, level):
    assert harness.command.parser(None).parse_args(args.split()).timeline == level


@pytest.mark.parametrize("platform", ["sim", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_timeline_is_written_only_on_request(run, tmp_path, platform):
    assert run(f"-p {platform}")[0] == 0 and not list(tmp_path.iterdir())
    status, text = run(f"-p {platform} --timeline --timeline-dir here")
    assert status == 0 and "double" in (tmp_path / "here/timeline.html").read_text(), text


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("-p tpu", "unknown target 'tpu'"),
        ("-p cuda:sm_12", "sm_12"),
        ("-p metal:sm_80 --compile-only", "takes no architecture"),
        ("-p cuda", "needs a GPU"),
        ("-p metal", "needs an Apple GPU"),
        ("-p cpu -d 1", "only device 0"),
        ("-d one", "invalid int value"),
        ("--bench", "Add -p cuda"),
        ("--json out.json", "needs --bench"),
        ("-p cpu --bench --json no/out.json", "there is no folder"),
        ("--timeline 5", "invalid choice"),
        ("--compile-only --timeline", "runs nothing"),
    ],
)
def test_bad_usage_exits_with_2(run, monkeypatch, args, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    status, text = run(args)
    assert status == 2 and message in text, text


@pytest.mark.gpu
def test_a_gpu_that_is_not_there(run):
    status, text = run("-p cuda -d 99")
    assert status == 2 and "there is no GPU 99" in text
