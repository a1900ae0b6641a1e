"""Release 0.1's code wrote the files in `gemm_records_v1`, with made-up times. Never edit them."""

import shutil
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tilewright import passes
from tilewright.ops.gemm import tuned
from tilewright.ops.gemm.heuristics import Operand, Problem
from tilewright.runtime import records

SAMPLES = Path(__file__).parent / "gemm_records_v1"
H100 = passes.architecture("sm_90a")
THIN = Problem(H100, 1, 48, 512, 8192, a=Operand(alignment=16))


@pytest.mark.parametrize(
    ("problem", "winner"),
    [
        (THIN, "tiled_matmul, tile=(64, 64, 128), split=132"),
        (Problem(H100, 1, 16, 16384, 4096, b=Operand(False)), "tiled_matmul, tile=(16, 128, 256), swap=True"),
        (Problem(H100, 1, 4096, 4096, 4096, itemsize=1), "halved_matmul"),
        (Problem(H100, 1, 1, 4096, 4096), "tiled_matmul, tile=(64, 64, 128)"),
    ],
)
def test_a_released_record_still_picks_the_kernel(problem, winner, folder, monkeypatch):
    shutil.copytree(SAMPLES, folder)
    monkeypatch.setattr(records, "device_name", lambda executor: "Sample GPU, sm_90a, 132 SMs")
    assert tuned._recorded(problem, torch.device("cpu")) == tuned.choices(problem)[winner]


def test_any_winner_of_a_released_record_keeps_its_tile():
    (record,) = (x for x in map(records.read, SAMPLES.rglob("*.json")) if x.example == "48x512x8192")
    current = tuned.choices(THIN)
    for label in record.trials:
        found = tuned.nearest(label, current)
        assert label.partition("tile=")[2].partition(")")[0] in found
        assert all((word in label) == (word in found) for word in ("split", "cluster", "pingpong"))


def test_a_tile_that_is_gone_gives_way_to_the_nearest():
    current = tuned.choices(THIN)
    found = tuned.nearest("split_matmul, tile=(32, 64, 256), parts=4", current)
    assert found == "tiled_matmul, tile=(16, 64, 256), swap=True, split=132"
    assert tuned.nearest("another_kernel", current) is None


def test_an_unchanged_kernel_keeps_the_digest_that_the_release_gave_it():
    @tw.autotune({"width": [64, 128]})
    @tw.jit
    def scale(x, out, *, width=64):
        for m in tw.parallel(x.shape[0], width):
            out[m] = tw.exp(x[m]) * 2

    assert scale._refresh().digest == "f7ca76f9783c8b73"
