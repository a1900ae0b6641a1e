"""Puts the rules for all operations together, and runs a kernel with them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tilewright import ir
from tilewright.sim import (
    accesses,
    asynchronous,
    bits,
    control,
    debugging,
    elementwise,
    instrument,
    launch,
    signals,
    tiles,
)
from tilewright.sim.arrays import Arguments
from tilewright.sim.program import Program, Rule, Tile
from tilewright.sim.threads import Machine, Team, Thread, run_teams

SM_COUNT = 4  # few, so that persistent loops wrap at small sizes

RULES: dict[str, Rule] = {
    name: rule
    for module in (
        elementwise,
        tiles,
        bits,
        accesses,
        control,
        launch,
        instrument,
        signals,
        asynchronous,
        debugging,
    )
    for name, rule in module.RULES.items()
}


def run(
    kernel: ir.Kernel,
    scalars: Sequence[ir.Number],
    tensors: Sequence[Tile],
    rules: Mapping[str, Rule] = RULES,
) -> None:
    """Runs `kernel` in place on `tensors`. Raises `ir.ExecutionError` for the first fault that it finds."""
    program = Program(kernel, rules)
    body = program.block(kernel.body)
    main = Thread(Machine(scalars, Arguments(kernel, tensors), program.sites), None, 0)
    main.start(body, program.initial)
    # Tiles hold anything past their extents, and a GPU does not trap on overflow.
    with np.errstate(all="ignore"):
        run_teams([Team([main])])
