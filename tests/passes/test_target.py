"""One description of a chip serves the compiler and the operators."""

from types import SimpleNamespace

import pytest
import torch

import tilewright as tw
from tilewright import passes
from tilewright.runtime import targets
from tilewright.runtime.executors import cuda


def gpu(architecture, sm_count, shared_bytes):
    return SimpleNamespace(
        architecture=architecture, sm_count=sm_count, shared_bytes=shared_bytes, bandwidth=2.0
    )


def test_a_device_gives_its_own_numbers(monkeypatch):
    monkeypatch.setattr(cuda, "gpu_of", lambda device: gpu("sm_90a", 114, 232_448))
    chip = targets.chip_of.__wrapped__(torch.device("cuda:0"))
    assert (chip.backend, chip.is_hopper, chip.num_sms) == ("cuda", True, 114)
    assert (chip.shared_bytes, chip.buffer_bytes, chip.sm_shared_bytes) == (232_448, 231_424, 233_472)


@pytest.mark.parametrize(("device", "backend"), [("cpu", "cpu"), ("meta", "cpu"), ("mps:0", "metal")])
def test_other_devices(device, backend):
    chip = targets.chip_of(torch.device(device))
    assert (chip.backend, chip.is_hopper, chip.tensor_cores.has_float8) == (backend, False, False)


def test_code_for_an_older_architecture_gets_what_both_have():
    assert cuda.chip_of(gpu("sm_86", 84, 101_376), "sm_80").shared_bytes == 101_376
    chip = cuda.chip_of(gpu("sm_90a", 132, 232_448), "sm_80")
    assert (chip.is_hopper, chip.shared_bytes) == (False, passes.architecture("sm_80").shared_bytes)


def test_an_old_gpu_is_refused():
    with pytest.raises(tw.DeviceError, match="sm_80 or later, and this one is sm_75"):
        cuda.chip_of(gpu("sm_75", 40, 65_536))
