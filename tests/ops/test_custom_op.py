"""A user's own operator. Once a pure one is replayed, each call that differs must be told apart."""

import ctypes
import functools
import itertools
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import Tensor
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw
from tilewright import ops
from tilewright.ops.core.replay import replayed

OFFSET = 0
numbers = itertools.count()


@tw.jit
def scale(x, out, factor):
    for _ in tw.parallel(1):
        for i in tw.tiles(x.shape[0], 8):
            out[i] = x[i] * factor + OFFSET if OFFSET else x[i] * factor


class Registered:
    """A new operator, which counts how often its body runs."""

    def __init__(self, body, pure=True, **options):
        self.runs, name = 0, f"op{next(numbers)}"

        @functools.wraps(body)
        def counted(*args, **kwargs):
            self.runs += 1
            return body(*args, **kwargs)

        self.call = ops.custom_op(f"tests::{name}", pure=pure, **options)(counted)
        self.overload = getattr(torch.ops.tests, name).default

    def settle(self, *args):
        for _ in range(8):
            self.call(*args)
        runs = self.runs
        result = self.call(*args)
        assert self.runs == runs, "it is not replayed"
        return result


def scaled(x: Tensor, factor: float = 2.0) -> Tensor:
    out = x.new_empty(x.numel())
    scale(x.reshape(-1), out, factor)
    return out.view(x.shape)


def scale_into(x: Tensor, out: Tensor) -> None:
    scale(x, out, 2.0)


@pytest.fixture
def x(device):
    return torch.randn(4, 8, device=device)


@pytest.fixture
def op(x):
    op = Registered(scaled)
    op.call.register_autograd(
        lambda ctx, grad: (op.call(grad, ctx.factor), None),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "factor", inputs[1]),
    )
    assert torch.equal(op.settle(x), 2 * x)
    return op


def test_opcheck_with_the_default_fake(op, x):
    assert set(torch.library.opcheck(op.overload, (x.requires_grad_(), 3.0)).values()) == {"SUCCESS"}


def test_each_call_has_its_own_result(op, x):
    first, second = op.call(x), op.call(-x)
    assert torch.equal(first, 2 * x) and torch.equal(second, -2 * x)


def test_lookalike_tensors(op, x):
    memory = torch.randn(100, device=x.device)
    for other in (
        x.T.contiguous().T,
        x.double(),
        x[:3],
        memory[1:33].view(4, 8),
        memory[:64:2].view(4, 8),
        torch._neg_view(x),
        torch.nn.Parameter(x, requires_grad=False),
    ):
        op.settle(x)
        for _ in range(8):
            assert torch.equal(op.call(other), 2 * other)


def test_other_scalars(op, x):
    for factor in (3.0, 0.0, -0.0, 2):
        for got in (op.call(x, factor), op.call(x, factor=factor), op.settle(x, factor)):
            assert torch.equal(got, x * factor) and torch.equal(got.signbit(), (x * factor).signbit())


def test_gradients_are_not_dropped(op, x):
    x.requires_grad_()
    with torch.no_grad():
        assert not op.settle(x).requires_grad
    for _ in range(8):
        assert torch.equal(*torch.autograd.grad(op.call(x).sum(), x), torch.full_like(x, 2))


def test_tangents_are_not_dropped(op, x):
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(op.call, (x,), (x,))
    with torch.autograd.forward_ad.dual_level():
        assert torch.equal(op.call(x), 2 * x)
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            op.call(torch.autograd.forward_ad.make_dual(x, x))

    class WithTangent(torch.autograd.Function):
        forward = jvp = staticmethod(lambda ctx, x: op.call(x))

    with torch.autograd.forward_ad.dual_level():
        y = WithTangent.apply(torch.autograd.forward_ad.make_dual(x, -x))
        assert torch.equal(torch.autograd.forward_ad.unpack_dual(y).tangent, -2 * x)


