"""The register layout in which a sparse MMA takes its positions."""

from __future__ import annotations

from tilewright import ir
from tilewright.ir.sparsity import LINE_WORDS
from tilewright.passes.layout.mma import Split
from tilewright.passes.layout.register_layouts import Layout, Mode


def positions_layout(split: Split, shape: ir.Shape) -> Layout:
    """A warp holds the lines of the rows that it computes, one word of each to a lane."""
    warps = split.group * split.row_groups
    threads = Mode(LINE_WORDS, 1, 1), Mode(warps, 0, 1), Mode(split.column_groups, None)
    registers = Mode(shape[1] // LINE_WORDS, 1, LINE_WORDS), Mode(split.passes, 0, warps)
    return Layout(threads, registers)
