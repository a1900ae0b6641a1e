import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer

import tilewright as tw
from runtime import samples
from tilewright import cli
from tilewright.cli.bench import everything
from tilewright.cli.descriptions import assignments
from tilewright.kernels import matmul
from tilewright.kernels.rowwise import softmax

GEMM = f"{matmul.__file__}:matmul"
ADD = f"{samples.__file__}:add"


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*args):
        with pytest.raises(SystemExit) as ended:
            cli.main([str(arg) for arg in args])
        return ended.value.code, *capsys.readouterr()

    return run


def test_python_dash_m(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(tw.__file__).parent.parent))
    done = subprocess.run([sys.executable, "-m", "tilewright", "--help"], capture_output=True, text=True)
    assert done.returncode == 0 and all(name in done.stdout for name in ("bench", "compile", "info"))


def test_info(run, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "[red]x"))
    status, out, _ = run("info")
    found = {line[:15].strip(): line[15:] for line in out.splitlines()}
    assert status == 0 and found["torch"] == torch.__version__ and "[red]x: 0 entries" in found["cache"]
    assert found["CPU tensors"] == "run on cpu" and not found["C compiler"].startswith("missing")
    assert found["GPU"].startswith("missing") != torch.cuda.is_available()


def test_bench_matmul(run, tmp_path):
    path = tmp_path / "out.json"
    options = ["--shape", "72x40x136", "--dtype", "bf16", "--layout", "nk", "--rounds", "1", "--cpu"]
    status, out, _ = run("bench", "matmul", *options, "--json", path)
    document = json.loads(path.read_text())
    assert status == 0 and out.count("72x40x136") == 3 and list(tmp_path.iterdir()) == [path]
    assert "On the CPU" in out and document["machine"]["target"] == "cpu"
    assert document["version"] == 1 and document["machine"]["torch"] == torch.__version__
    assert [result["kernel"] for result in document["results"]] == ["auto", "plain", "fused"]


def test_bench_all_goes_on_after_a_failure_and_reports_the_worst(run, monkeypatch, tmp_path):
    lines = {"refused": "matmul --shape 0", "wrong": "matmul --cpu --shape 8 --dtype f32 --kernel plain"}
    lines["right"] = "attention --cpu --shape 1x1x8x16 --mask full --kernel op --deviation 4"
    monkeypatch.setattr(everything, "CPU_RUNS", lines)
    monkeypatch.setattr("tilewright.bench.matmul.KERNELS", {"plain": lambda a, b, out: out.zero_()})
    status, _, err = run("bench", "all", tmp_path / "new folder", "--cpu", "--rounds", 1)
    assert status == 1 and "MxNxK" in err and "inconclusive: refused, wrong\n" in err
    saved = {path.stem: json.loads(path.read_text())["results"][0] for path in tmp_path.glob("*/*")}
    assert saved.keys() == {"wrong", "right"} and saved["wrong"]["failure"]
    assert saved["right"]["case"]["deviation"] == "4" and saved["right"]["rate"] > 0


def test_bench_all_leaves_no_benchmark_out():
    runs = [line.split() for line in (everything.GPU_RUNS | everything.CPU_RUNS).values()]
    commands = typer.main.get_command(cli.bench.app).commands
    assert {name for name, *_ in runs} == commands.keys() - {"all"}
    for name, *words in runs:
        commands[name].make_context(name, words)  # raises at an option that the command lacks


@pytest.mark.gpu
def test_bench_sustained(run, tmp_path):
    options = "--shape", 1024, "--seconds", 0.02, "--rounds", 1, "--json", tmp_path / "out.json"
    assert run("bench", "sustained", *options)[0] == 0
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [r["case"]["load"] for r in results if r["ratios"]["cuBLAS"]] == ["burst"] * 3 + ["sustained"] * 3


def test_a_wrong_kernel_fails_the_benchmark(run, monkeypatch):
    monkeypatch.setattr("tilewright.bench.matmul.KERNELS", {"plain": lambda a, b, out: out.zero_()})
    status, out, _ = run("bench", "matmul", "--shape", 8, "--kernel", "plain")
    assert status == 1 and "FAILED plain" in out


@pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU")
@pytest.mark.parametrize("name", ["launch", "sustained"])
def test_a_benchmark_that_needs_a_gpu_is_inconclusive_without_one(run, name):
    status, out, _ = run("bench", name)
    assert status == 3 and "needs a GPU" in out


