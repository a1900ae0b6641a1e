"""Each program in examples/bugs gets its diagnosis, and none once its fault is mended."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUGS = ROOT / "examples" / "bugs"


def swap(first, second, indent):
    gap = "\n" + " " * indent
    return first + gap + second, second + gap + first


# For each example: what its diagnosis must say, and the edit that mends it.
EXPECTED = {
    "accumulator_in_flight": (
        ["race on the accumulator acc", 'role "main" of block 0', "out[:, :] = acc", "acc = tw.mma_async("],
        swap("out[:, :] = acc", "tw.mma_wait()", 8),
    ),
    "aliased_arguments": (
        ["race on out[128]", "(m=0) reads it as part of x", "(m=128)", "out[m] = step", "step = x["],
        ("(x, x)", "(x, x.copy())"),
    ),
    "early_exit": (
        ["race", "block 1 signals an event of block 0", "arrive(cluster=True)", "with tw.launch("],
        ("arrive(cluster=True)", "arrive(cluster=True); finished[0].wait()"),
    ),
    "early_release": (
        ["race on stages[0, 0, 0] of block 0", '"producer"', '"consumer"', "tw.copy_async(", "tw.mma_async("],
        swap("ring.release(s)", "tw.mma_wait()", 16),
    ),
    "missing_arrival": (
        [
            'deadlock: role "consumer" of block 0',
            "landed[0] of block 0",
            "1 of 2 arrivals missing",
            ".wait()",
        ],
        ("arrivals=2", "arrivals=1"),
    ),
    "multicast_mismatch": (
        ["race on tile[", "block 0 multicasts x[0, 0:64, 0:64]", "block 1 multicasts x[1, 0:64, 0:64]"],
        ("x[page]", "x[0]"),
    ),
    "out_of_bounds": (
        ["out of bounds", "(m=0)", "table[100, 0]", "(100, 16)", "table[tokens[m], :]"],
        ("[3, 100, 7]", "[3, 99, 7]"),
    ),
    "overlapping_writes": (
        ["race on out[0]", "(m=0)", "(m=128)", "out[0] += "],
        ("out[0] += x[m].sum()", "tw.atomic_add(out[0], x[m].sum())"),
    ),
    "phase_overrun": (
        ["race on filled[0] of block 0", "phase overrun", "filled[0].wait()", "filled[0].arrive()"],
        ("filled[0]", "filled[i]"),
    ),
    "read_before_event": (
        ["race on tile[0, 0] of block 0", "2 * tile", "tw.copy_async("],
        swap("out[:, :] = 2 * tile", "landed[0].wait()", 8),
    ),
    "staging_reused": (
        ["race on staging[0, 0] of block 0", "staging[:, :] = ", "tw.copy_async("],
        ("staging[:, :] = ", "tw.copy_wait(); staging[:, :] = "),
    ),
    "uninitialised_shared": (
        ["uninitialised", "sums[0] of block 0", "sums[:] += ", "sums = tw.shared("],
        ("x.dtype)", "x.dtype); sums[:] = 0"),
    ),
}


def test_every_example_is_listed():
    assert {path.stem for path in BUGS.glob("*.py")} == set(EXPECTED)


@pytest.mark.parametrize("name", EXPECTED)
def test_example_exits_with_its_diagnosis(name):
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(BUGS / f"{name}.py"), run_name="__main__")
    check_diagnosis(name, ended.value.code)


def check_diagnosis(name, text):
    assert text.startswith(f"{name}.py:")
    assert [words for words in EXPECTED[name][0] if words not in text] == [], text


def test_a_script_prints_the_diagnosis_and_nothing_before_it():
    name = "read_before_event"
    path = os.pathsep.join([str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, BUGS / f"{name}.py"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path})
    assert done.returncode == 1
    check_diagnosis(name, done.stderr)


@pytest.mark.parametrize("name", EXPECTED)
def test_mended_example_is_clean(name, tmp_path):
    source, mended = (BUGS / f"{name}.py").read_text(), tmp_path / f"{name}.py"
    mended.write_text(source.replace(*EXPECTED[name][1]))
    try:
        runpy.run_path(str(mended), run_name="__main__")
    except SystemExit as verdict:
        pytest.fail(str(verdict))
