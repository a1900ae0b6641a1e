import types

import pytest
import torch

from tilewright import harness
from tilewright.harness import timing
from tilewright.harness.timing import time_on_host


def test_functions_alternate_and_only_their_own_time_counts(monkeypatch):
    now, order = [0.0], []
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))

    def spend(name, microseconds):
        order.append(name)
        now[0] += microseconds / 1e6

    functions = {"a": lambda t: spend("a", t), "b": lambda t: spend("b", 3 * t)}
    batches = [[(t,), (t,)] for t in (9000, 10, 11, 500)]
    timings = time_on_host(functions, batches, after_round=lambda: spend(".", 1000))
    assert "".join(order) == "aa.bb.bb.aa." * 2
    assert [timings[name].microseconds for name in "ab"] == pytest.approx([11, 33])
    assert timings["a"].spread == pytest.approx(245 / 11)


@pytest.mark.gpu
@pytest.mark.alone
def test_inputs_outgrow_the_cache_and_double_work_takes_double_time():
    sets = harness.rotating(lambda: [torch.randn(1 << 23, device="cuda")])
    assert sum(x.nbytes for (x,) in sets) > 2 * torch.cuda.get_device_properties(0).L2_cache_size
    functions = {"once": lambda x: torch.cuda._sleep(200_000), "twice": lambda x: torch.cuda._sleep(400_000)}
    timings = harness.race(functions, sets, rounds=5)
    assert 1.7 < timings["twice"].microseconds / timings["once"].microseconds < 2.3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_round_starts_from_reset_inputs(device):
    x, most = torch.full((1,), 7.0, device=device), torch.zeros(1, device=device)

    def count(x):
        torch.maximum(most, x.add_(1), out=most)

    harness.race({"a": count, "b": count}, [[x]], rounds=3, reset=x.zero_)
    assert most.item() == 1


@pytest.mark.gpu
def test_what_a_function_prepares_for_each_set_is_not_captured():
    was_capturing = {}

    def function(x):
        was_capturing.setdefault(x, torch.cuda.is_current_stream_capturing())
        return -x

    harness.race({"a": function}, [[torch.ones(1, device="cuda")] for _ in range(3)], rounds=1)
    assert list(was_capturing.values()) == [False] * 3


@pytest.mark.gpu
def test_persisting_l2_lines_are_reset_before_each_timing(monkeypatch):
    from cuda.bindings import driver

    statuses, reset = [], driver.cuCtxResetPersistingL2Cache
    monkeypatch.setattr(driver, reset.__name__, lambda: statuses.append(reset()) or statuses[-1])
    harness.race({"a": torch.neg, "b": torch.neg}, [[torch.ones(1, device="cuda")]], rounds=2)
    assert [status.name for (status,) in statuses] == ["CUDA_SUCCESS"] * 6
