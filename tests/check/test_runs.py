"""The command as a whole: its arguments, exit status, reports and batches."""

import fcntl
import json
import shlex
import shutil
from pathlib import Path

import pytest

from tilewright.check import batch, html_report, report

SAMPLES = Path(__file__).parent / "version_1"
# Dynamo still traces. Inductor, which would take the test half a minute, runs in the tests on the GPU.
NO_INDUCTOR = "torch._TorchCompileInductorWrapper.__call__ = lambda self, graph, inputs, **_: graph"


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
        "2_fast": "helper.FACTOR * x",
        "3_slow": "time.sleep(0.02) or 2 * x",
    }
    for name, forward in candidates.items():
        delay = "time.sleep(0.03) or " * (name == "2_fast")
        files.reference(f"{delay}2 * x", name=f"references/{name}.py")
        files.candidate(forward, name=f"candidates/{name}.py", top="import helper" * bool(delay))
    files.reference("x", name="references/10_unanswered.py")
    files.write("candidates/helper.py", "FACTOR = 2")
    words = ["deterministic-test", "timing-matrix", "--only", "eager", "--cpu"]
    words += ["--reference", files.folder / "references", "--candidate", files.folder / "candidates"]
    words += ["--check-config", files.write("c.json", '{"timing_warmups": 0, "timing_trials": 3}')]

    first = command(*words)
    assert [pair["verdict"] for pair in first.report["pairs"]] == ["fail", "pass", "pass", "fail"]
    assert first.status == 1 and "[3/4] 3_slow: pass" in first.shown and "fast_1 = 25.0%" in first.shown
    assert first.report["fast_p"]["0"] == 0.5

    files.write("candidates/helper.py", "FACTOR = 3")
    second = command(*words)
    assert "3_slow: pass (from an earlier run)" in second.shown and "2_fast: fail\n" in second.shown
    assert second.report["pairs"][2] == first.report["pairs"][2]
    assert "earlier" not in command(*words, "--strict").shown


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
    assert json.loads((tmp_path / "new.json").read_text()) == json.loads(
        (SAMPLES / "report.json").read_text()
    )


def test_a_flagged_speed_does_not_count():
    old = report.load(SAMPLES / "report.json")
    (speed,) = [pair.speed for pair in old.pairs if pair.speed]
    speed.speedup = 50
    assert old.fast_p["2"] == 0.5
    speed.flag = "beyond the card"
    assert (old.fast_p["0"], old.fast_p["2"]) == (0.5, 0)
