"""Statements that share memory between iterations without a race: by masks, or by atomics that order."""

from contextlib import contextmanager, nullcontext

import numpy as np

from random_kernels import control, dtypes, views
from random_kernels.program import MOST_ELEMENTS, elements, fixed, listed
from random_kernels.tiles import tile


def _with_columns(p, spans):
    room = MOST_ELEMENTS // elements(spans)
    return (*spans, fixed(p.width(room))) if not spans or (room > 1 and p.chance(0.4)) else tuple(spans)


def masked_store(p, spans, points):
    """A tile, or a scatter along one axis in which the indices that are not picked are wild."""
    axes, dtype = _with_columns(p, spans), p.dtype()
    first = p.pick(0, 0, p.random.randrange(len(axes)))
    mask = f"{tile(p, axes[first:], 'int32', p.pick(0, 1, 2))} % {p.pick(2, 3, 17)} != 0"
    value = tile(p, axes, dtype, p.pick(0, 1, 2), True) if p.chance(0.9) else "1"
    if p.chance(0.5):
        view, key = views.fresh(p, axes, dtype, points, written=True, data=True)[0], "..."
    else:
        chosen = p.random.randrange(len(axes))
        length, extra = axes[chosen].length, p.pick(0, 2)
        places, is_wild = p.generator.permutation(length + 3)[:length], p.generator.random(length) < 0.3
        wild = p.generator.choice([-(1 << 31), -length - 4, length + 3, (1 << 31) - 1], length)
        places = np.where(is_wild, wild, places - p.pick(0, length + 3))
        index = f"{p.tensor((length,), p.pick('int32', 'int64'), places)}[{axes[chosen].index}]"
        spread = index + f"[:{', None' * (len(axes) - 1 - chosen)}]"
        is_real = f"({spread} >= {-length - 3}) & ({spread} < {length + 3})"
        mask = f"({mask}) & {is_real}" if p.chance(0.5) else is_real
        shape = [axis.length + (3 + extra) * (i == chosen) for i, axis in enumerate(axes)]
        shape = [point.length for point in points] + shape
        view = p.tensor(shape, dtype, p.numbers(shape, dtype), written=True)
        view += f"[{', '.join([*(point.index for point in points), *[':'] * chosen, f'{extra}:'])}]"
        keys = [a.index if a.index[0] == "m" else "slice(None)" for a in axes]
        key = listed([*keys[:chosen], index, *keys[chosen + 1 :]])
    with control.loop(p) if p.chance(0.2) else nullcontext():
        p.line(f"tw.store({view}, {key}, {value}, where={mask})")


def _counter(p):
    return f"{p.tensor((1,), p.pick('int32', 'uint32'), np.zeros(1), written=True)}[0:1]"


@contextmanager
def locked(p):
    lock = _counter(p)
    take = p.pick(f"cas({lock}, 0, 1", f"exchange({lock}, 1", f"or({lock}, 1", f"max({lock}, 1")
    with p.block(f"while tw.atomic_{take}, order='{p.pick('acquire', 'acq_rel')}').sum() != 0"):
        p.line("pass")
    yield
    p.line(f"tw.atomic_{p.pick('exchange', 'and', 'min')}({lock}, 0, order='release')")


def _position(slots):
    """An iteration's number in row-major order, and how many there are."""
    number, count = "0", 1
    for axis in slots:
        tiles = -(-axis.length // axis.capacity)
        own = f"{axis.index}.start // {axis.capacity}" if axis.index[0] == "m" else axis.index
        number, count = f"({number}) * {tiles} + {own}", count * tiles
    return number, count


def hand_over(p, spans, points):
    """All iterations update one tile, under a lock or in turn; or the last reads what the first one wrote."""
    axes, dtype = _with_columns(p, spans[p.pick(0, 1) :]), p.pick(*dtypes.INTEGERS)
    number, count = _position([*points, *spans])
    if p.chance(0.3):
        axes = _with_columns(p, ())
        given, taken = (views.fresh(p, axes, dtype, written=True)[0] for _ in range(2))
        with p.block(f"if {number} == 0"):
            p.line(f"{views.assignable(given)} = {tile(p, axes, dtype, 1, True)}")
        with p.block(f"if tw.atomic_add({_counter(p)}, 1, order='acq_rel').sum() == {count - 1}"):
            p.line(f"{views.assignable(taken)} = {given}[::-1]")
        return
    view = views.assignable(views.fresh(p, axes, dtype, written=True, data=True)[0])
    value = p.assign(f"({tile(p, axes, dtype, p.pick(0, 1, 2), True)}).astype(tw.{dtype})")
    if p.chance(0.4):
        with locked(p):
            p.line(f"{view} += {value}")
        return
    turn = _counter(p)
    with p.block(f"while tw.atomic_add({turn}, 0, order='acquire').sum() != {number}"):
        p.line("pass")
    p.line(f"{view} = {view}[::-1] * 3 + {value}")
    p.line(f"tw.atomic_add({turn}, 1, order='release')")
