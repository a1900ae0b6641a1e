"""No kernel can use a tensor at an odd address, or on an AMD or an old NVIDIA GPU. Operators still work."""

import types

import pytest
import torch
from torch.utils._pytree import tree_leaves

import tilewright as tw
from ops.usual_calls import CALLS
from runtime.samples import scale
from tilewright import harness, ops
from tilewright.backends.cuda import driver
from tilewright.bench.comparison import random_tensors
from tilewright.ops.core import custom_op
from tilewright.runtime import targets

pytestmark = pytest.mark.filterwarnings("ignore:no kernel covers")
GPU = torch.device("cuda", 0)


class OnGpu(torch.Tensor):
    """A CPU tensor that answers as one on a GPU does."""

    device, is_cuda, is_cpu = GPU, True, False

    def to(self, *args, **kwargs):
        if args[:1] == ("cpu",):
            return self.as_subclass(torch.Tensor).clone()
        return super().to(*args, **kwargs)


def at_an_odd_address(x):
    memory = bytearray(x.nbytes + 1)
    return torch.frombuffer(memory, dtype=x.dtype, offset=1).as_strided(x.shape, x.stride()).copy_(x)


@pytest.fixture(params=["odd address", "ROCm", "sm_75"])
def place(request, monkeypatch):
    """Moves a tensor out of the kernels' reach."""
    monkeypatch.delenv("TILEWRIGHT_STRICT")
    ops.coverage(reset=True)
    reason = "address" if request.param == "odd address" else request.param
    if reason == "address":
        yield at_an_odd_address
    else:
        to = torch.Tensor.to
        monkeypatch.setattr(
            torch.Tensor, "to", lambda x, *a, **k: x.as_subclass(OnGpu) if a == (GPU,) else to(x, *a, **k)
        )
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: types.SimpleNamespace(synchronize=int))
        monkeypatch.setattr(torch.version, "hip", "6.4" if reason == "ROCm" else None)
        monkeypatch.setattr(driver, "_driver", int)
        monkeypatch.setitem(driver._devices, 0, types.SimpleNamespace(architecture="sm_75"))
        monkeypatch.setattr(targets, "executor", targets.executor.__wrapped__)
        monkeypatch.setattr(custom_op, "is_plain", lambda values: True)  # the dispatcher strips a subclass
        yield lambda x: x.as_subclass(OnGpu)
    assert not ops.coverage() or any(reason in why for _, why in ops.coverage())


def assert_close(got, expected):
    for x, y in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        x, y = x.detach().as_subclass(torch.Tensor), y.detach()
        if x.is_floating_point():
            assert harness.compare(x, y.double(), noise=1e-4).failure is None
        else:
            assert torch.equal(x, y)


@pytest.mark.parametrize("name", CALLS)
def test_every_operator_forward_and_backward(name, place):
    call = CALLS[name]

    def run(inputs, move):
        inputs = [move(x.clone()) for x in inputs]
        leaves = [x.requires_grad_() for x in inputs[: call.differentiable]]
        results = tree_leaves(call.ours(*inputs))
        assert all(y.device == inputs[0].device for y in results)
        outputs = [y for y in results if y.requires_grad]
        seeds = [move(torch.linspace(-1, 2, y.numel()).view(y.shape)) for y in outputs]
        return results, torch.autograd.grad(outputs, leaves, seeds) if outputs else ()

    inputs = call.inputs(random_tensors("f32", "cpu"), 12)
    expected = run(inputs, lambda x: x)
    ops.coverage(reset=True)
    for _ in range(4):  # so that one is recorded
        assert_close(run(inputs, place), expected)
    assert ops.coverage()


def test_packed_matrices(place):
    a, b, w = torch.randn(16, 128).half(), torch.randn(128, 8).half(), torch.randn(16, 128)
    a[:, ::2] = 0

    def run(move):
        packed, lowbit, x = ops.pack_2to4(move(a)), ops.LowBit.quantize(move(w), "q1_0"), move(b.clone())
        lowbit = ops.LowBit.from_blocks(move(lowbit.to_blocks()), lowbit.shape, "q1_0")
        y = ops.sparse_matmul(packed, x.requires_grad_())
        results = y, packed.to_dense(), lowbit.dequantize(), ops.lowbit_linear(move(w), lowbit)
        assert all(result.device == x.device for result in results)
        return results, torch.autograd.grad(y, x, move(torch.ones(16, 8).half()))

    expected = run(lambda x: x)
    assert_close(run(place), expected)
    assert ops.coverage()


@pytest.mark.parametrize("place", ["ROCm", "sm_75"], indirect=True)
def test_a_bare_kernel_names_the_gpu(place):
    with pytest.raises(tw.DeviceError, match=r"ROCm|sm_75"):
        scale(*map(place, torch.ones(2, 4)))


@pytest.mark.parametrize("place", ["odd address"], indirect=True)
def test_an_odd_address_after_replays_under_a_compiler_and_in_a_gradient(place):
    x, w, grad = torch.randn(3, 64, requires_grad=True), torch.randn(32, 64), torch.randn(3, 32)
    torch.compiler.reset()
    for linear in (ops.linear, torch.compile(ops.linear, fullgraph=True, backend="aot_eager")):
        for weight, seed in [(w, grad)] * 5 + [(place(w), grad), (w, place(grad))]:
            y = linear(x, weight)
            assert_close(
                (y, *torch.autograd.grad(y, x, seed)), (x.double() @ w.double().T, grad.double() @ w.double())
            )
    with ops.strict(), pytest.raises(ops.FallbackError, match="address"):
        ops.blockscale_quantize(place(w))
