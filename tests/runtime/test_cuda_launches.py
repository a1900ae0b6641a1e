"""The CUDA launcher under the call cache, with the host model or a mock in the driver's place."""

import struct

import pytest
import torch

import shim
import tilewright as tw
from runtime.samples import poisoned, reverse_and_double, scale
from tilewright import ops, passes, torch_internals
from tilewright.backends import cuda
from tilewright.backends.cuda import driver
from tilewright.harness import compare
from tilewright.kernels.matmul import matmul
from tilewright.runtime import call_cache, targets
from tilewright.runtime.executors import cuda as executor


class Gpu(shim.Device):
    """It has streams, and can lack a context, as the driver does in a new thread."""

    def __init__(self):
        super().__init__()
        self.memory, self.stream, self.streams, self.refusals = [(1, 1 << 62)], 0, [], 0

    def current_stream(self, index):
        return self.stream

    def launch(self, config, *rest):
        if self.refusals:
            self.refusals -= 1
            return 201
        self.streams += struct.unpack_from("<Q", config, 32)
        return super().launch(config, *rest)


@pytest.fixture
def gpu(monkeypatch):
    def build(kernel, chip, assembled_for):
        module = cuda.emit(passes.lower(kernel, chip))
        return module, module.source.encode()

    monkeypatch.setattr(executor, "gpu_of", lambda device: Gpu())
    monkeypatch.setattr(executor, "build", build)
    on_gpu = executor.Cuda(None, None)
    monkeypatch.setattr(targets, "executor", lambda *_: on_gpu)
    call_cache.clear_all()
    yield on_gpu.gpu
    call_cache.clear_all()


def test_tensor_maps_follow_sizes_and_addresses(gpu, monkeypatch):
    kernel = tw.jit(matmul)
    for m in (24, 24, 24, 24, 70, 24, 72):
        a, b, out = torch.randn(m, 40).bfloat16(), torch.randn(40, 48).bfloat16(), poisoned(m, 48)
        for _ in range(3):
            kernel(a.normal_(), b, out, bm=64, bn=64)
            assert compare(out, a.double() @ b.double(), noise=1e-4).failure is None
        monkeypatch.setattr(kernel, "_resolve", None)


@pytest.mark.parametrize("kind", ["kernel", "pure operator", "library operator"])
def test_each_launch_goes_to_the_current_stream_once(gpu, kind):
    kernel = tw.jit(scale)

    def doubled(x: torch.Tensor) -> torch.Tensor:
        kernel(x, out := torch.empty_like(x))
        return out

    if kind == "pure operator":
        doubled = ops.custom_op("cuda_launches::doubled", pure=True)(doubled)
    function = (lambda x: ops.add(x, x)) if kind == "library operator" else doubled
    memory = torch.randn(200)
    for step, n in enumerate([8] * 12 + list(range(12, 60, 4))):
        gpu.stream, gpu.refusals = step // 3 % 2 << 40, step % 5 == 4
        assert torch.equal(function(memory[:n]), 2 * memory[:n])
        assert gpu.streams == [gpu.stream]
        gpu.streams.clear()


def test_workspaces_and_empty_launches(gpu):
    kernel = tw.jit(reverse_and_double)
    for n in (300, 300, 300, 0, 0, 0, 520, 300):
        kernel(x := torch.randn(n), out := poisoned(n))
        assert torch.equal(out, 2 * x.flip(0))


def test_a_device_starts_and_allocates(monkeypatch):
    class Library:
        def __getattr__(self, name):
            def call(result, *args):
                result._obj.value = {(75, 0): 9, (16, 0): 132}.get(args, name == "cuDeviceGetCount")
                return 0

            return call

    allocated = []
    monkeypatch.setattr(driver, "_driver", Library)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", int)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(
        torch._C._dynamo.guards, "_empty_strided_cuda", torch._C._dynamo.guards._empty_strided_cpu
    )
    monkeypatch.setattr(
        torch, "empty_strided", lambda *_, dtype, device: allocated.append(device) or torch.ones(1)
    )
    current = [0]
    monkeypatch.setattr(torch_internals, "current_device", lambda: current[0])
    device = driver.Device(0)
    assert (device.architecture, device.sm_count, device.is_only_one) == ("sm_90a", 132, True)
    address, owner = device.allocate(100)
    assert (address, owner.nbytes, allocated) == (owner.data_ptr(), 100, [])
    current[0] = 1
    device.allocate(100)
    assert allocated == [torch.device("cuda", 0)]
