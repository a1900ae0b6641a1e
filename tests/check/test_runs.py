"""The command as a whole: its arguments, exit status, reports and batches."""

import fcntl
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tilewright.check import batch, html_report, report

SAMPLES = Path(__file__).parent / "version_1"
# Dynamo still traces. Inductor, which would take the test half a minute, runs in the tests on the GPU.
NO_INDUCTOR = "torch._TorchCompileInductorWrapper.__call__ = lambda self, graph, inputs, **_: graph"
IS_SIMULATED = """
    import inspect
    is_simulated = lambda: any(x.function == "simulate" for x in inspect.stack(0))
"""


def test_a_full_run_lists_what_it_could_not_run(command, files):
    reference, candidate = (
        files.reference("2 * x", top=NO_INDUCTOR),
        files.candidate("x + x", top=NO_INDUCTOR),
    )
    outcome = command(
        reference, candidate, "--cpu", "--check-config", SAMPLES / "timing-matrix.json"
    ).passes()
    assert {x["name"]: x["status"] for x in outcome.pair["checks"]} == {
        "correctness": "pass",
        "determinism": "pass",
        "timing-matrix": "pass",
        "simulate": "not run",
        "compute-sanitizer": "not run",
    }
    timed = [name for name, part in outcome.parts.items() if part["speed"]]
    assert timed == ["eager", "compile"] and outcome.shown.count("there is no GPU") == 3
    omitted = "Not run or switched off: timing-matrix (graph, graph+compile), simulate, compute-sanitizer."
    assert outcome.verdict_line.startswith(f"pass. {omitted} On the CPU")
    assert outcome.pair["checks"][2]["config"] == json.loads((SAMPLES / "timing-matrix.json").read_text())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["compute-sanitizer", "--check-config", SAMPLES / "compute-sanitizer.json"], "no GPU"),
        (["simulate"], "no Tilewright kernel"),
        (["timing-matrix", "--only", "graph"], "no GPU"),
    ],
)
def test_a_named_check_that_cannot_run_is_inconclusive(check, files, words, cause):
    check(files.reference("2 * x"), files.candidate("x + x"), *words).ends(3, cause)


@pytest.mark.parametrize(
    ("forward", "top", "cause"),
    [
        ("x @ x", "", "the reference raised RuntimeError at line 11"),
        ("os.abort()", "", "the reference crashed"),
        ("x", "import absent", "ModuleNotFoundError"),
        ("object()", "", "no tensor"),
    ],
)
def test_a_broken_reference(check, files, forward, top, cause):
    outcome = check(files.reference(forward, top=top), files.candidate("x"))
    assert outcome.ends(2, cause).report["verdict"] == "broken"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("R absent.py", "no file or folder absent.py"),
        ("R .", "two files or two folders"),
        ("R C --reference R", "go with"),
        ("R C --only eagre", "Did you mean 'eager'?"),
        ("R C --timeout nan", "--timeout"),
        ("R C --check-config absent.json", "cannot read absent.json"),
        ("R C --run-root R", "cannot use"),
        ("deterministic-test timing_matrix --reference R --candidate C", "Did you mean 'timing-matrix'?"),
        ("deterministic-test simulate --reference R", "needs --reference and --candidate"),
    ],
)
def test_bad_usage(command, files, line, cause):
    paths = {"R": files.reference("x"), "C": files.candidate("x")}
    outcome = command(*(paths.get(word, word) for word in line.split()), root=None)
    assert outcome.status == 2 and cause in outcome.shown


def test_the_printed_command_repeats_the_failure(check, command, files):
    candidate = files.candidate("print('from the candidate') or x.clamp(max=2)", name="it's $odd.py")
    first = check(files.reference("x + 0"), candidate, seed=11).fails()
    line = first.pair["checks"][0]["repeat"]
    again = command(*shlex.split(line)[2:], root=None)
    assert line in first.shown and again.status == 1 and first.pair["cause"] in again.shown
    assert "from the candidate" in (first.root / first.pair["logs"][0]).read_text()
    assert check(files.reference("x + 0"), candidate, seed=14).pair["cause"] != first.pair["cause"]


