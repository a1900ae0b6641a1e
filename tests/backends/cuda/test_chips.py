"""Chips that NVRTC does not know."""

import pytest
import torch

import tilewright as tw
from tilewright.backends.cuda import nvrtc


@tw.jit
def double(x):
    for i in tw.parallel(x.shape[0], 128):
        x[i] *= 2


def test_a_new_chip_gets_the_code_of_its_family():
    assert ".target sm_12" in double.compile(torch.ones(8), target="sm_129").ptx


@pytest.mark.parametrize(("chip", "first"), [("sm_88", "sm_80"), ("sm_103", "sm_100")])
def test_a_new_chip_never_gets_a_tegras_code(chip, first, monkeypatch):
    known_to_12_8 = [75, 80, 86, 87, 89, 90, 100, 101, 120]
    monkeypatch.setattr(nvrtc._nvrtc()[0], "nvrtcGetSupportedArchs", lambda: (0, known_to_12_8))
    assert f".target {first}\n" in double.compile(torch.ones(8), target=chip).ptx


def test_a_new_family_needs_a_later_nvrtc():
    with pytest.raises(tw.CompileError, match=r"sm_990 needs a later NVRTC, and this is NVRTC 1\d"):
        double.compile(torch.ones(8), target="sm_990")


def test_the_error_names_the_version_that_knows_the_family(monkeypatch):
    module, _ = nvrtc._nvrtc()
    monkeypatch.setattr(module, "nvrtcGetSupportedArchs", lambda: (0, [75, 80, 86, 87, 89, 90]))
    monkeypatch.setattr(nvrtc, "_nvrtc", lambda: (module, (12, 6)))
    with pytest.raises(tw.CompileError, match=r"sm_120 needs NVRTC 12.8 or later, and this is NVRTC 12.6"):
        double.compile(torch.ones(8), target="sm_120")