def test_a_replay_with_gradients(op, x):
    assert op.call(x.requires_grad_()).requires_grad
    op.settle(x, 3.0)
    for other in torch.randn(8, *x.shape, device=x.device):
        result = op.call(other.requires_grad_(), 3.0)
        assert torch.equal(result, 3 * other)
        assert torch.equal(*torch.autograd.grad(result.mul_(2).sum(), other), torch.full_like(x, 6))


def test_a_new_result_may_be_changed_in_place(op, x):
    op.call(x.requires_grad_(), 5.0).mul_(2).sum().backward()
    assert (x.grad == 10).all()


def test_views_around_an_operator_keep_their_gradients(op, x):
    for function in (
        lambda x: op.call(x[1:]),
        lambda x: op.call(x)[1:],
        lambda x: op.call(op.call(x, 1.0))[1:],
    ):
        function = replayed(function)
        for _ in range(8):
            (grad,) = torch.autograd.grad(function(x.requires_grad_()).sum(), x)
            assert grad[:, 0].tolist() == [0, 2, 2, 2]


def test_nothing_is_recorded_blindly():
    def twice_plus_one(x: Tensor) -> None:
        scale(x, x, 2.0)
        x += 1

    op, x = Registered(twice_plus_one, mutates_args=("x",)), torch.zeros(8)
    with torch._C.DisableTorchFunction():
        for _ in range(8):
            op.call(x)
    assert (x == 255).all()


def test_inference_mode(op, x):
    with torch.inference_mode():
        assert op.call(x).is_inference() and op.settle(x).is_inference()
    assert not op.call(x).is_inference()


@pytest.mark.parametrize("kind", [TorchDispatchMode, TorchFunctionMode])
def test_a_mode_sees_the_operator(op, x, kind):
    seen = []

    def see(self, func, types, args=(), kwargs=None):
        seen.append(func)
        return func(*args, **(kwargs or {}))

    hook = "__torch_dispatch__" if kind is TorchDispatchMode else "__torch_function__"
    with type("Mode", (kind,), {hook: see})():
        results = [op.call(x) for _ in range(8)]
    assert seen.count(op.overload) == 8 and all(torch.equal(y, 2 * x) for y in results)


def test_subclasses_fakes_and_meta(op, x):
    class Tagged(Tensor):
        pass

    assert type(op.call(x.as_subclass(Tagged))) is Tagged
    assert op.call(x.to("meta")).shape == x.shape
    with FakeTensorMode() as mode:
        assert op.call(mode.from_tensor(x)).shape == x.shape
    op.settle(x)
    with FakeTensorMode(allow_non_fake_inputs=True):  # Dynamo's tensor guard overlooks this mode
        assert isinstance(op.call(x), FakeTensor)


