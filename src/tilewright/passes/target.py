"""What the scheduler knows of each GPU architecture."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from tilewright import ir
from tilewright.passes.layout.mma import TensorCores, WarpgroupCores
from tilewright.passes.layout.register_layouts import WARP, WARPGROUP

__all__ = [
    "ARCHITECTURES",
    "MOST_REGISTERS",
    "REGISTERS",
    "WARP",
    "WARPGROUP",
    "Architecture",
    "architecture",
]

REGISTERS = 1 << 16  # 32-bit registers that a block can have
MOST_REGISTERS = 255  # for one thread


@dataclass(frozen=True)
class Architecture:
    name: str
    shared_bytes: int  # the most that one block can have
    tensor_cores: TensorCores
    most_stages: int  # of a ring that the scheduler makes; 0 if there are no asynchronous copies
    is_hopper: bool = False  # has bulk copies, clusters and register budgets


ARCHITECTURES = {
    "sm_80": Architecture("sm_80", 163 * 1024, TensorCores(), 4),
    "sm_86": Architecture("sm_86", 99 * 1024, TensorCores(), 4),
    "sm_89": Architecture("sm_89", 99 * 1024, TensorCores(has_float8=True), 4),
    "sm_90a": Architecture("sm_90a", 227 * 1024, WarpgroupCores(), 6, is_hopper=True),
}


def architecture(name: str) -> Architecture:
    """Any other chip since sm_80 is treated as the nearest older one whose features all later chips have."""
    if name in ARCHITECTURES:
        return ARCHITECTURES[name]
    number = re.fullmatch(r"sm_(\d{2,3})", name) if isinstance(name, str) else None
    if number is None or int(number[1]) < 86:
        raise ir.ArgumentError(
            f"cannot compile for {name!r}", hint=f"Choose from {', '.join(ARCHITECTURES)}."
        )
    return replace(ARCHITECTURES["sm_89" if int(number[1]) > 89 else "sm_86"], name=name)
