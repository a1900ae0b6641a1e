"""Kernels of one kind each, for the parts of the compiler that a general random kernel seldom reaches."""

import functools
import textwrap
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

import numpy as np

from random_kernels import (
    auto_tiles,
    dot_loops,
    exclusive,
    fused_gemms,
    scalars,
    statements,
    streaming,
    views,
)
from random_kernels.memory import Tensor
from random_kernels.program import MOST_ELEMENTS, Axis, Program, Variable, elements, fixed, listed
from random_kernels.tiles import tile

_DOT_TILES = [
    (64,),
    (64,),
    (128,),
    (128,),
    (16,),
    (48,),
    (64, 64),
    (128, 64),
    (128, 128),
    (64, 128),
    (64, 96),
]


def _point(p, *lengths):
    name, length = p.name("b"), p.pick(*lengths)
    return Axis(name, name, length, 1, p.size(length))


def _spans(p, count, room):
    """The last is the widest, as it is where it runs along memory."""
    spans = []
    for left in reversed(range(count)):
        most = room // elements(spans) // 2**left
        spans.insert(0, p.span(max(p.width(most), p.width(most)), 3 if count < 3 else 2))
    return tuple(spans)


@contextmanager
def _parallel(p, slots, sizes=None):
    sizes, widths = (
        sizes or [a.size for a in slots],
        [a.capacity if a.index[0] == "m" else None for a in slots],
    )
    arguments = f"{listed(sizes)}, {listed(widths)}" if slots[1:] else f"{sizes[0]}, {widths[0]}"
    with p.block(f"for {', '.join(a.index for a in slots)} in tw.parallel({arguments})"):
        p.points += [a for a in slots if a.index[0] != "m"]
        p.scalars += [a.index + ".start" * (a.index[0] == "m") for a in slots]
        yield


def _one_loop(p, spans, statement, any_order=False):
    points = [_point(p, 1, 2, 3)] if len(spans) < 3 and p.chance(0.3) else []
    with _parallel(p, [*spans, *points] if any_order and points and p.chance(0.5) else [*points, *spans]):
        statement(p, spans, points)


def _dot_spans(p):
    p.specials, p.tidy = False, p.chance(0.9)  # one NaN would hide a whole result
    return tuple(p.span(width, p.pick(2, 3, 5) if width < 128 else 2) for width in p.pick(*_DOT_TILES))


def _dots(p):
    _one_loop(p, _dot_spans(p), dot_loops.dot_loop, any_order=True)