def test_the_profiler_sees_the_operator(op, x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        op.call(x)
    assert op.overload.name() in {event.name for event in profile.events()}


def test_autocast_is_part_of_a_replay(x):
    def in_autocast_dtype(x: Tensor) -> Tensor:
        kind = x.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        scale(x, out := torch.empty_like(x, dtype=dtype), 1.0)
        return out

    op = Registered(in_autocast_dtype)
    op.settle(x[0])
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(x.device.type, dtype):
            assert {op.call(x[0]).dtype for _ in range(30)} == {dtype}
    assert op.call(x[0]).dtype == torch.float32


def test_an_edited_global_of_the_kernel(op, x, monkeypatch):
    monkeypatch.setitem(globals(), "OFFSET", 7)
    assert torch.equal(op.call(x), 2 * x + 7)


def test_mutation(device):
    op = Registered(scale_into, mutates_args=("out",))
    x, out = torch.randn(32, device=device), torch.zeros(32, device=device)
    for _ in range(8):
        before = out._version
        op.call(x, out)
        assert out._version > before and torch.equal(out, 2 * x)
    op.settle(x, out)
    assert set(torch.library.opcheck(op.overload, (x, out)).values()) == {"SUCCESS"}

    def in_place(x):
        op.call(x, out := torch.empty_like(x))
        return out

    assert torch.equal(torch.compile(in_place, fullgraph=True, backend="aot_eager")(x), 2 * x)


@pytest.mark.parametrize("pure", [False, True])
def test_a_declared_write_to_a_tensor_that_requires_grad(pure):
    op = Registered(scale_into, pure, mutates_args=("out",))
    x, out = torch.ones(4), torch.zeros(4, requires_grad=True) + 0
    with torch.no_grad():
        for _ in range(8):
            op.call(x, out)
    torch.compiler.reset()
    compiled = torch.compile(lambda x, out: op.call(x, out), backend="aot_eager")
    for call, kind in ((op.call, tw.ArgumentError), (compiled, RuntimeError)):  # Dynamo wraps the error
        with pytest.raises(kind, match=r"(?s)writes 'out', which requires grad.*register_autograd"):
            call(x + 1, out)
    assert (out == 2).all()


def test_arguments_that_come_to_overlap():
    op, whole, expected = (
        Registered(scale_into, mutates_args=("out",)),
        torch.arange(40.0),
        torch.arange(40.0),
    )
    op.settle(torch.randn(32), torch.zeros(32))
    for start in range(0, 32, 8):
        expected[start + 4 : start + 12] = 2 * expected[start : start + 8]
    runs = op.runs
    op.call(whole[:32], whole[4:36])
    assert torch.equal(whole, expected) and op.runs > runs


def test_one_tensor_twice_and_then_two(x):
    def halves(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        first, second = a.new_empty(8), a.new_zeros(3, 8)
        scale(a[1], first, 2.0)
        scale(b[2], second[1], 3.0)
        return first, second[1:].T

    op = Registered(halves)
    for y in (x, -x):
        for _ in range(12):
            first, second = op.call(x, y)
            assert torch.equal(first, 2 * x[1])
            assert torch.equal(second, torch.stack([3 * y[2], torch.zeros_like(y[2])]).T)
        op.settle(x, y)


KEPT = torch.ones(8)


def _with_torch(x, out):
    scale(x + 1, out, 1.0)


def _with_a_copy(x, out):
    scale(x.double(), out, 1.0)


def _with_a_value(x, out):
    scale(x, out, x.tolist()[0])


def _with_numpy(x, out):
    out.numpy()[:] = x.numpy()


def _with_an_address(x, out):
    ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)


def _with_a_global(x, out):
    scale(KEPT, out, 2.0)


@pytest.mark.parametrize(
    "work", [_with_torch, _with_a_copy, _with_a_value, _with_numpy, _with_an_address, _with_a_global]
)
def test_what_a_replay_would_miss_runs_every_time(work):
    def body(x: Tensor) -> Tensor:
        work(x, out := torch.empty_like(x))
        return out

    op = Registered(body)
    for x in torch.randn(12, 8):
        assert torch.equal(op.call(x), body(x))
    assert op.runs == 12


def test_threads(op, x):
    def run(factor):
        return all(torch.equal(op.call(x, factor), x * factor) for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(run, [1.0, 2.0, 3.0, 4.0] * 2))


def test_replays_hold_no_tensors():
    op, x = Registered(scaled), torch.randn(4, 8)
    references = [weakref.ref(t) for t in (x, *(op.call(x) for _ in range(8)))]
    del x
    assert not any(reference() is not None for reference in references)


def test_a_pure_operator_that_calls_the_librarys_is_replayed():
    def layer(x: Tensor, w: Tensor) -> Tensor:
        return ops.relu(ops.matmul(x, w))

    x, w = torch.randn(5, 8), torch.randn(8, 8)
    torch.testing.assert_close(Registered(layer).settle(x, w), (x @ w).relu())


def ways_to_call(op):
    """Directly, through the dispatcher, through autograd, and from a pure operator."""

    def outer(x: Tensor) -> Tensor:
        return op.call(x)

    op.call.register_autograd(lambda ctx, grad: grad)
    return op.call, op.overload, lambda x: op.call(x.requires_grad_()), Registered(outer).call


def test_by_default_an_operator_sees_globals_seeds_and_new_kernels():
    @tw.jit
    def negate(x, out, factor):
        out[:] = -x[:] * factor

    def body(x: Tensor) -> Tensor:
        kernel(x, out := torch.empty_like(x), factor * draw.random())
        return out

    for call in ways_to_call(Registered(body, pure=False)):
        draw, twin = random.Random(0), random.Random(0)
        for factor in range(1, 12):
            kernel, sign = (scale, 1) if factor < 9 else (negate, -1)
            assert call(torch.ones(4))[0].item() == pytest.approx(sign * factor * twin.random())


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_by_default_an_operator_keeps_work_done_by_an_extension():
    @torch.jit.script
    def add_one(t: Tensor) -> None:
        t.add_(1)

    def body(x: Tensor) -> Tensor:
        scale(x, out := torch.empty_like(x), 2.0)
        add_one(out)
        return out

    for call in ways_to_call(Registered(body, pure=False)):
        assert [call(torch.ones(4))[0].item() for _ in range(9)] == [3] * 9


def test_the_default_is_not_pure():
    runs = []

    @ops.custom_op("tests::by_default")
    def operator(x: Tensor, factor: float = 2.0) -> Tensor:
        runs.append(factor)
        return scaled(x, factor)

    assert all(torch.equal(operator(factor=3.0, x=torch.ones(4)), torch.full((4,), 3.0)) for _ in range(9))
    assert len(runs) == 9


@pytest.mark.parametrize("pure", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "view",
    [lambda y: y, lambda y: y[4:], lambda y: y.detach().view(2, 4)[1], lambda y: y.data, Tensor.numpy],
    ids=["whole", "slice", "detached", "data", "numpy"],
)
def test_a_write_to_an_undeclared_argument_is_refused(view, mode, pure):
    def body(x: Tensor, out: Tensor, other: Tensor) -> None:
        scale(x[:4], view(other), 2.0)

    with mode():
        x, out, other = torch.ones(3, 8)
        for _ in range(4):  # so that the kernel's call cache would take the call
            scale(x[:4], view(other), 1.0)
        op = Registered(body, pure, mutates_args=("out",))
        for call in (op.call, op.overload) * 4:
            with pytest.raises(tw.ArgumentError, match=r"writes 'other'.*mutates_args"):
                call(x, out, other)
    assert (other == 1).all()


def test_a_write_to_a_list_or_by_a_replayed_operator_is_refused():
    inner, (x, y) = Registered(scale_into, mutates_args=("out",)), torch.ones(2, 8)
    inner.settle(x, y)

    def body(x: Tensor, outs: list[Tensor]) -> None:
        inner.call(x, outs[0])

    with pytest.raises(tw.ArgumentError, match=r"writes 'outs'.*mutates_args"):
        Registered(body, pure=False).call(x, [y.zero_()])
    assert (y == 0).all()
    Registered(body, pure=False, mutates_args=("outs",)).call(x, [y])
    assert (y == 2).all()


def test_a_declared_argument_may_share_memory_with_others():
    op, memory = Registered(scale_into, pure=False, mutates_args=("out",)), torch.ones(8, 2)
    op.call(x := memory[:, 0], x)
    op.call(x, memory[:, 1])
    assert memory.tolist() == [[2, 4]] * 8


def test_an_operator_that_a_compiler_would_drop_is_refused():
    op = Registered(scale_into, pure=False)
    with pytest.raises(Exception, match="mutates_args"):
        torch.compile(lambda x, out: op.call(x, out), fullgraph=True, backend="aot_eager")(*torch.ones(2, 8))