def test_a_candidates_words_stay_text(check, files):
    candidate = files.candidate(r"raise ValueError('<script>[/bold]\x1b[2J\ud800')  # return", name="<b>.py")
    outcome = check(files.reference("x"), candidate).fails("<script>")
    html = (outcome.root / "report.html").read_text()
    assert "&lt;script&gt;" in html and "<script>" not in html and "<b>" not in html
    assert "[/bold]?[2J" in outcome.shown and "\x1b[2J" not in outcome.shown


def test_a_batch_goes_on_and_resumes(command, files):
    candidates = {
        "1_crash": "os.abort()",
        "2_fast": "time.sleep(0.02) or helper.FACTOR * x",
        "3_slow": "time.sleep(0.02) or 2 * x",
    }
    for name, forward in candidates.items():
        delay = "time.sleep(0.06) or " * (name == "2_fast")
        files.reference(f"{delay}2 * x", name=f"references/{name}.py")
        files.candidate(forward, name=f"candidates/{name}.py", top="import helper" * bool(delay))
    files.reference("x", name="references/10_unanswered.py")
    files.write("candidates/helper.py", "FACTOR = 2")
    words = ["deterministic-test", "timing-matrix", "--only", "eager", "--cpu"]
    words += ["--reference", files.folder / "references", "--candidate", files.folder / "candidates"]
    words += ["--check-config", files.write("c.json", '{"timing_warmups": 0, "timing_trials": 5}')]

    first = command(*words)
    assert [pair["verdict"] for pair in first.report["pairs"]] == ["fail", "pass", "pass", "fail"]
    assert first.status == 1 and "[3/4] 3_slow: pass" in first.shown and "fast_1 = 25.0%" in first.shown
    assert first.report["fast_p"]["0"] == 0.5
    headings = re.findall(r"<h2[^>]*>(\w+)", (first.root / "report.html").read_text())
    assert headings == ["1_crash", "10_unanswered", "2_fast", "3_slow"]

    files.write("candidates/helper.py", "FACTOR = 3")
    second = command(*words)
    assert "3_slow: pass (from an earlier run)" in second.shown and "2_fast: fail\n" in second.shown
    assert second.report["pairs"][2] == first.report["pairs"][2]
    assert "earlier" not in command(*words, "--strict").shown


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be"])
def test_a_batch_leaves_out_nothing_in_silence(check, files, encoding):
    for name in ("plain", "wide"):
        reference = files.reference("2 * x", name=f"references/{name}.py")
        candidate = files.candidate("x + x", name=f"candidates/{name}.py", top="import helper")
    for path in (reference, candidate):
        path.write_text(path.read_text(), encoding=encoding)
    files.write("candidates/helper.py", "")
    orphan = files.candidate("x", name="candidates/misnamed.py")
    outcome = check(reference.parent, candidate.parent)
    plain, wide = outcome.report["pairs"]
    assert (outcome.status, plain["verdict"]) == (2, "pass") and "save it as UTF-8" in wide["cause"]
    assert outcome.report["left_out"] == [str(orphan)] and str(orphan) in outcome.shown
    assert "1 file is in no pair" in outcome.verdict_line


def test_a_batch_keeps_no_verdict_of_another_checker(check, files):
    paths = files.reference("2 * x", name="references/a.py"), files.candidate("x + x", name="candidates/a.py")
    folders = [path.parent for path in paths]
    stored = check(*folders).passes().root / "pairs/a/report.json"
    assert "earlier" in check(*folders).shown
    document = json.loads(stored.read_text())
    del document["machine"]["checker"]
    stored.write_text(json.dumps(document))
    assert "earlier" not in check(*folders).passes().shown


