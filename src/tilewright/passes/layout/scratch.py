"""Scratch arrays: those that a role writes only to read the elements back in other places.

Run-time indices into a tile, `concatenate` and layout conversions all reach the passes in this form.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import NamedTuple

from tilewright import ir


class Scratch(NamedTuple):
    array: ir.Value
    block: ir.Block  # that holds all of its accesses
    stores: list[ir.Op]
    loads: list[ir.Op]  # all after the last store


def scratch_arrays(role: ir.Op) -> list[Scratch]:
    accesses: dict[ir.Value, list[ir.Op]] = defaultdict(list)
    for op in role.walk():
        for view, _ in ir.accesses(op):
            accesses[view.definition.operands[0]].append(op)
    found = []
    for block in (block for op in role.walk() for block in op.blocks):
        for array in (op.result for op in block.ops if "scratch" in op.attrs):
            ops = accesses[array]
            stores, loads = ([op for op in ops if op.name == name] for name in ("store", "load"))
            if any(op.operands[1].made_by("atomic") for op in stores):
                continue  # of the threads that should hold an element, only one does
            if stores and loads and ops == stores + loads and set(ops) <= set(block.ops):
                views = [ir.View.of(op.operands[0]) for op in ops]
                if all(map(_is_invertible, views[: len(stores)])) and not any(x.remap for x in views):
                    found.append(Scratch(array, block, stores, loads))
    return found


def digits_along(view: ir.View, base: int) -> list[int]:
    """The view's axes that move along an axis of its array, from the longest step to the shortest."""
    axes = [i for i, axis in enumerate(view.axes) if axis.base == base and view.shape[i] > 1]
    return sorted(axes, key=lambda i: -view.axes[i].step)


def _is_invertible(view: ir.View) -> bool:
    """Whether division by the view's steps finds the element that lies at a place in its array."""
    if view.is_gather or any(a.base is None and n > 1 for a, n in zip(view.axes, view.shape, strict=True)):
        return False
    for base in range(len(view.starts)):
        axes = digits_along(view, base)
        for outer, inner in itertools.pairwise(axes):
            if not 0 < view.axes[inner].step * view.shape[inner] <= view.axes[outer].step:
                return False
    return True


def axes_read(load: ir.View, store: ir.View) -> dict[int, tuple[int, int]]:
    """For the stored tile's axes that one axis of the loaded tile runs along: that axis, and its step."""
    found = {}
    for base, start in enumerate(load.starts):
        written, read = digits_along(store, base), digits_along(load, base)
        varying = {*read, *(i for i, size in enumerate(start.shape) if size > 1)}
        if len(varying) > 1 and load.shape == store.shape:
            varying &= set(written)
        if len(written) == len(varying) == 1:
            (axis,) = varying
            found[written[0]] = axis, abs(load.axes[axis].step) if read else 1
    return found if len({axis for axis, _ in found.values()}) == len(found) else {}


def axes_moved(load: ir.View, store: ir.View) -> list[int]:
    """The axes of the stored tile along which the load finds its elements at other indices."""

    def is_in_place(base: int) -> bool:
        start = load.starts[base]
        if start.made_by("iota") or ((move := start.made_by("reshape")) and move.operands[0].made_by("iota")):
            return ir.is_const(store.starts[base], 0)
        steps = [[view.axes[i].step for i in digits_along(view, base)] for view in (load, store)]
        return start == store.starts[base] and steps[0] == steps[1]

    return [i for base in range(len(load.starts)) if not is_in_place(base) for i in digits_along(store, base)]
