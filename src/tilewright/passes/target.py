"""The one description of a chip. The compiler and the operators' heuristics both read it."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Literal

from tilewright import ir
from tilewright.passes.layout.mma import NoTensorCores, TensorCores, WarpgroupCores
from tilewright.passes.layout.register_layouts import WARP as WARP
from tilewright.passes.layout.register_layouts import WARPGROUP as WARPGROUP
from tilewright.passes.layout.simdgroup import SimdgroupMatrices

BLOCK_REGISTERS = 1 << 16  # 32-bit registers that a block can have
MAX_REGISTERS = 255  # for one thread

_KB = 1024
Backend = Literal["cuda", "metal", "cpu"]


@dataclass(frozen=True)
class Chip:
    name: str
    backend: Backend
    num_sms: int = 1  # only heuristics read it: a compiled kernel gets the number at each launch
    shared_bytes: int = 0  # the most that one block can have
    tensor_cores: TensorCores = NoTensorCores()  # noqa: RUF009
    max_stages: int = 0  # of a ring that the scheduler makes; 0 if there are no asynchronous copies
    bandwidth: float = 0.0  # of memory, in TB/s; only heuristics read it

    @property
    def is_hopper(self) -> bool:
        """Whether it has TMA, clusters, `setmaxnreg` and programmatic dependent launch."""
        return self.name == "sm_90a"

    @property
    def buffer_bytes(self) -> int:
        """The shared memory that a block can give to tiles, after its mbarriers and what alignment wastes."""
        return self.shared_bytes - _KB

    @property
    def sm_shared_bytes(self) -> int:
        """The shared memory of an SM, from which the driver takes 1 KB for each resident block."""
        return self.shared_bytes + _KB

    def shared_between(self, blocks: int) -> Chip:
        """The chip as a block sees it, when that many are to fit on an SM."""
        return replace(self, shared_bytes=self.sm_shared_bytes // blocks - _KB)


CPU = Chip("cpu", "cpu")
METAL = Chip("metal", "metal", shared_bytes=32 * _KB, tensor_cores=SimdgroupMatrices())
# The numbers of SMs and the bandwidths are those of the A100, the A10, the L40S and the H100 SXM.
ARCHITECTURES = {
    "sm_80": Chip("sm_80", "cuda", 108, 163 * _KB, TensorCores(), max_stages=4, bandwidth=2.0),
    "sm_86": Chip("sm_86", "cuda", 72, 99 * _KB, TensorCores(), max_stages=4, bandwidth=0.6),
    "sm_89": Chip("sm_89", "cuda", 142, 99 * _KB, TensorCores(has_float8=True), max_stages=4, bandwidth=0.9),
    "sm_90a": Chip("sm_90a", "cuda", 132, 227 * _KB, WarpgroupCores(), max_stages=6, bandwidth=3.4),
}


def architecture(name: str) -> Chip:
    """A typical GPU of an architecture. One that is not listed gets the features that all later GPUs have."""
    if name in ARCHITECTURES:
        return ARCHITECTURES[name]
    number = re.fullmatch(r"sm_(\d{2,3})", name) if isinstance(name, str) else None
    if number is None or int(number[1]) < 86:
        raise ir.ArgumentError(
            f"cannot compile for {name!r}", hint=f"Choose from {', '.join(ARCHITECTURES)}."
        )
    return replace(ARCHITECTURES["sm_89" if int(number[1]) > 89 else "sm_86"], name=name)
