"""A call like an earlier one is launched by an entry of the call cache. Any other must be told apart."""

import math
import random
from unittest import mock

import pytest
import torch

import tilewright as tw
from runtime.samples import add, poisoned, scale, warm
from tilewright.backends.launching import CacheableProgram
from tilewright.ir.facts import SMALL
from tilewright.runtime import call_cache, jit, specialization, targets
from tilewright.runtime.call_cache import MISS, kernel_entry

OFFSET = 1


def warmed():
    """A kernel that has settled into repeating one call, and that call's arguments."""

    @tw.jit
    def shift(x, out, factor, *, by=1):
        for _ in tw.parallel(1):
            for i in tw.tiles(x.shape[0], 8):
                out[i] = x[i] * factor + by * OFFSET

    kernel, x, out = shift.on("cpu"), torch.arange(32.0), torch.zeros(32)
    for _ in range(6):
        kernel(x, out, 2.0)
    assert kernel._cache.latest((x, out, 2.0, 1)) is not MISS
    return kernel, x, out


def test_new_addresses_at_any_alignment():
    kernel, _, _ = warmed()
    for skip in (0, 1, 4):
        x, out = torch.randn(40)[skip : skip + 32], torch.full((32,), torch.nan)
        kernel(x, out, 2.0)
        assert torch.equal(out, 2 * x + 1)


def test_other_sizes_strides_and_dtypes():
    kernel, _, _ = warmed()
    for x in (torch.randn(24), torch.randn(64)[::2], torch.randn(32).double()):
        out = torch.full(x.shape, torch.nan, dtype=x.dtype)
        kernel(x, out, 2.0)
        assert torch.equal(out, 2 * x + 1)


def test_arguments_that_now_overlap():
    kernel, _, _ = warmed()
    whole, expected = torch.arange(40.0), torch.arange(40.0)
    for start in range(0, 32, 8):
        expected[start + 4 : start + 12] = 2 * expected[start : start + 8] + 1
    assert kernel._cache.latest((whole[:32], whole[4:36], 2.0, 1)) is MISS
    kernel(whole[:32], whole[4:36], 2.0)
    assert torch.equal(whole, expected)


@pytest.mark.parametrize(("factor", "by"), [(3.0, 1), (2.0, 5), (math.inf, 1)])
def test_other_scalars_and_constants(factor, by):
    kernel, x, out = warmed()
    kernel(x, out, factor, by=by)
    torch.testing.assert_close(out, x * factor + by, rtol=0, atol=0, equal_nan=True)


def test_an_edited_global(monkeypatch):
    kernel, x, out = warmed()
    monkeypatch.setitem(globals(), "OFFSET", 7)
    kernel(x, out, 2.0)
    assert torch.equal(out, 2 * x + 7)


def test_the_sign_of_a_zero():
    @tw.jit
    def fill(out, value):
        out[:] = value

    out = torch.ones(4)
    for _ in range(6):
        fill(out, 0.0)
    fill(out, -0.0)
    assert out.signbit().all()


def test_a_failed_assert_after_a_run():
    @tw.jit
    def fill(out, value):
        assert value > 0
        out[:] = value

    out = torch.zeros(4)
    for _ in range(6):
        fill(out, 1)
    with pytest.raises(tw.ArgumentError, match="value is -1"):
        fill(out, -1)
    assert (out == 1).all()