def test_a_noisy_timing_does_not_count(check, files):
    erratic = "time.sleep(0.002 + 0.06 * (next(calls) % 3 == 0)) or 2 * x"
    reference = files.reference("time.sleep(0.05) or 2 * x")
    candidate = files.candidate(erratic, top="calls = iter(range(999))")
    outcome = check(
        reference, candidate, "timing-matrix", "--only", "eager", timing_warmups=0, timing_trials=6
    )
    speed = outcome.passes().parts["eager"]["speed"]
    assert speed["speedup"] > 1 and "too noisy" in speed["flag"] and "FLAGGED" in outcome.shown
    assert (outcome.report["fast_p"]["0"], outcome.report["fast_p"]["1"]) == (1, 0)


def test_a_simulation_that_runs_out_of_time_is_no_pass(command, files):
    candidate = files.candidate("time.sleep(60 * bool(is_simulated())) or 2 * x", top=IS_SIMULATED)
    config = files.write("config.json", '{"tool_timeout_seconds": 0.5, "timing_trials": 1}')
    outcome = command(
        files.reference("x + x"), candidate, "--cpu", "--only", "eager", "--check-config", config
    )
    assert "Undecided: simulate." in outcome.ends(3, "did not finish in 0.5 s").verdict_line


def test_a_fault_of_the_judge_in_a_later_check_is_no_pass(command, files, monkeypatch):
    monkeypatch.setattr("tilewright.check.checks.timing_matrix._benchmark", lambda *args: 1 / 0)
    command(files.reference("x + x"), files.candidate("2 * x"), "--cpu").ends(3, "the checker itself")


def test_a_fault_of_the_judge_is_no_verdict(check, files, monkeypatch):
    monkeypatch.setattr("tilewright.check.tolerance.compare", lambda *args, **kwargs: 1 / 0)
    outcome = check(files.reference("x"), files.candidate("x")).ends(3, "the checker itself")
    assert "ZeroDivisionError" in (outcome.root / outcome.pair["logs"][0]).read_text()


def test_kernelbench_names_pair_up(files):
    for name in ("level1/19_ReLU", "level1/1_Square", "level2/19_Other"):
        files.reference("x", name=f"problems/{name}.py")
    for sample in (0, 1):
        files.candidate("x", name=f"run/level_1_problem_19_sample_{sample}_kernel.py")
    for folder in ("problems", "run"):
        files.write(f"{folder}/helper.py", "FACTOR = 2")
    pairs = batch.find_pairs(files.folder / "problems", files.folder / "run")
    assert [(Path(pair.reference).stem, pair.candidate is not None) for pair in pairs] == [
        ("1_Square", False), ("19_ReLU", True), ("19_ReLU", True), ("19_Other", False),
    ]  # fmt: skip


def test_a_run_root_that_is_not_ours_to_write(check, files):
    pair = files.reference("x"), files.candidate("x")
    for text, cause in (
        ("{}", "is no report"),
        ('{"format": "tilewright-check", "version": 2}', "version 2"),
    ):
        path = files.write("run/report.json", text)
        outcome = check(*pair)
        assert outcome.status == 2 and cause in outcome.shown and path.read_text() == text
    with (files.folder / "run" / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another check is running" in check(*pair).shown


def test_version_1_of_the_report(tmp_path):
    old = report.load(shutil.copy(SAMPLES / "report.json", tmp_path / "old.json"))
    assert (old.verdict, old.exit_status, old.fast_p["0"]) == ("fail", 1, 0.5)
    assert "overflowing" in html_report.render(old)
    old.save(tmp_path / "new.json")
    stored = json.loads((SAMPLES / "report.json").read_text())
    assert json.loads((tmp_path / "new.json").read_text()) == stored | {"left_out": []}


def test_a_flagged_speed_does_not_count():
    old = report.load(SAMPLES / "report.json")
    (speed,) = [pair.speed for pair in old.pairs if pair.speed]
    speed.speedup = 50
    assert old.fast_p["2"] == 0.5
    speed.flag = "beyond the card"
    assert (old.fast_p["0"], old.fast_p["2"]) == (0.5, 0)
