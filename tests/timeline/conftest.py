import pytest
import torch

import shim
from tilewright.runtime.executors.cuda import Cuda
from tilewright.timeline import recording
from tilewright.timeline.on_cuda import CudaRecorder


class ShimRecorder(CudaRecorder):
    """The CUDA recorder, with the shim's device and its memory in the GPU's place."""

    def __init__(self, executor, kernel, level):
        twin = object.__new__(Cuda)
        twin.chip = executor.chip
        twin.gpu = self.device = shim.Device(architecture=twin.chip.name)
        super().__init__(twin, kernel, level)

    def assemble(self, module):
        return module.source.encode()

    def zeros(self, count):
        words = torch.zeros(count, dtype=torch.int64)
        self.device.memory.append((words.data_ptr(), words.data_ptr() + words.nbytes))
        return words

    def run(self, parameters, arrays, capacity):
        self.device.memory = [(x.pointer + x.reach[0], x.pointer + x.reach[1]) for x in arrays]
        return super().run(parameters, arrays, capacity)


@pytest.fixture(autouse=True)
def shim_recorder(monkeypatch):
    monkeypatch.setitem(recording.RECORDERS, shim.Shim, ShimRecorder)
