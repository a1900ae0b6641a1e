"""`tilewright tune`, and the library's product under a record."""

import dataclasses
import subprocess
import sys

import pytest
import torch

from tilewright import cli, harness, ops
from tilewright.ops.gemm import tuned
from tilewright.runtime import hooks, records

SOURCE = """
import sys
import torch
import tilewright as tw

@tw.jit
def plain(x: tw.Tensor, out: tw.Tensor, *, tile: tuple = (8, 8), factor: int = 2):
    for m, n in tw.parallel(x.shape, tile):
        out[m, n] = x[m, n] * factor

tuned = tw.autotune({"tile": [(8, 8), (4, 16)]})(plain)

if __name__ == "__main__":
    tuned(x := torch.randn(30, 50), out := torch.empty(30, 50))
    assert torch.equal(out, 2 * x)
"""
RUN = "runpy.run_path(sys.argv[1], run_name='__main__')"
ARGUMENTS = "--cpu", "--arg", "x=f32[30,50]", "--arg", "out=f32[30,50]"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    (tmp_path / "mine.py").write_text(SOURCE)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*words):
        with pytest.raises(SystemExit) as ended:
            cli.main(["tune", *(word.replace("mine.py", str(tmp_path / "mine.py")) for word in words)])
        return ended.value.code, *capsys.readouterr()

    return run


def test_tuning_resuming_listing_and_repairing(command, folder):
    status, out, _ = command("mine.py:tuned", *ARGUMENTS, "--budget", "1e-6")
    assert status == 3 and "1 more" in out
    status, out, err = command("mine.py:tuned", *ARGUMENTS)
    assert status == 0 and "1 of 2 candidates" in err and out.count(" us  tile=") == 2
    assert command("mine.py:tuned", *ARGUMENTS) == (0, out, "")
    (path,) = folder.rglob("*.json")
    status, out, _ = command("--list")
    assert status == 0 and records.read(path).winner in out and str(path) in out
    path.write_text(path.read_text()[:99])
    status, _, err = command("--list")
    assert status == 2 and f"{path} is damaged" in err
    status, _, err = command("mine.py:tuned", *ARGUMENTS)
    assert status == 0 and "It will be replaced" in err and records.read(path).winner
    path.write_text(newer := path.read_text().replace('"version": 1', '"version": 7'))
    status, _, err = command("mine.py:tuned", *ARGUMENTS, "--again")
    assert status == 2 and "has version 7" in err and path.read_text() == newer


def test_a_wrong_candidate_fails_the_command(command):
    status, out, err = command("mine.py:plain", *ARGUMENTS, "--try", "tile=(4,16),", "--try", "factor=2,3")
    assert status == 1 and "wrong  factor=3, tile=(4, 16)" in out and "not marked @tw.autotune" in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "name what to tune"),
        (("--list", "--again"), "no other arguments"),
        (("ops.matmul",), "needs --shape"),
        (("ops.matmul", "--shape", "8x8"), "takes MxNxK"),
        (("ops.matmul", "--cpu", "--shape", "999999999"), "do not fit in memory"),
        (("ops.matmul", "--shape", "8", "--budget", "0"), "budget must be"),
        (("mine.py:tuned", "--shape", "8"), "are for ops.matmul"),
        (("mine.py:tuned", "--cpu"), "missing the argument 'x'"),
        (("mine.py:plain", *ARGUMENTS), "has no candidates"),
        (("mine.py:plain", "--try", "tile=(1,"), "cannot read"),
        (("mine.py:plain", "--try", "tile=print(1)"), "cannot read"),
        (("mine.py:plain", "--try", "size=1"), "cannot tune 'size'"),
        (("mine.py:plain", "--try", "factor=1", "--const", "factor=1"), "both"),
    ],
)
def test_bad_usage(command, words, message):
    status, _, err = command(*words)
    assert status == 2 and message in err


def test_scripts_that_start_together_search_once(command, tmp_path):
    script = [
        sys.executable,
        "-c",
        f"import runpy, sys; sys.path[:] = {sys.path!r}; " + RUN,
        tmp_path / "mine.py",
    ]
    processes = [subprocess.Popen(script, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    said = "".join(process.communicate(timeout=300)[1] for process in processes)
    assert [process.returncode for process in processes] == [0, 0] and said.count("Winner") == 1, said


def launched_by(a, b):
    launched = []
    with hooks.intercept(lambda *launch: launched.append(launch)):
        ops.matmul(a, b)
    kernel, _, constants = launched[-1]
    forced = kernel._specializations.forced
    return kernel.__name__, forced[0].sizes if forced else constants.get("tile")


def test_a_record_overrides_the_cost_model(command, folder, device, monkeypatch):
    space = tuned.jit.auto_space
    monkeypatch.setattr(tuned.jit, "auto_space", lambda *args: space(*args)[:2])
    status, _, err = command("ops.matmul", "--shape", "130x70x99", *["--cpu"] * (device == "cpu"))
    assert status == 0, err
    (path,) = folder.rglob("*.json")
    record = records.read(path)
    a, b = torch.randn(130, 99, device=device).bfloat16(), torch.randn(70, 99, device=device).bfloat16().T
    assert len(record.ranking()) > 1
    for label in record.ranking():
        records.save(dataclasses.replace(record, winner=label))
        tuned.forget()
        assert harness.compare(ops.matmul(a, b), a.double() @ b.double(), noise=3e-4).failure is None
        name, tile = launched_by(a, b)
        assert label.startswith(name) and (f"tile={tile}" in label if tile else label == name)
    # An upgrade changes the kernels' source, and so the digest that the record was saved under.
    path.unlink()
    older = record.key._replace(source="an earlier release")
    for label in record.ranking():
        records.save(dataclasses.replace(record, key=older, winner=label))
        tuned.forget()
        name, tile = launched_by(a, b)
        assert f"tile={tile}" in label if tile else label == name
    path = records.path_of(older)
    path.write_text("[]")
    tuned.forget()
    with pytest.warns(records.TuningWarning, match="ops.matmul runs untuned.*damaged"):
        assert harness.compare(ops.matmul(a, b), a.double() @ b.double(), noise=3e-4).failure is None
