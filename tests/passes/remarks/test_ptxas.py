"""What ptxas did to a kernel is among its remarks, and a launch warns of the worst."""

import inspect
import warnings

import pytest
import torch

import shim
import tilewright as tw
from remarks import about, hows, like
from tilewright.backends import cuda
from tilewright.backends.cuda import remarks as ptxas
from tilewright.kernels.matmul import matmul
from tilewright.runtime import call_cache, targets
from tilewright.runtime.executors import cuda as executor


@tw.jit
def swapping(a, b, out, *, pending):
    with tw.launch(1):
        left, right = tw.shared((64, 64), a.dtype), tw.shared((64, 64), b.dtype)
        left[...], right[...] = a[:64, :64], b[:64, :64]
        acc, other = tw.zeros((64, 64)), tw.zeros((64, 64))
        for _ in range(a.shape[0]):
            acc, other = other, tw.mma_async(left, right, acc)
            tw.mma_wait(pending)
        tw.mma_wait()
        out[:64, :64] = acc + other


@tw.jit(warps=4)
def crowded(x, out, *, rows):
    for i in tw.parallel(x.shape[0], rows):
        tiles = [x[i, :64].astype(tw.float32) + j for j in range(6)]
        for _ in range(x.shape[1]):
            tiles = [tile * tile for tile in tiles]
        out[i, :64] = sum(tiles)


def test_serialised_mmas():
    slow, fast = (swapping.compile(*[like(64, 64)] * 3, pending=n).remarks for n in (1, 0))
    assert hows(slow, "kernel") == ["in registers", "serialised"] and hows(fast, "kernel") == ["in registers"]
    assert (
        "accumulator registers" in about(slow, "kernel")[1].reason
        and "Wait" in about(slow, "kernel")[1].advice
    )


def test_spills():
    slow, fast = (crowded.compile(*[like(128, 64)] * 2, rows=rows) for rows in (128, 32))
    (missed,) = about(slow.remarks, "kernel")
    assert slow.spills >= ptxas.HEAVY_SPILL_BYTES and f"{slow.spills:,} bytes spilled" in missed.text
    assert "128 x 64 float32" in missed.reason and "takes 64" in missed.reason and "smaller" in missed.advice
    assert hows(fast.remarks, "kernel") == ["in registers"]


@pytest.fixture(params=["mock", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch, tmp_path):
    """The mock builds with NVRTC through the disk cache, and launches nothing."""
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    if request.param == "mock":
        gpu = shim.Device()
        monkeypatch.setattr(gpu, "load", lambda cubin, functions: [0] * len(functions))
        monkeypatch.setattr(gpu, "launch", lambda *_: 0)
        monkeypatch.setattr(executor, "gpu_of", lambda device: gpu)
        on_gpu = executor.Cuda(None, None)
        monkeypatch.setattr(targets, "executor", lambda *_: on_gpu)
    call_cache.clear_all()
    yield "cuda" if request.param == "cuda" else "cpu"
    call_cache.clear_all()


def caught(kernel, device, count, **constants):
    """The warnings of several launches, and the line that made those."""
    tensors = [torch.zeros(128, 128, dtype=torch.bfloat16, device=device) for _ in range(count)]
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        for _ in range(5):
            _, line = kernel(*tensors, **constants), inspect.currentframe().f_lineno
    return [
        (str(x.message), (x.filename, x.lineno) == (__file__, line))
        for x in found
        if x.category is tw.PerformanceWarning
    ]


@pytest.mark.parametrize(
    ("kernel", "options", "count", "constants", "harm"),
    [
        (swapping, {}, 3, {"pending": 1}, "serialised its MMAs"),
        (crowded, {"warps": 4}, 2, {"rows": 128}, "spilled"),
    ],
    ids=["serialised", "spilled"],
)
def test_a_launch_warns_once_from_a_cold_cache_or_a_warm_one(
    device, monkeypatch, kernel, options, count, constants, harm
):
    for _ in ("cold", "warm"):
        ((text, is_at_caller),) = caught(tw.jit(**options)(kernel), device, count, **constants)
        assert is_at_caller and f"'{kernel.__name__}'" in text and harm in text and "--emit remarks" in text
        monkeypatch.setattr(cuda, "compile_module", None)


def test_a_healthy_kernel_does_not_warn(device):
    assert not caught(tw.jit(swapping), device, 3, pending=0)


def test_only_the_users_own_kernels_warn(device, monkeypatch):
    monkeypatch.setattr(ptxas, "HEAVY_SPILL_BYTES", 0)
    assert caught(tw.jit(swapping), device, 3, pending=0)
    assert not caught(tw.jit(matmul), device, 3)
