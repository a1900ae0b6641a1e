"""Remarks on what ptxas did: registers, spills, and MMAs that it serialised."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from tilewright import ir, passes
from tilewright.backends.cuda.module import Module
from tilewright.backends.cuda.nvrtc import Binary
from tilewright.passes.remarks import Miss, Remark, remark

HEAVY_SPILL_BYTES = 256  # for each thread: a quarter of the most that its registers can hold
_FEWER_VALUES = "Use smaller tiles, or keep fewer of them at once."
# By what ptxas gives as the cause.
_ADVICE = {
    "register resources": _FEWER_VALUES,
    "accumulator registers": "Wait for an MMA before its accumulator changes its name, as in a swap.",
}


def _serialised(warnings: Sequence[str]) -> list[str]:
    """Each cause that ptxas gives, in its own words."""
    found = (re.search(r"serialized due to (.*?)(?: (?:in|for) (?:the )?function '|$)", x) for x in warnings)
    return list(dict.fromkeys(" ".join(match[1].split()) for match in found if match))


def slowdown(module: Module) -> str:
    """What ptxas did that deserves a warning at launch; empty if nothing."""
    found = ["serialised its MMAs"] if _serialised(module.warnings) else []
    if module.spills >= HEAVY_SPILL_BYTES:
        found.append(f"spilled {module.spills:,} bytes a thread")
    return " and ".join(found)


def assembler_remarks(lowered: passes.Lowered, binary: Binary) -> Iterator[Remark]:
    """ptxas names no line, so these stand at the kernel's own."""
    at, text = lowered.kernel.location, f"{binary.registers} registers a thread at launch"
    if binary.spills:
        miss = Miss(
            f"More values are live at once than a thread has registers for.{_largest_tile(lowered)}",
            _FEWER_VALUES,
        )
        yield remark(at, "kernel", "spilled", f"{text}, and {binary.spills:,} bytes spilled", miss)
    else:
        yield remark(at, "kernel", "in registers", f"{text}, and no spills")
    for cause in _serialised(binary.warnings):
        advice = next((advice for words, advice in _ADVICE.items() if words in cause), "")
        miss = Miss(f'It reports "{cause}".', advice)
        yield remark(at, "kernel", "serialised", "ptxas made each MMA wait for the one before it", miss)


def _largest_tile(lowered: passes.Lowered) -> str:
    words = {
        tile: layout.count * min(tile.dtype.itemsize, 4) // 4
        for plan in lowered.plans.values()
        for tile, layout in plan.layouts.items()
        if isinstance(tile, ir.Value) and tile.op and tile.op.location
    }
    if not words:
        return ""
    tile = max(words, key=words.__getitem__)
    size = f"{ir.format_shape(tile.shape)} {tile.dtype}"
    return f" The largest tile, {size} at {tile.definition.location}, takes {words[tile]}."
