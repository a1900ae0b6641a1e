"""Every example validates where it can run and compiles where it cannot; a wrong one exits with 1."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tilewright as tw
from data import random
from tilewright import harness

ROOT = Path(__file__).parent.parent / "examples"
ALL = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("*/*.py") if path.parent.name != "bugs")
RANKED = "advanced/allreduce.py"  # on cpu and cuda it starts processes, so tests/ranks runs it there
SINGLE = [name for name in ALL if name != RANKED]
EXPLICIT = [name for name in SINGLE if name.startswith("hopper/")]
PLAIN = [name for name in SINGLE if name not in EXPLICIT]
gpu = pytest.mark.gpu


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs a file as a script in this process. Gives its exit status and what it printed."""

    def run(name, *args):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [str(name), *args])
        status = 0
        try:
            runpy.run_path(str(ROOT / name), run_name="__main__")
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("name", "platform"),
    [
        *((name, platform) for name in PLAIN for platform in ("sim", "sim:sm_90a", "cpu")),
        *((name, "sim") for name in EXPLICIT),
        *(pytest.param(name, "cuda", marks=gpu) for name in SINGLE),
        *(pytest.param(name, "cuda:sm_80", marks=gpu) for name in PLAIN),
    ],
)
def test_passes(run, name, platform):
    status, text = run(name, "-p", platform)
    ran_on = "cuda:sm_80" if (name, platform) == ("hopper/1_cp_async.py", "cuda") else platform
    assert status == 0 and f"on {ran_on}: passed" in text, text


@pytest.mark.parametrize(
    ("name", "platform"), [*((name, "cuda") for name in SINGLE), *((name, "metal") for name in PLAIN)]
)
def test_compiles(run, name, platform):
    status, text = run(name, "-p", platform, "--compile-only")
    assert status == 0 and "compiled for" in text and "warning" not in text, text
    assert set(re.findall(r"([\d,]+) bytes spilled", text)) <= {"0"}, text


@pytest.mark.parametrize("name", EXPLICIT)
@pytest.mark.parametrize("args", ["-p cpu", "-p metal --compile-only"])
def test_explicit_kernels_are_refused_by_name(run, name, args):
    status, text = run(name, *args.split())
    assert status == 2 and "explicit" in text, text


@gpu
@pytest.mark.parametrize("name", ["beginner/hello_world.py", "intermediate/gemm.py"])
def test_bench(run, name):
    status, text = run(name, "-p", "cuda", "--bench")
    assert status == 0 and re.search(r"(GB|TFLOP)/s +torch us +ratio", text), text


@pytest.mark.parametrize(("args", "word"), [("-p sim", "passed"), ("-p cuda --compile-only", "compiled")])
def test_ranks(run, args, word):
    status, text = run(RANKED, *args.split())
    assert status == 0 and word in text, text


MISTAKES = {
    "beginner/hello_world.py": ("a[m, n] + b[m, n]", "a[m, n] - b[m, n]"),
    "beginner/matmul.py": ("a[m, :] @ b[:, n]", "a[m, 1:] @ b[1:, n]"),
    "intermediate/gemm.py": ("tw.tiles(K, bk)", "tw.tiles(K // bk * bk, bk)"),
    "intermediate/auto_tiles.py": ("acc + bias[n], 0)", "acc, 0) + bias[n]"),
    "intermediate/layer_norm.py": ("variance + eps", "variance"),
    "intermediate/rms_norm.py": ("squares / N", "squares / (N + 100)"),
    "intermediate/rope.py": (":half].copy()", ":half]"),
    "intermediate/softmax.py": ("rows - rows.max(1, keepdims=True)", "rows"),
    "advanced/gemm_eltwise.py": ("acc + residual", "acc.astype(tw.bfloat16) + residual"),
    "advanced/multi_proj.py": ("project(x, wv, v)", "project(x, wk, v)"),
    "advanced/topk.py": ("n.start + places", "places"),
    "applied/adamw.py": ("1 - beta2**step", "1 - beta1**step"),
    "applied/conv2d.py": ("filters[k, r, s, c]", "filters[k, s, r, c]"),
    "applied/cross_entropy.py": ("row_sum * tw.exp(row_max - new_max)", "row_sum"),
    "applied/dropout.py": ("m.indices()[:, None] * N + n.indices()", "m.indices()[:, None] + n.indices()"),
    "applied/int4_matmul.py": ("[pairs & 15, pairs >> 4]", "[pairs >> 4, pairs & 15]"),
    "applied/linear_attention.py": ("rate * (i + 1)", "rate * i"),
    "applied/selective_scan.py": ("earlier[1], later[0], later[1]", "later[1], earlier[0], earlier[1]"),
    "applied/sliding_window.py": ("behind < window", "behind <= window"),
    "beyond_ml/compaction.py": ("where=keep)", "where=places >= 0)"),
    "beyond_ml/counting_sort.py": ("cursors.cumsum(0) - cursors", "cursors.cumsum(0)"),
    "beyond_ml/histogram.py": ("tw.atomic_add(counts[bins], 1)", "counts[bins] += 1"),
    "beyond_ml/native_block.py": ("for bit in range(32))", "for bit in range(31))"),
    "beyond_ml/nearest_neighbour.py": ("closest < least", "closest > least"),
    "beyond_ml/ray_march.py": ("case 1:", "case 3:"),
}