@pytest.mark.parametrize(
    ("stage", "mark"),
    [
        ("ir", "parallel"),
        ("scheduled", "launch"),
        ("source", "__global__"),
        ("ptx", ".entry"),
        ("remarks", "store of out"),
    ],
)
def test_compile_prints_each_stage(run, stage, mark):
    status, out, err = run("compile", ADD, "--emit", stage)
    assert status == 0 and mark in out and "registers" in err and "bytes of shared memory" not in out
    assert "Assuming --arg x=bf16[4096] --arg y=bf16[4096] --arg out=bf16[4096]" in err


@pytest.mark.parametrize(
    ("args", "assumed", "mark"),
    [
        ([GEMM], "a=bf16[4096,4096] --arg b=bf16[4096,4096] --arg out=bf16[4096,4096]", "(128, 256)"),
        ([GEMM, "--arg=a=f16[96,32]", "--arg=b=f16[8,32].T", "--const=bm=64"], "out=f16[96,8]", "(64, 256)"),
        (
            [f"{Path(__file__).parents[2]}/examples/intermediate/rms_norm.py:rms_norm"],
            "weight=bf16[4096]",
            "rsqrt",
        ),
        ([f"{softmax.__file__}:softmax", "--arg", "x=f32[7, 100]"], "out=f32[7,100]", "exp"),
    ],
)
def test_compile_guesses_what_it_is_not_told(run, args, assumed, mark):
    status, out, err = run("compile", *args, "--emit", "ir")
    assert status == 0 and assumed in err and mark in out


@pytest.mark.parametrize("name", ["cpu", "cpu:portable"])
def test_compile_for_the_cpu(run, name):
    status, out, err = run("compile", GEMM, "--target", name)
    assert status == 0 and "int tw_matmul_0(" in out and "bytes of scratch memory" in err


def test_compile_for_metal(run):
    status, out, err = run("compile", ADD, "--target", "metal")
    assert status == 0 and "threadgroup" in out and "bytes of threadgroup memory" in err


def test_descriptions():
    tensors = assignments("--arg", ["a=bf16[8,4].T", "b=int32[3,4]:10,2", "c=e4m3[]"])
    assert [(x.dtype, x.shape, x.stride()) for x in (t.make() for t in tensors.values())] == [
        (torch.bfloat16, (4, 8), (1, 4)),
        (torch.int32, (3, 4), (10, 2)),
        (torch.float8_e4m3fn, (), ()),
    ]
    constants = assignments("--const", ["a=1e-3", "b=f16", "c=relu", "d=(1, None)", "e=-inf"])
    assert list(constants.values()) == [1e-3, tw.float16, "relu", (1, None), -tw.inf]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["compile", "[bold]no.py:k"], "no file '[bold]no.py'"),
        (["compile", matmul.__file__], "It has matmul_auto, matmul, "),
        (["compile", GEMM + "x"], "no kernel named 'matmulx'"),
        (["compile", GEMM, "--arg", "a"], "NAME=VALUE"),
        (["compile", GEMM, "--arg", "a=f17[1,1]"], "unknown dtype 'f17'"),
        (["compile", GEMM, "--arg", "a=f16[-1]"], "cannot read"),
        (["compile", GEMM, "--arg", "a=f16[4,4]:1"], "no such tensor"),
        (["compile", GEMM, "--arg", "bm=64"], "--arg cannot set 'bm'"),
        (["compile", GEMM, "--arg=a=f16[8,16]", "--arg=b=f16[24,8]"], "is 24, K is 16"),
        (["compile", GEMM, "--target", "sm_1"], "cannot compile for 'sm_1'"),
        (["compile", GEMM, "--target", "cpu:sse"], "unknown instruction set 'sse'"),
        (["compile", GEMM, "--target", "cpu", "--emit", "ptx"], "has no PTX"),
        (["compile", GEMM, "--emit", "sass"], "sass"),
        (["bench", "matmul", "--shape", "4x4"], "MxNxK"),
        (["bench", "matmul", "--shape", "0"], "MxNxK"),
        (["bench", "matmul", "--shape", "999999999"], "do not fit in memory"),
        (["bench", "rows", "--dtype", "[/i8]"], "not '[/i8]'"),
        (["bench", "rows", "--json", "no/such/folder.json"], "there is no folder"),
    ],
)
def test_bad_input_ends_with_status_2(run, args, cause):
    status, out, err = run(*args)
    assert (status, out) == (2, "") and cause in err and "Traceback" not in err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("print('hello')\n1 / 0", ":2 did not load: ZeroDivisionError"),
        ("def", "SyntaxError"),
        ("exit(0)", "Exit"),
    ],
)
def test_a_file_that_does_not_load(run, tmp_path, text, cause):
    (tmp_path / "broken.py").write_text(text.replace("exit", "raise SystemExit"))
    status, out, err = run("compile", f"{tmp_path}/broken.py:kernel")
    assert (status, out) == (2, "") and cause in err
