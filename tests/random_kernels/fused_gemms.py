"""Random GEMMs with things around them: scales, branches, further loops, addends, reductions and outputs."""

from random_kernels import views
from random_kernels.dot_loops import tile_number
from random_kernels.program import shape_of

TILES = [(64, 64), (64, 128), (128, 64), (128, 128), (128, 128), (128, 256), (64, 96)]


def _vector(p, axes):
    i = p.pick(0, 1)
    return views.fresh(p, (axes[i],), "float32")[0] + ("[:, None]", "[None, :]")[i]


def _product(p, m, n, is_plain=False, depth=0):
    """The sum of one or two loops over K, whose steps may be scaled, or choose between operands."""
    dtype, width, is_turned = p.pick("float16", "bfloat16"), p.pick(32, 64), p.chance(0.5)
    total = p.assign(f"tw.zeros({shape_of((m, n))}, tw.float32)")

    def dot(k):
        axes = (n, k) if is_turned else (k, n)
        right = f"{p.tensor([a.length for a in axes], dtype)}[{axes[0].index}, {axes[1].index}]"
        return f"{p.tensor((m.length, k.length), dtype)}[{m.index}, {k.index}] @ {right}{'.T' * is_turned}"

    for _ in range(1 if is_plain else p.pick(1, 1, 1, 2)):
        k = p.span(width, length=depth + 8 * p.random.randint(1, 14 * width // 8))
        step = tile_number(k)
        start = f", start={m.index}.start // {m.capacity} * {4 * width}" if p.chance(0.15) else ""
        with p.block(f"for {k.index} in tw.tiles({k.size}, {width}{start})", is_loop=True):
            form = "plain" if is_plain else p.pick(*["plain"] * 5, "steady", "changing", "branch")
            if form == "branch":
                sides = p.generator.integers(0, 3, step.length)
                side = p.assign(f"{p.tensor(sides.shape, 'int32', sides)}[{step.index}]", "i")
                for head in (f"if {side} == 0", *[f"elif {side} == 1"] * p.chance(0.3), "else"):
                    with p.block(head):
                        p.line(f"{total} += {dot(k)}")
            elif form == "changing":
                scales = f"{p.tensor((m.length, step.length), 'float32')}[{m.index}, {step.index}][:, None]"
                p.line(f"{total} += ({dot(k)}) * {scales}")
            else:
                scale = p.pick(p.scalar_argument(-1.5), _vector(p, (m, n))) if form == "steady" else None
                p.line(f"{total} += {scale} * ({dot(k)})" if scale else f"{total} += {dot(k)}")
    return total


def _arithmetic(p, x, axes, dtype):
    for _ in range(p.pick(0, 1, 1, 2, 3)):
        other = p.pick(
            lambda: _vector(p, axes),
            lambda: views.fresh(p, axes, p.pick(dtype, dtype, "float32"))[0],
            lambda: "0.5",
        )()
        x = p.assign(p.pick("{} + {}", "{} - {}", "tw.maximum({}, {})").format(x, other))
    return x


def epilogue(p, spans, points):
    x, dtype = _product(p, *spans), p.pick("float16", "bfloat16", "float32")
    for _ in range(p.pick(1, 1, 2, 2, 3)):
        x, kind = _arithmetic(p, x, spans, dtype), p.pick(*["store"] * 4, "add", "reduce")
        if kind == "reduce":
            axis = p.pick(0, 1)
            out = views.fresh(p, (spans[1 - axis],), "float32", [*points, tile_number(spans[axis])], True)[0]
            p.line(f"{views.assignable(out)} = {x}.{p.pick('max', 'sum')}({axis})")
        elif kind == "add":
            out = views.fresh(p, spans, "float32", points, written=True, data=True)[0]
            p.line(f"tw.atomic_add({views.assignable(out)}, {x})")
        else:
            out = views.fresh(p, spans, p.pick(dtype, dtype, "float32"), points, written=True)[0]
            p.line(f"{views.assignable(out)} = {x}")


def reduced_along_rows(p, spans, points):
    """A loop over tiles of columns, around the GEMM."""
    (m,), n = spans, p.span(p.pick(32, 64, 128), 5)
    best, picked = (p.assign(f"tw.zeros({shape_of((m,))}, tw.float32)") for _ in range(2))
    labels = p.generator.integers(-2, n.length + 2, m.length)
    labels = p.tensor(labels.shape, p.pick("int32", "int64"), labels)
    start = p.pick("", "", f", start={n.capacity}", f", start={m.index}.start")
    with p.block(f"for {n.index} in tw.tiles({n.size}, {n.capacity}{start})", is_loop=True):
        depth = (160 << 10) // m.capacity if p.chance(0.6) else 0  # tiles go in pairs only if K is long
        x = _product(p, m, n, p.chance(0.8), depth)
        x = p.assign(f"{x} + {_vector(p, (m, n))}") if p.chance(0.3) else x
        p.line(f"{best} = tw.maximum({best} * 0.5, {x}.max(1))")
        test = f"{labels}[{m.index}][:, None] {p.pick('==', '==', '!=', '<')} {n.index}.indices()"
        p.line(f"{picked} += tw.where({test}, {x}, 0).sum(1)")
    for total in (best, picked):
        p.line(f"{views.assignable(views.fresh(p, (m,), 'float32', points, written=True)[0])} = {total}")
