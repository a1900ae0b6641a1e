"""Spreads a loop's tiles over the blocks of a cluster.

The cluster's warps make one role, and register layouts range over all of them, so loads, stores and
arithmetic need nothing new. What warps tell each other through shared memory is written to every block.
"""

from __future__ import annotations

from collections.abc import Container

from tilewright import ir
from tilewright.passes.target import Chip


def spread_of(loop: ir.Op, options: ir.Options, chip: Chip) -> int:
    """How many blocks run one iteration. A loop with a dot uses its cluster to share operands instead."""
    if not chip.is_hopper or not options.cluster:
        return 1
    ops = list(loop.walk())
    has_tiles = any(x.is_tile for op in ops for x in op.results)
    return options.cluster if has_tiles and not any(op.name == "dot" for op in ops) else 1


def blocks_of(role: ir.Op) -> int:
    return int(role.attrs.get("spread", 1))


def all_warps(role: ir.Op) -> int:
    """The role's warps, in all of its blocks."""
    return int(role.attrs["warps"]) * blocks_of(role)


def spread_in(launch: ir.Op) -> int:
    """How many real blocks each of a launch's blocks is."""
    return max((blocks_of(op) for op in launch.body.ops if op.name == "role"), default=1)


def cluster_reductions(launch: ir.Op, between_warps: Container[ir.Op]) -> list[ir.Op]:
    """The reductions whose partial results travel between blocks. Each has an event of its own."""
    if spread_in(launch) == 1:
        return []
    return [op for op in launch.walk() if op.name == "reduce" and op in between_warps]