def test_an_entry_launches_just_what_a_full_reading_would(monkeypatch):
    @tw.jit
    def kernel(x, out, n, f: float, *, flag=0):
        assert n != 5
        for _ in tw.parallel(1):
            tw.atomic_add(out[(0,) * out.ndim], 1)

    def load(built):
        return CacheableProgram(
            lambda numbers: lambda pointers: launched.append((id(built), repr(numbers), pointers))
        )

    def tensor(rank, is_huge):
        shape = [draw.choice([0, 1, 1, 2, 4, 4, 4, 5, 8, 8][draw.random() < 0.8 :]) for _ in range(rank)]
        strides = [draw.choice([0, 1, 1, 1, 3, 8, 16, 64]) for _ in range(rank)]
        if is_huge and rank:
            shape[0], strides[0] = SMALL + draw.choice([-3, 0, 1, 5]), 0
        return memory.as_strided(shape, strides, draw.choice([0, 0, 1, 2, 16, 2000, 2000, 2000]))

    def outcome(call, *args):
        try:
            call(*args)
        except tw.ArgumentError as error:
            return error.message
        return launched.pop()

    executor = type("Executor", (), {"sm_count": 7, "chip": None, "load": staticmethod(load)})
    monkeypatch.setattr(targets, "executor", lambda *_: executor)
    monkeypatch.setattr(
        specialization, "MAX_SPECIALIZATIONS", math.inf
    )  # one that was built again would have a new id
    launched, memory, draw, hits = [], torch.empty(4000), random.Random(0), 0
    args = [memory[:4], memory[8:12], 3, 1.0]
    choices = [
        lambda: tensor(draw.randint(0, 2), draw.random() < 0.2),
        lambda: args[0] if args[0].ndim and draw.random() < 0.1 else tensor(draw.randint(1, 2), False),
        lambda: draw.choice([3, 3, -7, 5, SMALL, SMALL + 1, -SMALL - 1, 1 << 63, True]),
        lambda: draw.choice([1.0, 2.5, 0.0, -0.0, math.nan, 1, 1 << 63]),
    ]
    for _ in range(2500):
        i = draw.choice([0, 0, 1, 1, 2, 3])
        args[i] = choices[i]()
        expected = outcome(lambda *args: jit.resolve(kernel, args, {}).run(), *args)
        for _ in range(draw.choice([1, 1, 3])):
            with mock.patch.object(kernel, "_resolve", wraps=kernel._resolve) as resolve:
                assert outcome(kernel, *args) == expected, args
            hits += not resolve.called
    assert hits > 1000


def test_new_sizes_and_scalars_are_not_read_in_full(monkeypatch):
    kernel = tw.jit(scale)
    kernel(torch.randn(8), poisoned(8), 1.5)
    monkeypatch.setattr(kernel, "_resolve", None)
    for n in range(4, 4 * (kernel_entry.MAX_PREPARED + 50), 4):
        x, out = torch.randn(n), poisoned(n)
        kernel(x, out, n / 8)
        assert torch.equal(out, x * (n / 8))
    (entry,) = kernel._cache.dynamic
    assert len(entry.__globals__["prepared"]) <= kernel_entry.MAX_PREPARED


def test_calls_that_take_turns_are_not_read_in_full(monkeypatch):
    kernel, x, out = tw.jit(scale), torch.randn(40), poisoned(40)
    calls = [(x, out, 0), (x, out, 1), (x[1:], out[1:], 0), (x.double(), out, 0), (out, out, 0)]
    for _ in range(2):
        for given, result, offset in calls:
            expected = given * 2 + offset
            kernel(given, result, offset=offset)
            assert torch.equal(result, expected.float())
        monkeypatch.setattr(kernel, "_resolve", None)


def test_a_constant_that_is_changed_in_place():
    @tw.jit
    def fill(out, *, values):
        out[:] = values["a"][0]

    out, values = poisoned(4), {"a": [1]}
    warm(fill, out, values=values)
    values["a"][0] = 2
    fill(out, values=values)
    assert (out == 2).all()


def test_an_entry_leaves_bad_calls_to_be_explained():
    kernel, x = tw.jit(add), torch.ones(8)
    warm(kernel, x, x, poisoned(8))
    with pytest.raises(tw.ArgumentError, match="assert"):
        kernel(x, x, poisoned(12))
    with pytest.raises(tw.ArgumentError, match="repeats elements"):
        kernel(x, x, poisoned(1).expand(8))


def test_the_cache_is_bounded():
    cache = call_cache.CallCache()
    for n in range(1000):
        cache.add(cache.bucket((n,)), lambda values: MISS, is_dynamic=True)
        cache.add(bucket := cache.bucket(()), lambda values: MISS, is_dynamic=False)
    assert len(cache._buckets) <= call_cache.MAX_BUCKETS
    assert len(cache.dynamic) == call_cache.MAX_DYNAMIC_ENTRIES
    assert len(bucket.entries) == call_cache.MAX_ENTRIES_IN_BUCKET


@pytest.mark.parametrize(("before", "after"), [(None, "1"), ("0", "1"), ("1", None), ("1", "0")])
def test_an_entry_holds_only_in_its_debug_mode(before, after, monkeypatch):
    def switch(setting):
        monkeypatch.setenv("TILEWRIGHT_DEBUG", setting or "")
        if setting is None:
            monkeypatch.delenv("TILEWRIGHT_DEBUG")

    switch(before)
    kernel, x, out = warmed()
    switch(after)
    assert kernel._cache.latest((x, out, 2.0, 1)) is MISS
