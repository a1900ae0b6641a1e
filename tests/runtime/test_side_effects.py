"""Autograd learns of a kernel's writes, and a tracer that would lose the launch is refused."""

import sys
import types

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import metal_shim
import tilewright as tw
from runtime.samples import add, poisoned, scale, warm
from tilewright import ops, timeline


@pytest.fixture(params=["cpu", "sim", "autotuned"])
def kernel(request, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TUNE", "0")
    return tw.autotune({"offset": [0, 1]})(scale) if request.param == "autotuned" else scale.on(request.param)


def assert_only_writes_raise_versions(kernel, x, out):
    for n in (16, 16, 16, 16, 8, 12, 16):
        before = x._version, out._version
        kernel(x[:n], out[:n], n)
        assert x._version == before[0] and out._version > before[1]


def test_a_write_raises_the_version_counter(kernel):
    assert_only_writes_raise_versions(kernel, torch.ones(16), poisoned(16))


@pytest.mark.gpu
def test_a_write_raises_the_version_counter_on_a_gpu():
    assert_only_writes_raise_versions(scale, torch.ones(16, device="cuda"), poisoned(16, device="cuda"))


def test_a_write_raises_the_version_counter_on_metal_and_in_a_timeline(tmp_path):
    with metal_shim.running():
        assert_only_writes_raise_versions(scale, *map(metal_shim.to_mps, (torch.ones(16), poisoned(16))))
    with timeline.record(1, tmp_path, repeats=2):
        assert_only_writes_raise_versions(scale, torch.ones(16), poisoned(16))


def test_autograd_notices_a_write_to_a_saved_tensor(kernel):
    w, x = torch.ones(4, requires_grad=True), torch.ones(4)
    for _ in range(4):
        loss = (w * x).sum()
        kernel(x, x, 5.0)
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()


def test_a_tensor_that_requires_grad_is_written_only_without_grad_mode(kernel):
    x, w = torch.ones(4), torch.nn.Parameter(torch.zeros(4))
    warm(kernel, x, poisoned(4))
    with torch.no_grad():
        warm(kernel, x, w, 3.0)
    for out in (w, w * 1, w[:]):
        with pytest.raises(tw.ArgumentError, match=r"(?s)writes 'out', which requires grad.*custom_op"):
            kernel(x, out, 5.0)
        assert (out == 3).all()
    warm(kernel, w, x)
    assert (x == 6).all()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_tensor_with_a_tangent_is_not_written(kernel):
    x, out = torch.ones(4), poisoned(4)
    with forward_ad.dual_level():
        warm(kernel, forward_ad.make_dual(x, x), out)
        with pytest.raises(tw.ArgumentError, match=r"writes 'out', which has a forward-mode tangent"):
            kernel(x, dual := forward_ad.make_dual(out, x), 5.0)
        assert (out == 2).all()
        kernel(x, dual.detach(), 5.0)
    assert (out == 5).all()


def test_inference_tensors_have_no_version_counter(kernel):
    with torch.inference_mode():
        x, out = torch.ones(4), poisoned(4)
        warm(kernel, x, out)
    warm(kernel, out, x)
    assert (x == 4).all()


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def compiled_whole(function, x):
    torch.compiler.reset()
    (compiled := torch.compile(function, fullgraph=True, backend="aot_eager"))(x)
    return compiled


TRACERS = {
    "make_fx": lambda f, x: make_fx(f)(x),
    "make_fx, before dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "make_fx, fake": lambda f, x: make_fx(f, tracing_mode="fake")(x),
    "export": lambda f, x: torch.export.export(Model(f), (x,)).module(),
    "strict export": lambda f, x: torch.export.export(Model(f), (x,), strict=True).module(),
    "jit.trace": lambda f, x: torch.jit.trace(f, (x,)),
    "symbolic_trace": lambda f, x: torch.fx.symbolic_trace(Model(f)),
    "fullgraph": compiled_whole,
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_is_refused_and_takes_an_operator_instead(tracer, kernel):
    def doubled(x: torch.Tensor) -> torch.Tensor:
        kernel(x, out := torch.empty_like(x))
        return out

    x, operator = torch.ones(4), ops.custom_op("side_effects::doubled")(doubled)
    warm(doubled, x)
    with pytest.raises(Exception, match=r"ops\.custom_op"):
        TRACERS[tracer](doubled, x)
    assert TRACERS[tracer](lambda x: operator(x), x)(x + 2).tolist() == [6] * 4


def test_a_mode_that_makes_no_graph_lets_kernels_run(kernel):
    x, out = torch.ones(4), poisoned(4)
    with FlopCounterMode(display=False):
        warm(kernel, x, out)
    assert (out == 2).all()


@pytest.mark.filterwarnings("error::UserWarning")
def test_torch_compile_breaks_its_graph_at_a_kernel(kernel):
    def function(x):
        y, out = x + 1, torch.empty_like(x)
        for factor in (2.0, 3.0):
            kernel(y, out, factor=factor)
            add(out, x, y)
        return y * 2

    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager")
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for n in (8, 8, 8, 8, *range(9, 24)):
            x = torch.randn(n)
            torch.testing.assert_close(compiled(x), 2 * (3 * (2 * (x + 1) + x) + x))


def test_a_jax_tracer_is_told_what_to_do(monkeypatch):
    monkeypatch.setitem(
        sys.modules, "jax.core", types.SimpleNamespace(Tracer=(tracer := type("Tracer", (), {})))
    )
    with pytest.raises(tw.ArgumentError, match=r"(?s)jax\.jit.*jax\.pure_callback"):
        scale(tracer(), np.ones(4))


def test_the_advice_for_jax_works(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")

    def doubled(x):
        scale(x, out := np.empty(x.shape, x.dtype))
        return out

    with jax.default_device(jax.devices("cpu")[0]):
        x = jax.numpy.arange(4.0)
        with pytest.raises(tw.ArgumentError, match="pure_callback"):
            jax.jit(doubled)(x)
        assert jax.jit(lambda x: jax.pure_callback(doubled, x, x))(x).tolist() == [0, 2, 4, 6]
