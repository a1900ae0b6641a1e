"""Keeps loads wide whose elements do not lie in aligned vectors: shifted, strided or reversed ones.

A thread loads the aligned vectors around each of its runs, and picks its elements out of them in registers.
Loads that lie a few elements apart, as the taps of a convolution do, share those vectors.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright import ir
from tilewright.ir.builder import collect_terms
from tilewright.ir.ops import OPS
from tilewright.passes.analysis.aliasing import groups_touched
from tilewright.passes.layout import vectors
from tilewright.passes.layout.plan import LaunchPlan, Window
from tilewright.passes.layout.queries import MAX_STEP

_MIN_BYTES = 8  # of a vector that is worth picking from


def widen_shifted_loads(plan: LaunchPlan) -> None:
    if plan.debug:  # each element has its bounds checked
        return
    for block in (block for op in plan.launch.walk() for block in op.blocks):
        windows: list[Window] = []
        unchanged: dict[object, Window] = {}  # those whose memory nothing can have written since
        for op in block.ops:
            if op.name == "load" and (found := _window(op, plan)):
                key, own = found
                if (shared := unchanged.get(key)) and _is_near(shared, own):
                    shared.offsets.update(own.offsets)
                else:
                    windows.append(own)
                    unchanged[key] = own
            elif any(OPS[x.name].effect == "write" for x in op.walk()):
                written = groups_touched([op], written=True)
                unchanged = {
                    key: window
                    for key, window in unchanged.items()
                    if op.name == "store" and not written & groups_touched(window.offsets)
                }
        for window in windows:
            if any(_plain_width(load, plan) < window.width for load in window.offsets):
                plan.windows |= dict.fromkeys(window.offsets, window)


def _plain_width(load: ir.Op, plan: LaunchPlan) -> int:
    return vectors.vector(ir.View.of(load.operands[0]), plan.layouts[load], {}, checks_bounds=False)[1]


def _is_near(shared: Window, own: Window) -> bool:
    first, offset = (next(iter(x.offsets.values())) for x in (shared, own))
    return first is not None and offset is not None and abs(offset - first) <= own.width * abs(own.step)


def _window(load: ir.Op, plan: LaunchPlan) -> tuple[object, Window] | None:
    """The window of one load, and what another must have in common with it to share that."""
    view, layout = ir.View.of(load.operands[0]), plan.layouts.get(load)
    if load.attrs or view.is_shared or view.remap.merges or not layout or not layout.registers:
        return None
    axis, itemsize = layout.registers[0].axis or 0, view.base.dtype.itemsize
    base, step = view.axes[axis]
    if base is None or not view.is_contiguous(base) or not 0 < abs(step) <= MAX_STEP or itemsize > 4:
        return None
    if view.starts[base].is_tile or any(x.shape and x.shape[axis] > 1 for x in view.starts):
        return None
    width = math.gcd(layout.run(axis), vectors.VECTOR_BYTES // itemsize)
    if width * itemsize < _MIN_BYTES:
        return None
    terms: dict[ir.Value, int] = {}
    collect_terms(view.starts[base], 1, terms)
    offset = terms.pop(ir.Const(1), 0)
    terms = {term: factor for term, factor in terms.items() if factor}
    multiples = [
        view.base.definition.attrs["alignment"] // itemsize,
        *(term.facts.multiple * factor for term, factor in terms.items()),
        *(x.facts.multiple for d, x in enumerate(ir.strides_of(view.base)) if d != base),
        *(x.step for i, x in enumerate(view.axes) if x.base == base and i != axis),
        *(fence.low.facts.multiple for fence in view.remap.fences_on(base)),
    ]
    multiples += [extent.value] if isinstance(extent := view.extents[axis], ir.Const) else []
    if math.gcd(*multiples) % width == 0:
        others = replace(view, starts=view.starts[:base] + view.starts[base + 1 :])
        return (others, frozenset(terms.items()), layout), Window(axis, step, width, {load: offset})
    # Shifting at run time takes about 15 instructions a vector, so it must replace eight loads.
    is_worthwhile = step == 1 and width * itemsize == vectors.VECTOR_BYTES
    is_worthwhile &= width >= 8 * _plain_width(load, plan)
    return (load, Window(axis, step, width, {load: None})) if is_worthwhile else None