def _fused_gemm(p):
    p.specials, p.tidy = False, p.chance(0.95)
    spans = [
        p.span(width, length=8 * p.random.randint(1, width // 3)) for width in p.pick(*fused_gemms.TILES)
    ]
    if p.chance(0.3):
        _one_loop(p, tuple(spans[:1]), fused_gemms.reduced_along_rows)
    else:
        _one_loop(p, tuple(spans), fused_gemms.epilogue)


def _streaming(choices, counts, room, p):
    p.tidy = p.chance(0.65)
    _one_loop(p, _spans(p, p.pick(*counts), room), p.pick(*choices))


def _scratch(p, outer, points):
    """A statement around an inner loop that writes memory, and what the inner loop reads of it."""
    spans, dtype = (*(a for a in outer if a not in points), fixed(p.pick(1, 4))), "int32"
    view = p.assign(
        views.fresh(p, spans, dtype, [a for a in outer if a in points], written=True, data=True)[0]
    )
    p.line(f"{view}[...] += {tile(p, spans, dtype, 0, True)}")
    p.scalars.append(p.assign(f"{view}.max() % 5", "i"))


def _inner_size(p, axis, outer):
    """The axis's length, or less of it: by the outer index, or by a table."""
    start = outer[0].index + ".start" * (outer[0].index[0] == "m")
    lengths = p.generator.integers(-1, axis.length + 1, outer[0].length)
    return p.pick(
        lambda: f"min({start} * {p.pick(1, 3, axis.capacity)} + 1, {axis.size})",
        lambda: f"{axis.size} - {start}",
        lambda: f"{p.tensor(lengths.shape, 'int32', lengths)}[{start}]",
        lambda: f"min({p.tensor(lengths.shape, 'int32', lengths)}[{start}], {axis.size})",
    )()


def _nest(p):
    """Two or three levels of `tw.parallel`, with statements between them."""
    has_dots = p.chance(0.2)
    spans = _dot_spans(p) if has_dots else _spans(p, p.pick(1, 2, 2), p.pick(64, 512))
    points = [_point(p, 1, 2, 3, 5) for _ in range(p.pick(0, 1, 1, 2) if spans[1:] else p.pick(1, 1, 2))]
    slots = [*points, *spans]
    cuts = sorted(p.random.sample(range(1, len(slots)), p.pick(1, 1, min(len(slots) - 1, 2))))
    levels = [slots[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    with ExitStack() as stack:
        stack.enter_context(_parallel(p, outer := levels[0]))
        for level in levels[1:]:
            own = tuple(a for a in outer if a not in points)
            if p.chance(0.5):
                p.scalars.append(p.assign(scalars.integer(p), "i"))
            if own and p.chance(0.5):
                name = p.assign(f"{tile(p, own, 'int32', p.pick(0, 1, 2), True)}.copy()")
                p.scalars.append(p.assign(f"{name}.sum() % 7", "i"))
                p.variables.append(Variable(name, own, "int32", True))
            if p.chance(0.12):
                stack.callback(_scratch, p, outer, points) if p.chance(0.5) else _scratch(p, outer, points)
            stack.enter_context(p.block(f"if {scalars.condition(p)}") if p.chance(0.12) else nullcontext())
            sizes = [_inner_size(p, a, outer) if p.chance(0.3) else a.size for a in level]
            stack.enter_context(_parallel(p, level, sizes))
            outer = [*outer, *level]
        if p.chance(0.15):
            with p.block(f"if {scalars.condition(p)}"):
                p.line("continue")
        plain = [statements.store, statements.store, statements.update, statements.shared_atomic]
        (dot_loops.dot_loop if has_dots else p.pick(*plain))(p, spans, points)


class _OverLists(Program):
    """Its kernel runs for each item of its arguments, which are lists."""

    def finish(self):
        head, _, body = super().finish().partition(f"def kernel({', '.join(self.arguments)}):\n")
        names, count = list(self.arguments), self.pick(4, 4, 5, 7)
        moves = {i: self._copies(i, count) for i in range(len(self.buffers))}
        for name in names:
            x = self.arguments.pop(name)
            items = [replace(x, buffer=i) for i in moves[x.buffer]] if isinstance(x, Tensor) else [x] * count
            if name.startswith("limit"):
                items = [self.pick(x, x, self.random.randint(0, x)) for _ in range(count)]
            self.arguments[f"{name}s"] = items
        lists = ", ".join(self.arguments)
        loop = f"    for {listed(names)} in zip({lists}):\n"
        return f"{head}def kernel({lists}):\n{loop}{textwrap.indent(body, '    ')}"

    def _copies(self, buffer, count):
        """The buffer of each step. Steps may share one, and then have to run in order if they write it."""
        tensors = [x for x in self.arguments.values() if isinstance(x, Tensor) and x.buffer == buffer]
        found = [buffer]
        for step in range(1, count) if self.chance(0.85) else ():
            found.append(len(self.buffers))
            self.buffers.append(flat := self.buffers[buffer].copy())
            for x in tensors[:1]:
                x.of(flat)[...] = np.roll(x.of(flat), step, 0)
        return (found * count)[:count]


def _lists(seed, attempt):
    p = _OverLists(seed, attempt)
    has_dots = p.chance(0.2)
    spans = _dot_spans(p) if has_dots else _spans(p, p.pick(1, 2), 512)
    p.arguments |= {f"limit{i}": axis.length for i, axis in enumerate(spans)}
    with _parallel(p, spans, [f"min({axis.size}, limit{i})" for i, axis in enumerate(spans)]):
        plain = [statements.store, statements.update, statements.shared_atomic]
        (dot_loops.dot_loop if has_dots else p.pick(*plain))(p, spans, [])
    return p


def _written_by(write):
    def write_kernel(seed, attempt):
        write(p := Program(seed, attempt))
        return p

    return write_kernel


def _streams(*arguments):
    return _written_by(functools.partial(_streaming, *arguments))


FAMILIES = {
    "general": statements.write_kernel,
    "dots": _written_by(_dots),
    "fused": _written_by(_fused_gemm),
    "reductions": _streams([streaming.accumulated_reduction], (1, 1, 1, 2), 128),
    "atomics": _streams([streaming.unused_atomic], (1, 2, 2, 2, 3), MOST_ELEMENTS),
    "masks": _streams([exclusive.masked_store], (1, 2, 2, 3), MOST_ELEMENTS),
    "hand-overs": _streams([exclusive.hand_over], (1, 2, 2), MOST_ELEMENTS),
    "shifts": _streams([streaming.shifted_loads], (1, 2, 2), MOST_ELEMENTS),
    "tile-shifts": _streams([streaming.shifted_tile], (1,), 64),
    "scans": _streams([streaming.carried_scans], (1, 1, 2), 64),
    "copies": _streams([streaming.copy], (1, 2, 3, 3), MOST_ELEMENTS),
    "auto": _written_by(lambda p: auto_tiles.accumulating(p, [_point(p, 1, 2, 3)] * p.chance(0.4))),
    "rows": _written_by(auto_tiles.long_rows),
    "nests": _written_by(_nest),
    "lists": _lists,
}
