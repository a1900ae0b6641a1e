"""Values that come back build nothing, and values that never do take bounded room."""

from pathlib import Path

import numpy as np
import pytest
import torch

import tilewright as tw
from runtime.samples import poisoned
from tilewright.runtime import specialization

FACTOR = 1.0
needs_maps = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")


def store(out, *, offset=0):
    out[0] = FACTOR + offset


def loaded_libraries():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[5] for line in lines if "/tilewright-" in line and ".so" in line}


@needs_maps
@pytest.mark.parametrize("make", [poisoned, np.zeros])
def test_a_global_that_flips_builds_once_for_each_value(make, builds, monkeypatch):
    kernel, out, before = tw.jit(store), make(1), loaded_libraries()
    for step in range(60):
        monkeypatch.setitem(globals(), "FACTOR", float(step // 4 % 3))
        kernel(out)
        assert out[0] == FACTOR
    assert len(builds) == 3 and len(loaded_libraries() - before) <= 4  # one may be the thread pool


@needs_maps
@pytest.mark.parametrize("limit", ["MAX_STALE", "MAX_SPECIALIZATIONS"])
def test_code_for_values_that_never_return_is_unloaded(limit, monkeypatch):
    monkeypatch.setattr(specialization, limit, 2)
    kernel, out = tw.jit(store), np.zeros(1)
    kernel(out)
    before = loaded_libraries()
    for step in [*range(2, 9), 2]:
        monkeypatch.setitem(globals(), "FACTOR", step if limit == "MAX_STALE" else 0)
        kernel(out, offset=step - FACTOR)
        assert out[0] == step
    assert 1 <= len(loaded_libraries() - before) <= 3


def test_a_launcher_outlives_its_specialization(monkeypatch):
    monkeypatch.setattr(specialization, "MAX_STALE", 0)
    kernel, out = tw.jit(store), torch.zeros(1)
    for _ in range(4):
        kernel(out)
    monkeypatch.setitem(globals(), "FACTOR", 2.0)
    kernel.compile(out, target="cpu")  # drops the first specialisation, but not the shortcut to its code
    monkeypatch.setitem(globals(), "FACTOR", 1.0)
    kernel(out.zero_())
    assert out.item() == 1
