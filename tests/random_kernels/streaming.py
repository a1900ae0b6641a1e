"""Random statements without a dot, whose speed is that of their loads and stores."""

from contextlib import nullcontext

from random_kernels import control, dtypes, scalars, tiles, views
from random_kernels.dot_loops import tile_number
from random_kernels.program import MOST_ELEMENTS, elements, fixed, listed, shape_of
from random_kernels.tiles import key_at, tile


def _store(p, axes, points, dtype, value):
    p.line(f"{views.assignable(views.fresh(p, axes, dtype, points, written=True)[0])} = {value}")


def _with_rows(p, spans):
    room = MOST_ELEMENTS // elements(spans)
    return (*spans, fixed(p.width(room))) if len(spans) < 2 and p.chance(0.5) else spans


def accumulated_reduction(p, spans, points):
    """A loop that folds a tile into a smaller one in each step."""
    k, dtype = p.span(p.width(MOST_ELEMENTS // elements(spans)), 6), p.dtype(dtypes.INTEGERS + dtypes.FLOATS)
    i = p.random.randint(0, len(spans))
    axes, totals = (*spans[:i], k, *spans[i:]), []
    for _ in range(p.pick(1, 1, 2)):
        kind, is_whole = p.pick("sum", "sum", "max", "min"), p.chance(0.15)
        held = p.pick(dtypes.summed(dtype), dtypes.summed(dtype), dtypes.working(dtype), dtype)
        keepdims = not is_whole and p.chance(0.3)
        kept = () if is_whole else (*spans[:i], *[fixed(1)] * keepdims, *spans[i:])
        first = tile(p, kept or (fixed(1),), held, 0, True) + (".copy()" if kept else "[0]")
        total = p.assign(
            first if p.chance(0.5) else f"tw.zeros({shape_of(kept)}, tw.{held})" if kept else "0"
        )
        totals.append((total, kind, kept, held, "" if is_whole else f"{i}, keepdims={keepdims}"))
    with p.block(f"for {k.index} in tw.tiles({k.size}, {k.capacity})", is_loop=True):
        p.scalars.append(f"{k.index}.start")
        if p.chance(0.15):
            with p.block(f"if {scalars.condition(p)}"):
                p.line(p.pick("break", "continue"))
        for total, kind, kept, held, arguments in totals:
            with p.block(f"if {scalars.condition(p)}") if p.chance(0.15) else nullcontext():
                folded = f"{tile(p, axes, dtype, p.pick(0, 0, 1), True)}.{kind}({arguments})"
                folded += f".astype(tw.{held})" * (bool(kept) and p.chance(0.7))
                combine = kind if p.chance(0.9) else p.pick("sum", "max")
                forms = (
                    ["{} + {}", "{} + {}", "{} - {}", "{} + 2 * {}", f"{{}} * ({k.index}.start % 3) + {{}}"]
                    if combine == "sum"
                    else [f"tw.{combine}imum({{}}, {{}})"]
                )
                p.line(f"{total} = {p.pick(*forms).format(*p.random.sample([total, folded], 2))}")
            if kept and p.chance(0.1):  # the running value has a use of its own
                _store(p, kept, [*points, tile_number(k)], held, total)
    for total, _, kept, held, _ in totals:
        _store(p, kept or spans, points, held, total)


def unused_atomic(p, spans, points):
    """On a tile, shifted or not, or on gathered rows. The numbers are small, so no order rounds."""
    axes = _with_rows(p, spans)
    dtype = p.pick(
        "float32", "float32", "float32", "float16", "bfloat16", "int32", "uint32", "int64", "int16"
    )
    kind = "add" if dtype != "int16" and p.chance(0.7) else p.pick("min", "max")
    shape, keys, is_owned = [a.length for a in axes], [a.index for a in axes], p.chance(0.25)
    if is_owned:
        shape, keys = [a.length for a in points] + shape, [a.index for a in points] + keys
    elif p.chance(0.4):
        shape[0] = max(shape[0] // 2, 1)
        places = p.generator.integers(0, shape[0], axes[0].length)
        keys[0] = f"{p.tensor(places.shape, p.pick('int32', 'int64'), places)}[{keys[0]}]"
    shift = p.pick(0, 0, 0, 1, 2, 4)
    shape[-1] += shift * (keys[-1] == axes[-1].index)
    out = p.tensor(shape, dtype, p.generator.integers(0, 9, shape), written=True)
    view = f"{out}{f'[..., {shift}:]' * (shift > 0 and keys[-1] == axes[-1].index)}[{', '.join(keys)}]"
    if is_owned and p.chance(0.5):
        p.line(f"{view} = 3")
    with control.loop(p) if p.chance(0.4) else nullcontext():
        value = f"{tile(p, axes, 'int32', p.pick(0, 1))} % 5 - {2 * (dtype != 'uint32')}"
        p.line(f"tw.atomic_{kind}({view}, {value if p.chance(0.9) else 1})")
    if is_owned:  # an iteration sees its own atomics
        _store(p, axes, points, dtype, view + p.pick("", "[..., ::-1]"))


def shifted_loads(p, spans, points):
    """A stencil along one span, through slices or padding, stored at an offset of its own."""
    axes, dtype = _with_rows(p, spans), p.pick("bfloat16", "float16", "float32", "int8", "uint8", "int16")
    i = len(spans) - 1 if p.chance(0.8) else 0
    span, reach = axes[i], p.pick(1, 2, 3, 3, 4, 7, 9)
    slots = [*points, *axes]

    def window(name, shift):
        moved = f"{span.index}.start + {shift} : {span.index}.stop + {shift}"
        return f"{name}[{', '.join(moved if a is span else a.index for a in slots)}]"

    if p.chance(0.5):
        before = p.pick(reach, reach, reach // 2)
        widths = listed((before, reach - before) if a is span else (0, 0) for a in slots)
        x = p.name("w")
        p.preamble.append(f"{x} = tw.pad({p.tensor([a.length for a in slots], dtype)}, {widths})")
    else:
        x = p.tensor([a.length + reach * (a is span) for a in slots], dtype)
    wide, j = dtypes.accumulator(dtype), p.name("i")
    total = p.assign(f"tw.zeros({shape_of(axes)}, tw.{wide})")
    shifts = p.pick(
        lambda: f"tw.unroll(range({reach + 1}))",
        lambda: f"tw.unroll(range({reach + 1}))",
        lambda: f"range({p.size(reach + 1)})",
        lambda: listed(p.random.sample(range(reach + 1), p.pick(1, 2))),
        lambda: f"({scalars.integer(p, 1)} % {reach + 1},)",
    )()
    with p.block(f"for {j} in {shifts}", is_loop=True):
        p.line(f"{total} += {window(x, j)}.astype(tw.{wide}) * (2 * {j} - 3)")
    if p.chance(0.7):
        return _store(p, axes, points, p.pick(dtype, wide), total)
    out = p.tensor([a.length + reach * (a is span) for a in slots], dtype, written=True)
    p.line(f"{window(out, p.random.randint(1, reach))} = {total}")


def shifted_tile(p, spans, points):
    """Shifts a tile in registers, or takes and replaces its rows at run time."""
    room = MOST_ELEMENTS // elements(spans)
    n, i = max(p.width(min(room, 128)), 2), p.random.randint(0, len(spans))
    axes, dtype = (
        (*spans[:i], fixed(n), *spans[i:]),
        p.pick("float32", "float32", "int32", "bfloat16", "int8"),
    )
    x = p.assign(f"{tile(p, axes, dtype, p.pick(0, 1), True)}.copy()")
    if p.chance(0.5):
        by = p.pick(1, 1, n - 1, p.random.randrange(1, n))
        head, tail = x + key_at(i, f":{by}"), x + key_at(i, f"{by}:")
        x = f"{x} - tw.concatenate([{tail}, {p.pick(head, f'{head} * 0')}], {i})"
    else:
        r = p.name("i")
        with p.block(f"for {r} in range(1, {p.size(min(n, 6))})", is_loop=True):
            row = x + key_at(i, p.pick(f"{r} - 1", f"({r} * 7) % {n}", f"-{r}"))
            p.line(p.pick(f"{x}{key_at(i, r)} += {row}", f"{x} = {x} - {row}{key_at(i, 'None')}"))
    _store(p, axes, points, dtype, x)


def carried_scans(p, spans, points):
    """Scans and shifts of each step's tile, by any number of warps and of blocks."""
    p.options = {"warps": p.pick(1, 2, 3, 4, 8), "cluster": p.pick(1, 1, 2, 4, 8)}
    room = min(MOST_ELEMENTS, 1024 * p.options["warps"]) // elements(spans)
    k, i = p.span(max(p.width(room), p.width(room))), p.random.randint(0, len(spans))
    axes, dtype = (*spans[:i], k, *spans[i:]), p.dtype(dtypes.INTEGERS)
    carry = p.assign(f"tw.zeros({shape_of(spans)}, tw.{dtype})")
    with p.block(f"for {k.index} in tw.tiles({k.size}, {k.capacity})", is_loop=True):
        total = carry + key_at(i, "None")
        for _ in range(p.pick(1, 2, 3)):
            rule = p.pick(*[tiles.authors_function] * 3, tiles.scan, tiles.running_extreme, tiles.shift)
            total += f" + ({rule(tiles.Goal(p, axes, p.dtype(), 1, True))[0]}).astype(tw.{dtype})"
        _store(p, axes, points, dtype, total := p.assign(total))
        p.line(f"{carry} = {total}{key_at(i, p.pick(-1, -1, 0))}")


def copy(p, spans, points):
    """Of three or four axes, which each side may store in its own order."""
    axes = list(spans)
    while len(axes) < p.pick(3, 3, 3, 4):
        axes.append(fixed(p.width(MOST_ELEMENTS // elements(axes))))
    dtype = p.dtype()
    x = views.fresh(p, tuple(axes), dtype, [point for point in points if p.chance(0.6)])[0]
    _store(p, tuple(axes), points, dtype if p.chance(0.8) else p.dtype(), x + p.pick("", "", ".copy()"))
