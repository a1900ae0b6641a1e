"""Random kernels whose tile sizes are `tw.auto`, and whose results therefore do not depend on them."""

import random
from contextlib import contextmanager, nullcontext
from unittest import mock

from random_kernels import dtypes
from random_kernels.program import listed, shape_of
from tilewright.passes.auto.chooser import Chooser

_DTYPES = ["bfloat16", "bfloat16", "float16", "float16", "float32", "int8"]


def _indexed(p, axes, dtype, written=False):
    """A new tensor, stored with its last two axes in either order."""
    is_transposed = sum(a.index[0] == "m" for a in axes) == 2 and not written and p.chance(0.5)
    axes = [*axes[:-2], axes[-1], axes[-2]] if is_transposed else axes
    name = p.tensor([a.length for a in axes], dtype, written=written)
    return f"{name}[{', '.join(a.index for a in axes)}]" + ".T" * is_transposed


def _term(p, points, kept, k, dtype):
    """What one step gives, and how it folds."""
    held, batch = dtypes.accumulator(dtype), points * p.chance(0.6)
    if len(kept) == 2 and p.chance(0.9):
        (m, n), kind = kept, "sum"
        return f"{_indexed(p, [*batch, m, k], dtype)} @ {_indexed(p, [k, n], dtype)}", kind
    kind, loaded = p.pick("sum", "sum", "max", "min"), _indexed(p, [*batch, kept[0], k], dtype)
    return f"{loaded}.astype(tw.{held}).{kind}(1, keepdims={len(kept) == 2})", kind


def accumulating(p, points):
    p.specials, p.tidy, dtype = False, p.chance(0.9), p.pick(*_DTYPES)
    spans = [p.span(p.pick(8, 48, 64, 100), 2) for _ in range(p.pick(1, 2, 2, 2))]
    k, held = p.span(p.pick(64, 128, 256), 5), dtypes.accumulator(dtype)
    sizes = [*[None] * len(points), *(p.pick("tw.auto", "tw.auto", "tw.auto", 64) for _ in spans)]
    slots, totals = [*points, *spans], []
    names = ", ".join(a.index for a in slots) + "," * (len(slots) == 1)
    with p.block(f"for {names} in tw.parallel({listed(a.size for a in slots)}, {listed(sizes)})"):
        for i in range(p.pick(1, 1, 2)):
            kept = spans[: p.pick(1, 2) if i else 2]
            first = f"{_indexed(p, kept, held)}.copy()", f"tw.zeros({shape_of(kept)}, tw.{held})"
            totals.append((p.assign(p.pick(*first)), kept))
        loop = f"tw.tiles({k.size}, tw.auto, start={p.pick(0, 0, 0, 16)})"
        with p.block(f"for {k.index} in {f'reversed({loop})' if p.chance(0.1) else loop}", is_loop=True):
            for total, kept in totals:
                term, kind = _term(p, points, kept, k, dtype)
                folded = p.pick("{} + {}", "{} - {}") if kind == "sum" else f"tw.{kind}imum({{}}, {{}})"
                with p.block(f"if {points[0].index} != 1") if points and p.chance(0.2) else nullcontext():
                    p.line(f"{total} = {folded.format(total, term)}")
        for total, kept in totals:
            value = total + "[:, None]" * (len(kept) < len(spans))
            if p.chance(0.5):
                value = f"tw.maximum({value} + {_indexed(p, spans[-p.pick(1, 2) :], held)}, 0)"
            p.line(f"{_indexed(p, slots, held, written=True)} = {value}")


def long_rows(p):
    """Each row is scaled by what folds of it give. A block may hold it, walk it, or share it with others."""
    p.tidy, dtype = p.chance(0.7), p.pick("bfloat16", "float16", "float32")
    m, n = p.span(4, 2), p.span(p.pick(64, 1000, 4096, 8192), 2)
    x, out = (p.tensor([m.length, n.length or 1], dtype, written=i > 0) for i in range(2))
    is_walked, weight = p.chance(0.4), p.pick("abs({})", "tw.exp({} / 16)")
    piece = f"{x}[{m.index}, {n.index if is_walked else ':'}].astype(tw.float32)"
    walk = f"for {n.index} in tw.tiles({x}.shape[1], tw.auto)"
    with p.block(f"for {m.index} in tw.parallel({m.size}, {p.pick('tw.auto', 'tw.auto', 4)})"):
        greatest, total = (p.assign(f"tw.full(({m.index}, 1), 1.0, tw.float32)") for _ in range(2))
        with p.block(walk) if is_walked else nullcontext():
            p.line(f"{greatest} = tw.maximum({greatest}, {piece}.max(1, keepdims=True))")
            p.line(f"{total} += {weight.format(piece)}.sum(1, keepdims=True)")
        with p.block(walk) if is_walked else nullcontext():
            p.line(f"{out}[{m.index}, {n.index if is_walked else ':'}] = ({piece} - {greatest}) / {total}")


@contextmanager
def any_tiling(source):
    """Small kernels would get few of the tilings, so this makes `tw.auto` take one at random."""

    def choose(chooser, measures):
        space = sorted(chooser.space(measures), key=str) or [()]
        rng, splits = random.Random(source), [x for x in space if any(tiling.split for tiling in x)]
        return rng.choice(splits if splits and rng.random() < 0.4 else space)

    with mock.patch.object(Chooser, "choose", choose) if "tw.auto" in source else nullcontext():
        yield
