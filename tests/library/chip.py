"""A target that uses four of the GPU's multiprocessors, so that small calls wrap their persistent loops."""

from tilewright.runtime import targets
from tilewright.runtime.executors.cuda import Cuda
from tilewright.sim import interpreter


class _SmallChip(Cuda):
    def __init__(self, architecture, device):
        super().__init__(architecture, device)
        self.sm_count = interpreter.SM_COUNT


def small_chip(architecture):
    targets.EXECUTORS.setdefault("small-chip", _SmallChip)
    return f"small-chip:{architecture}"
