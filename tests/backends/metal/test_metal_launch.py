import math

import pytest
import torch

import metal_shim
import tilewright as tw
from data import random
from metal_shim import shaders
from tilewright.backends import metal
from tilewright.backends.metal import device, program, role
from tilewright.kernels.matmul import matmul_explicit
from tilewright.runtime import arguments, targets


@tw.jit
def scale(x, out, by):
    for m in tw.parallel(x.shape[0], 64):
        out[m] = x[m] * by


@tw.jit
def transpose(x, out):
    for m, n in tw.parallel(x.shape, (128, 128)):
        out[m, n] = x[m, n] + x[n, m].T


@tw.jit
def symmetrise(x, out):
    """One tile in two layouts, which no choice of loads can spare its scratch."""
    for m, n in tw.parallel(x.shape, (128, 128)):
        tile = x[m, n].copy()
        out[m, n] = tile + tile.T


@pytest.fixture
def dispatches(monkeypatch):
    """The number of threadgroups in each dispatch."""
    seen, launch = [], shaders.Shader.__call__

    def record(self, *buffers, threads, group_size):
        seen.append(threads // group_size)
        launch(self, *buffers, threads=threads, group_size=group_size)

    metal_shim.call(scale, torch.ones(1), torch.ones(1), 1)  # the first launch probes the device
    monkeypatch.setattr(shaders.Shader, "__call__", record)
    return seen


def test_calls_alike_but_for_their_tensors_each_use_their_own():
    for offset in (0, 0, 0, 4, 4, 1, 1):
        x, whole = random(108, dtype=torch.float32, seed=offset), torch.full((108,), math.nan)
        metal_shim.call(scale, x[offset:][:100], whole[offset:][:100], 3.0)
        assert torch.equal(whole[offset:][:100], x[offset:][:100] * 3) and whole.isnan().sum() == 8


def test_scalars_keep_their_bits():
    out = torch.ones(1, dtype=torch.int64)
    metal_shim.call(scale, torch.tensor([-1]), out, (1 << 62) + 1)
    assert out.item() == -(1 << 62) - 1
    for zero in (0.0, -0.0):
        metal_shim.call(scale, torch.ones(1), out := torch.ones(1), zero)
        assert repr(out.item()) == repr(zero)


def test_only_tensors_in_one_buffer_overlap():
    first, second = (metal_shim.to_mps(torch.zeros(1 << 16)) for _ in range(2))
    assert abs(first.data_ptr() - second.data_ptr()) < first.nbytes
    start, later, other = (arguments.read("x", "", x).pointer for x in (first, first[5:], second))
    assert later - start == 20 and abs(other - start) > first.nbytes and start % 16 == other % 16 == 0


def test_scratch_too_large_for_threadgroup_memory_goes_to_device_memory(dispatches, monkeypatch):
    x, out = random(384, 384, dtype=torch.float32), torch.full((384, 384), math.nan)
    built = symmetrise.compile(x, out, target="metal")
    assert built.shared_bytes == 0 and "65,536 bytes of scratch" in built.warnings[0]
    monkeypatch.setattr(program, "_SPILL_BYTES", 4 * 65_536)
    metal_shim.call(symmetrise, x, out)
    tiles = x.view(3, 128, 3, 128)
    assert torch.equal(out.view_as(tiles), tiles + tiles.transpose(1, 3)) and dispatches == [4, 4, 1]


def test_the_shim_notices_a_missing_barrier(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", "0")
    monkeypatch.setattr(role.Role, "sync", lambda self: None)
    x, out = random(128, 128, dtype=torch.float32), torch.zeros(128, 128)
    metal_shim.call(tw.jit(symmetrise), x, out)
    assert out.isnan().any()


def test_an_empty_loop_dispatches_nothing(dispatches):
    metal_shim.call(scale, torch.ones(0), torch.ones(0), 2.0)
    assert dispatches == []


def test_a_module_comes_back_from_the_disk_cache(monkeypatch):
    x, out = torch.arange(5, dtype=torch.int16), torch.zeros(5, dtype=torch.int16)
    metal_shim.call(scale, x, out, 2)
    monkeypatch.setattr(metal, "emit", None)
    metal_shim.call(tw.jit(scale), x, out, 3)
    assert torch.equal(out, 3 * x)


def test_a_gpu_of_another_kind_is_refused(monkeypatch):
    like = metal_shim.to_mps(torch.ones(1))
    with metal_shim.running():
        metal.check_device(like)
        monkeypatch.setattr(device, "LANES", device.LANES[::-1])
        with pytest.raises(tw.DeviceError, match="spreads a SIMD-group matrix"):
            metal.check_device(like)
        monkeypatch.setattr(shaders.Shader, "thread_execution_width", 64)
        with pytest.raises(tw.DeviceError, match="SIMD-groups of 32 threads; this GPU's have 64"):
            metal.check_device(like)


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="this PyTorch has Metal")
def test_pytorchs_own_refusal_is_passed_on():
    with pytest.raises(tw.DeviceError, match="MPS is not available"):
        metal.check_device(torch.ones(1))


def test_targets_and_devices_must_agree():
    x = torch.ones(4)
    assert targets.default_target("mps:0") == "metal"
    with pytest.raises(tw.ArgumentError, match="needs torch tensors on mps, but these are on cpu"):
        scale.on("metal")(x, x, 1)
    with pytest.raises(tw.ArgumentError, match="the sim target cannot reach tensors on mps"):
        metal_shim.call(scale.on("sim"), x, x, 1)


@tw.jit
def count(x):
    for m in tw.parallel(x.shape[0], 4):
        tw.atomic_add(x[m], 1)


@tw.jit
def show(x):
    for m in tw.parallel(x.shape[0], 4):
        print(x[m])


@tw.jit
def precise_sum(x):
    for m in tw.parallel(x.shape[0], 4):
        x[m] = x[m].astype(tw.float64).sum()


@pytest.mark.parametrize(
    ("kernel", "tensors", "message"),
    [
        (matmul_explicit, [torch.ones(8, 8).half() for _ in range(3)], "'matmul_explicit' is an explicit"),
        (transpose, [torch.ones(8, 8).double(), torch.ones(8, 8)], "no float64, and 'x' has that type"),
        (precise_sum, [torch.ones(8)], "no float64, and this tile has that type"),
        (count, [torch.ones(8).long()], "no atomics on int64"),
        (show, [torch.ones(8)], "cannot print"),
    ],
)
def test_what_metal_lacks_is_refused_by_name_and_line(kernel, tensors, message):
    with pytest.raises(tw.CompileError, match=message) as refusal:
        kernel.compile(*tensors, target="metal")
    assert refusal.value.location.text.strip()
