"""Random loops and branches that carry tiles."""

from contextlib import contextmanager

from random_kernels import dtypes, scalars
from random_kernels.program import Axis, Variable, fixed
from random_kernels.tiles import fold, key_at, rule


def condition(g):
    """Of scalars, or of what a tile holds."""
    p = g.p
    if p.chance(0.2):
        return _compared_clamp(p)
    if p.chance(0.75):
        return scalars.condition(p)
    x = g.operand(dtype="int32")
    return p.pick(f"{x}.sum() % 3 != 0", f"({x} == 3).any()", f"{x}.argmax() % 2 == 0")


def _compared_clamp(p):
    """Of an integer that the kernel reads, by branches."""
    x = p.assign(f"{p.tensor((3,), p.pick('int32', 'int16'))}[{p.random.randint(-3, 2)}]", "i")
    clamped, bound = p.assign(x, "i"), p.pick("1", "3", "100", scalars.integer(p, 0))
    for limit, side in [(bound, p.pick(">", ">", "<")), ("0", "<")][:: p.pick(1, 1, -1)]:
        with p.block(f"if {clamped} {side}{p.pick('', '=')} {limit}"):
            p.line(f"{clamped} = {limit}")
    p.scalars.append(clamped)
    return f"{clamped} {p.pick('==', '!=', '==', '!=', '<')} {p.pick(bound, bound, x)}"


@contextmanager
def loop(p):
    """A serial loop of a few iterations, or of none."""
    count, i = p.pick(0, 1, 2, 3, 3, 4, 5), p.name("i")
    kind = p.pick("range", "range", "reversed", "varying", "while", "unroll")
    if kind == "while":
        p.line(f"{i} = -1")
    head = {
        "range": lambda: f"for {i} in range({p.size(count)})",
        "reversed": lambda: f"for {i} in range({count} - 1, -1, {p.pick(-1, -2)})",
        "varying": lambda: f"for {i} in range({scalars.integer(p, 1)} % {count + 1})",
        "while": lambda: f"while {i} + 1 < {p.size(count)}",
        "unroll": lambda: f"for {i} in tw.unroll(range({min(count, 2)}))",
    }[kind]()
    with p.block(head, is_loop=True):
        if kind == "while":
            p.line(f"{i} += 1")
        p.scalars.append(i)
        p.points.append(Axis(i, i, max(count, 1), 1))
        yield kind != "unroll"


def _combined(p, dtype, a, b):
    forms = ["{} ^ {}"] if dtype == "bool" else ["{} + {}", "{} + {}", "{1} - {0}", "tw.maximum({}, {})"]
    return p.pick(*forms).format(a, b)


def _maybe_leave(g):
    if g.p.chance(0.3):
        with g.p.block(f"if {condition(g)}"):
            g.p.line(g.p.pick("break", "continue"))


@rule(3)
def carried(g):
    p = g.p
    if p.loop_depth > 1:
        return None
    names = [p.assign(f"{g.operand()}.copy()") for _ in range(p.pick(1, 1, 2))]
    count = p.assign("0", "i")
    with loop(p) as may_leave:
        p.variables += [Variable(f"{name}.copy()", g.axes, g.dtype, g.exact) for name in names]
        p.scalars.append(count)
        if may_leave:
            _maybe_leave(g)
        update = _combined(p, g.dtype, names[-1], g.loose())
        p.line(f"{', '.join(names)} = {', '.join([update, *names[:-1]])}")
        if may_leave:
            _maybe_leave(g)
        p.line(f"{count} += {scalars.integer(p, 1)} % 5")
    p.scalars.append(count)
    return names[-1], g.dtype


@rule(3)
def tiled_reduction(g):
    p = g.p
    if g.room < 2 or len(g.axes) > 3 or p.loop_depth > 1:
        return None
    k, i, dtype = p.span(p.width(g.room)), p.random.randint(0, len(g.axes)), dtypes.working(g.dtype)
    total = p.assign(f"{g.operand(dtype=dtype)}.copy()")
    with p.block(f"for {k.index} in tw.tiles({k.size}, {k.capacity})", is_loop=True):
        p.scalars += [f"{k.index}.start", f"{k.index}.stop"]
        _maybe_leave(g)
        folded = f"{fold(g, (*g.axes[:i], k, *g.axes[i:]), i)[0]}.astype(tw.{dtype})"
        p.line(f"{total} = {_combined(p, dtype, total, folded)}")
    return total, dtype


@rule(1.5)
def cut_accumulator(g):
    """A whole tile takes the clipped ones of a loop, whose end may be data, and is reduced after it."""
    p = g.p
    if g.room < 2 or len(g.axes) > 3 or p.loop_depth > 1:
        return None
    k, i, dtype = p.span(p.width(g.room)), p.random.randint(0, len(g.axes)), dtypes.working(g.dtype)
    whole, clipped = ((*g.axes[:i], axis, *g.axes[i:]) for axis in (fixed(k.capacity), k))
    total = p.assign(f"{g.operand(whole, dtype)}.copy()")
    stop = p.pick(k.size, f"{scalars.integer(p, 1)} % ({k.size} + 1)")
    with p.block(f"for {k.index} in tw.tiles({stop}, {k.capacity})", is_loop=True):
        _maybe_leave(g)
        part = total + key_at(i, f": len({k.index})")
        p.line(f"{part} = {_combined(p, dtype, part, g.operand(clipped, dtype))}")
    return f"{total}.max({i})", dtype


@rule(3)
def branch(g):
    p, name = g.p, g.p.name("v")

    def arm(head):
        with p.block(head):
            p.line(f"{name} = {g.operand()}{p.pick('', '.copy()')}")

    match p.random.randrange(4):
        case 0:
            return f"{g.operand()} if {condition(g)} else {g.operand()}", g.dtype
        case 1:
            p.line(f"{name} = {g.operand()}")
            arm(f"if {condition(g)}")
        case 2:
            for head in [f"if {condition(g)}", *[f"elif {scalars.condition(p)}"] * p.chance(0.4), "else"]:
                arm(head)
        case _:
            with p.block(f"match {scalars.integer(p)} % 4"):
                for pattern in ("0", "1 | 3", "_"):
                    arm(f"case {pattern}")
    return name, g.dtype