@pytest.mark.parametrize("name", PLAIN)
def test_a_mistake_exits_with_1(run, name, tmp_path):
    source, (right, wrong) = (ROOT / name).read_text(), MISTAKES[name]
    assert source.count(right) == 1
    (tmp_path / "wrong.py").write_text(source.replace(right, wrong))
    status, text = run(tmp_path / "wrong.py")
    assert status == 1 and "passed" not in text, text


def test_the_first_example_runs_as_a_script():
    environment = os.environ | {"PYTHONPATH": str(ROOT.parent / "src")}
    command = [sys.executable, ROOT / "beginner/hello_world.py"]
    assert b"add on sim: passed" in subprocess.check_output(command, timeout=180, env=environment)


def test_the_picture_is_saved(run, tmp_path):
    from PIL import Image

    assert run("beyond_ml/ray_march.py", "-p", "cpu")[0] == 0
    with Image.open(tmp_path / "ray_march.png") as picture:
        red, green, blue = picture.getpixel((picture.width // 2 - 10, picture.height // 2 - 10))
    assert red > 2 * max(green, blue)


def test_the_projections_share_a_launch():
    case = runpy.run_path(str(ROOT / "advanced/multi_proj.py"))["case"](False)
    tensors = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in case.arguments.values()]
    assert case.kernel.compile(*tensors).ptx.count(".entry") == 1


@pytest.mark.parametrize("width", [16, 17, 520, 1045])
def test_topk_gives_a_tie_to_the_lowest_column(width):
    kernel = runpy.run_path(str(ROOT / "advanced/topk.py"))["topk"]
    arguments = {
        "scores": harness.Input((5, width), init=lambda shape: torch.randint(0, 3, shape).log()),
        "values": harness.Output((5, 16)),
        "columns": harness.Output((5, 16), torch.int32),
    }

    def golden(scores):
        return [x[:, :16] for x in scores.sort(descending=True, stable=True)]

    assert (
        harness.validate(harness.Case(kernel, arguments, golden, constants={"k": 16})).errors["columns"] == 0
    )


def test_the_cross_entropy_has_torchs_gradient():
    loss = runpy.run_path(str(ROOT / "applied/cross_entropy.py"))["cross_entropy"]
    logits, targets = 3 * random(4, 5003, dtype=torch.float32), torch.tensor([5002, -100, 3000, 0])
    logits[0, :4500] = -torch.inf
    ours, exact = logits.clone().requires_grad_(), logits.double().requires_grad_()
    found, expected = loss(ours, targets), torch.nn.functional.cross_entropy(exact, targets)
    (3 * found).backward(), (3 * expected).backward()
    torch.testing.assert_close((found, ours.grad), (expected.float(), exact.grad.float()))
    with pytest.raises(tw.ExecutionError, match="there is no word 5003"):
        loss(logits, targets.clamp(min=0) + 1)


def test_the_catalogue_lists_every_example():
    assert set(re.findall(r"\]\((\w+/\w+\.py)\)", (ROOT / "README.md").read_text())) == set(ALL)
