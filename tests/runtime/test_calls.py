"""What a call may look like, and when it builds anything."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import tilewright as tw
from runtime.samples import add, copy, poisoned, reverse_and_double, scale, warm
from tilewright import ir, torch_internals
from tilewright.ir.host import admits
from tilewright.kernels.matmul import matmul
from tilewright.runtime import executors, specialization, targets
from tilewright.runtime.executors.sim import Simulator
from tilewright.runtime.jit import specialise
from tilewright.runtime.tensor_spec import TensorSpec


def test_keywords_and_defaults_in_any_order():
    x = torch.randn(300)
    for _ in range(3):
        outs = poisoned(4, 300)
        scale(x, outs[0])
        scale(out=outs[1], x=x)
        scale(x, offset=1, factor=3, out=outs[2])
        scale(x, outs[3], np.float32(0.5), offset=np.int64(2))
        torch.testing.assert_close(outs, torch.stack([x * 2, x * 2, x * 3 + 1, x * 0.5 + 2]))


def test_a_repeated_call_is_not_read_again(monkeypatch):
    x, y, out = torch.randn(3, 64)
    warm(scale, x, out=out, factor=3.0, offset=1)
    monkeypatch.setattr(tw.Kernel, "_read", None)
    scale(y, out=x, factor=3.0, offset=1)
    torch.testing.assert_close(x, y * 3 + 1)


def test_new_sizes_and_scalars_of_a_known_kind_build_nothing(builds):
    product, scaled = tw.jit(matmul), tw.jit(scale)
    for m, n, k in [(64, 64, 64), (7, 200, 24), (129, 8, 136)]:
        a, b, out = torch.randn(m, k), torch.randn(k, n), poisoned(m, n)
        product(a, b, out)
        torch.testing.assert_close(out.double(), a.double() @ b.double(), atol=1e-4, rtol=0)
        scaled(a[0], out := poisoned(k), m / 4)
        assert torch.equal(out, a[0] * (m / 4))
    assert [kernel.name for kernel in builds] == ["matmul", "scale"]


@pytest.mark.parametrize("with_guard", [True, False])
def test_lookalike_tensors_are_told_apart(with_guard, monkeypatch, builds):
    if not with_guard:
        monkeypatch.setattr(torch_internals, "_TensorGuards", None)
    kernel, memory = tw.jit(copy), torch.randn(100)
    plain = memory[:64].view(8, 8)
    others = [plain.T, plain.view(torch.int32), memory[1:65].view(8, 8), memory[:96].view(8, 12)[:, :8]]
    for x in others:
        warm(kernel, plain, poisoned(8, 8))
        kernel(x, out := poisoned(8, 8))
        assert torch.equal(out, x.float())
    assert len(builds) == 4  # only the padded rows are of a kind with the first


def test_torch_still_has_the_tensor_guard():
    x = torch.ones(4, 4)
    matches = torch_internals.tensor_guard([x])
    assert matches(torch.zeros(4, 4))
    assert not any(map(matches, [x.T, x[:3], x.int(), x.to("meta"), torch._neg_view(x), x.to_sparse()]))


def test_a_tensor_and_a_scalar_may_trade_places():
    @tw.jit
    def difference(a, b, out):
        for i in tw.parallel(out.shape[0], 8):
            out[i] = a[i] - b if isinstance(a, tw.Tensor) else a - b[i]

    x, out = torch.randn(8), poisoned(8)
    warm(difference, x, 0, out)
    difference(0, x, out)
    assert torch.equal(out, -x)


@dataclass(frozen=True)
class Setting:
    value: object


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,), Setting, lambda x: frozenset({x})])
def test_constants_that_python_finds_equal_are_told_apart(wrap, builds):
    @tw.jit
    def kernel(out, *, setting):
        pass

    for _ in range(3):
        for value in (0, 0.0, -0.0, False, np.float32(0), float("nan")):
            kernel(torch.ones(1), setting=wrap(value))
    assert len(builds) == 6


def test_scalars_that_python_finds_equal_are_told_apart():
    @tw.jit
    def fill(value, out):
        for i in tw.parallel(1, 1):
            out[i] = value

    out = poisoned(1)
    warm(fill, 0.0, out)
    fill(-0.0, out)
    assert out.item() == 0 and out.signbit().item()


def test_overlap_is_judged_on_every_call(builds):
    kernel, memory = tw.jit(add), torch.randn(96)
    x, y, out = memory.view(3, 32)
    warm(kernel, x, y, out)
    for args in [(x, x, out), (x, y, x), (x, y, memory[60:92]), (x, y, memory[8:40]), (x, y, out)] * 2:
        expected = args[0] + args[1]
        kernel(*args)
        assert torch.equal(args[2], expected)
    groups = [[op.attrs["group"] for op in k.body.ops if op.name == "tensor"] for k in builds]
    assert groups == [[0, 1, 2], [0, 1, 0], [0, 1, 1], [0, 0, 0]]


def test_overlapping_arguments_keep_their_order(target):
    @tw.jit
    def carry(x, out):
        for _ in tw.parallel(1, 1):
            for k in tw.tiles(x.shape[0], 64):
                out[k] = x[k] + 1

    memory = torch.randn(64 * 6)
    expected = memory.clone()
    for start in range(0, 64 * 5, 64):
        expected[start + 64 : start + 128] = expected[start : start + 64] + 1
    target.run(carry, memory[:-64], memory[64:])
    assert torch.equal(memory, expected)


@pytest.mark.parametrize("n", [0, 1, 777])
def test_workspace(target, n):
    x, out = torch.randn(n), poisoned(n)
    target.run(reverse_and_double, x, out)
    assert torch.equal(out, x.flip(0) * 2)


def test_threads_share_one_build(builds):
    kernel = tw.jit(scale)

    def work(seed):
        for n in [8, 8, 8, 4 * seed + 4] * 5:
            x, out = torch.randn(n), poisoned(n)
            kernel(x, out, seed)
            assert torch.equal(out, x * seed)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert len(builds) == 1


def test_debug_mode_can_change_between_calls(monkeypatch):
    ran = []

    class Recorder(Simulator):
        def load(self, kernel):
            debug = executors.is_debugging()
            return lambda parameters, arrays: lambda pointers: ran.append(debug)

    monkeypatch.setitem(targets.EXECUTORS, "recorder", Recorder)
    kernel, args = tw.jit(add).on("recorder"), tuple(torch.ones(3, 8))
    for setting in ("0", "1", "", "1"):
        monkeypatch.setenv("TILEWRIGHT_DEBUG", setting)
        warm(kernel, *args)
    assert ran == ([False] * 4 + [True] * 4) * 2


def test_the_facts_of_a_kind_hold_for_every_spec_of_it():
    draw, kinds = random.Random(0), {}
    for _ in range(3000):
        dtype, rank = draw.choice([tw.int8, tw.float16, tw.float64]), draw.randrange(4)
        shape = tuple(draw.choices([0, 1, 2, 7, 16, 1 << 31], k=rank))
        layout = TensorSpec(dtype, shape, tuple(draw.choices([-16, -1, 0, 1, 1, 3, 48], k=rank)))
        kind = kinds.setdefault(layout.traits, layout.kind(True, 0))
        for facts, value in zip(kind.sizes + kind.strides, layout.slots, strict=True):
            assert facts.low <= value <= facts.high and value % facts.multiple == 0
        used = [(s, t) for n, s, t in zip(shape, layout.strides, layout.slots[rank:], strict=True) if n > 1]
        assert all(s == t for s, t in used)


def test_the_quick_guard_agrees_with_the_ir():
    @tw.jit
    def kernel(a, b, c):
        assert a % 3 != 1 or (b // 2 <= a and not c > 2.5)
        assert max(a, b) * 2 < 17 or a == b

    built, draw, seen = specialise(kernel, (0, 0, 0.0), {}), random.Random(0), set()
    holds = specialization.requirements_guard(built)
    for _ in range(300):
        parameters = [132, draw.randint(-9, 12), draw.randint(-9, 12), draw.uniform(0, 5)]
        try:
            expected = admits(built, parameters)
        except ir.ArgumentError:
            expected = False
        assert holds(parameters) == expected
        seen.add(expected)
    assert seen == {True, False}
