"""Random loops around one to five dots, spelled in all the ways that a scheduler must see through.

Operands have axes `m` and `n` (of the block's tile), `k` (of the step) and `e` (whole rows). A dot's result
that has no `k` is accumulated; one that has it feeds another dot, or is written in each step.
"""

from contextlib import contextmanager, nullcontext

from random_kernels import exclusive, scalars, views
from random_kernels.program import Axis, fixed, shape_of


def tile_number(span):
    return Axis(f"({span.index}.start // {span.capacity})", "", -(-span.length // span.capacity), 1)


def _step_axis(p, width):
    """The axis that the loop walks: a span, or a slice from a variable."""
    if p.chance(0.55):
        return p.span(width, 6)
    start, length = p.name("k"), p.span(width, 6).length
    length = length if p.chance(0.3) else -(-length // width) * width
    return Axis(f"{start}:{start} + {width}", start, length, width, p.size(length))


@contextmanager
def _span_loop(p, k, m):
    ends = {
        f"{k.size}, {k.capacity}": 6,
        f"min({m.index}.stop, {k.size}), {k.capacity}": 1,
        f"{k.size}, {k.capacity}, start={m.index}.start": 1,
        None: 1.5,
    }
    if (arguments := p.weighted(ends)) is None:
        lengths = p.generator.integers(0, k.length + 1, tile_number(m).length)
        length = f"{p.tensor(lengths.shape, 'int32', lengths)}[{tile_number(m).index}]"
        if p.chance(0.4):
            length = f"({length} if {views.fresh(p, (m,), 'float32')[0]}.sum() > 0 else {length} // 2)"
        arguments = f"{length}, {k.capacity}"
    steps = f"tw.tiles({arguments})"
    with p.block(f"for {k.index} in {f'reversed({steps})' if p.chance(0.1) else steps}", is_loop=True):
        yield f"{k.index}.start", True


@contextmanager
def _slice_loop(p, k):
    """Yields the step's start, and whether `continue` would still reach the next step."""
    start, width, i = k.text, k.capacity, p.name("i")
    count = -(-k.length // width)
    order, steps = p.generator.permutation(count), f"({k.size} + {width - 1}) // {width}"
    kind = p.pick("range", "carried", "carried", "while", "while", "while True", "listed", "linked")
    head, first, last = f"for {i} in range({steps})", [], [f"{start} += {width}"]
    if kind == "range":
        head, last = f"for {start} in range(0, {k.size}, {width})", []
    elif kind == "listed":
        table = p.tensor((count,), "int32", order)
        table = p.assign(f"{table}[:{count}].copy()") if count and p.chance(0.4) else table
        first, last = [f"{start} = {table}[{i}] * {width}"], []
    elif kind == "linked" and count:
        links = order.copy()
        links[order] = [*order[1:], order[0]]
        last = [f"{start} = {p.tensor((count,), 'int32', links)}[{start} // {width}] * {width}"]
    elif kind == "while":
        head = f"while {start} < {k.size}"
    elif kind == "while True":
        head = "while True"
    if last:
        p.line(f"{start} = 0")
    with p.block(head, is_loop=True):
        if kind == "while True":
            with p.block(f"if {start} >= {k.size}"):
                p.line("break")
        for line in first:
            p.line(line)
        yield start, not last
        for line in last:
            p.line(line)


class _Body:
    """The tiles of one loop. Those that it has read or computed may be used again."""

    def __init__(self, p, grid, points, axes):
        self.p, self.grid, self.points, self.axes = p, grid, points, axes
        self.m, self.n, self.k, self.e = axes
        self.dtype = p.pick("float16", "bfloat16")
        self.tiles = []  # each with its axes
        self.start = None  # of the step, once the loop has begun

    def _gather(self, axes):
        """Rows are looked up one by one, or by their page."""
        p, (rows, columns) = self.p, axes
        if rows.index[0] == "m" and p.chance(0.25):
            x = p.tensor((2 * rows.length + 3, columns.length), self.dtype)
            at = p.pick("{}", "{} + 3", "2 * {} + 1", f"{rows.length} - {{}}").format(
                f"{rows.index}.indices()"
            )
            if columns.index[0] == "m" and p.chance(0.6):
                return f"{x}[({at})[:, None], {columns.index}.indices()]"
            return f"{x}[{at}, {columns.index}]"
        if rows.is_fixed and columns.is_fixed and p.chance(0.6):
            count = rows.length // (page := p.pick(4, 8, 16))
            table = p.tensor((count,), "int32", p.generator.integers(-9, 9, count))
            cache = p.tensor((9, page, 2, columns.length), self.dtype)
            return f"{cache}[{table}[:], :, {p.pick(0, 1)}, :].reshape(-1, {columns.length})"
        if rows.index[0] == "m" and p.chance(0.5):
            page, at = p.pick(4, 8, 16, 16, 32), f"{rows.index}.indices()"
            pages = p.generator.permutation(rows.length // page + 3)
            table = p.tensor(pages.shape, "int32", pages)
            cache = p.tensor((len(pages), page, 2, columns.length), self.dtype)
            page = p.pick(page, f"{cache}.shape[1]")
            return f"{cache}[{table}[{at} // {page}], {at} % {page}, {p.pick(0, 1)}, {columns.index}]"
        height = p.pick(7, 50, 300)
        places = p.generator.integers(-height * p.chance(0.2), height, rows.length)
        table = p.tensor(places.shape, p.pick("int32", "int32", "int64"), places)
        return f"{p.tensor((height, columns.length), self.dtype)}[{table}[{rows.index}], {columns.index}]"

    def _parts(self, axes):
        """Columns of a wider tile, which may have another use. Its other end is a known tile too."""
        p, (rows, columns), spare = self.p, axes, self.p.pick(64, 64, 16)
        wide = (rows, fixed(columns.length + spare))
        x = self._gather(wide) if p.chance(0.3) else views.fresh(p, wide, self.dtype)[0]
        x = p.assign(x + p.pick("", ".copy()"))
        self.tiles += [(x, wide), (f"{x}[:, {spare}:]", axes)]
        return f"{x}[:, :{columns.length}]"

    def load(self, axes):
        p = self.p
        if p.chance(0.2):
            text = self._gather(axes) if p.chance(0.7) else f"{self._gather(axes[::-1])}.T"
        else:
            text = views.fresh(p, axes, self.dtype, [x for x in self.points if p.chance(0.6)])[0]
        if axes[1].is_fixed and p.chance(0.2):
            text = self._parts(axes)
        if self.start and p.chance(0.06):
            other = views.fresh(p, axes, self.dtype)[0]
            text = p.assign(f"{text}.copy() if {self.condition(self.start)} else {other}.copy()")
        text = p.pick(str, str, p.assign, lambda x: p.assign(f"{x}.copy()"))(text)
        self.tiles.append((text, axes))
        return text

    def known(self, axes):
        found = [x + ".T" * (own != axes) for x, own in self.tiles if set(own) == set(axes)]
        return self.p.pick(*found) if found else None

    def vector(self, axes):
        """Of float32, along one of the axes."""
        i = self.p.pick(0, 1)
        return views.fresh(self.p, (axes[i],), "float32")[0] + ("[:, None]", "[None, :]")[i]

    def condition(self, start):
        p, count = self.p, -(-self.k.length // self.k.capacity) + 1
        flags = p.generator.random(count) < 0.35
        return p.pick(
            lambda: f"{p.tensor((count,), 'int32', flags)}[{start} // {self.k.capacity}] != 0",
            lambda: f"{start} // {self.k.capacity} % 3 == {p.pick(1, 2)}",
            lambda: f"{start} > {self.m.index}.stop",
            lambda: f"{views.fresh(p, (self.k,), 'int32')[0]}.sum() % 3 == 0",
            lambda: f"{views.fresh(p, (self.k,), 'float32')[0]}.sum() > 4",
            lambda: scalars.condition(p),
        )()

    def operand(self, axes, dots):
        """A tile that takes so many dots to compute."""
        p = self.p
        if not dots:
            x = (p.chance(0.65) and self.known(axes)) or self.load(axes)
            return f"({x} * {self.vector(axes)}).astype(tw.{self.dtype})" if p.chance(0.06) else x
        turned = p.chance(0.2)
        own = axes[::-1] if turned else axes
        x = p.assign(self.narrowed(self.dot(own, dots), own))
        self.tiles.append((x, own))
        return x + ".T" * turned

    def narrowed(self, x, axes):
        """Small again, with few digits, so that the next dot is exact too."""
        p = self.p
        if p.chance(0.4):
            x = f"{x} - {self.vector(axes)}"
        if p.chance(0.15):
            x = f"{x} + {self.operand(axes, 0)}{p.pick('', '.astype(tw.float32)')}"
        x = p.pick("tw.floor({}) % 7 - 3", "tw.floor(tw.clip(({}) * 0.0625, -6, 6))").format(x)
        if all(axis.index[0] == "m" for axis in axes) and p.chance(0.4):
            x = f"tw.where({axes[0].index}.indices()[:, None] >= {axes[1].index}.indices(), {x}, 0)"
        return f"({x}).astype(tw.{self.dtype})"

    def dot(self, axes, dots):
        """An expression of so many dots."""
        p, (rows, columns) = self.p, axes
        if dots > 1 and p.chance(0.15):
            return f"({self.dot(axes, 1)} + {self.dot(axes, dots - 1)})"
        others = [axis for axis in dict.fromkeys(self.axes) if axis not in axes]
        inner = self.k if self.k in others else p.pick(*others)
        left = dots - 1 if p.chance(0.85) else p.random.randrange(dots)
        return f"{self.operand((rows, inner), left)} @ {self.operand((inner, columns), dots - 1 - left)}"

    def accumulate(self, total, axes, dots, start):
        p, x = self.p, self.dot(axes, dots)
        scale = p.pick(
            lambda: p.pick("0.5", "-2.0"),
            lambda: p.scalar_argument(p.pick(0.25, -1.5)),
            lambda: f"{p.tensor((self.k.length + 1,), 'float32')}[{start}]",
            lambda: self.vector(axes),
            lambda: f"({views.fresh(p, (self.k,), 'float32')[0]} + 1)[-1]",
        )
        line = p.weighted(
            {
                lambda: f"{total} += {x}": 6,
                lambda: f"{total} = {x} + {total}": 1,
                lambda: f"{total} -= {x}": 0.5,
                lambda: f"{total} += {scale()} * ({x})": 2.5,
                lambda: f"{total} = {total} * tw.where({self.vector(axes)} > 0, 0.5, 1.0) + {x}": 1.5,
                lambda: f"{total} += {x} + {self.operand(axes, 0)}": 0.7,
            }
        )
        p.line(line())

    def owners(self, axes):
        return [*self.points, *(tile_number(span) for span in self.grid if span not in axes)]

    def write(self, value, axes, is_exact=False):
        p = self.p
        if is_exact and p.chance(0.5):
            out = views.fresh(p, axes, "float32", written=True, data=True)[0]
            if p.chance(0.75):
                p.line(f"tw.atomic_add({views.assignable(out)}, {value})")
                return
            value = p.assign(value)
            with exclusive.locked(p):
                p.line(f"{views.assignable(out)} += {value}")
        else:
            out = views.fresh(p, axes, p.pick("float32", self.dtype), self.owners(axes), written=True)[0]
            p.line(f"{views.assignable(out)} = {value}")

    def fold(self, total, axis):
        """A second use, in arithmetic, of a tile that a dot has."""
        if found := [(x, own.index(axis)) for x, own in self.tiles if axis in own]:
            x, i = self.p.pick(*found)
            forms = ["{0} += {1}.sum({2})", "{0} = tw.maximum({0}, {1}.max({2}))"]
            self.p.line(self.p.pick(*forms).format(total, x, 1 - i))


def _maybe_leave(body, start, may_continue, totals):
    p = body.p
    if p.chance(0.15):
        reads_total = p.chance(0.3)
        with p.block(f"if {f'{totals[0]}.max() > 150' if reads_total else body.condition(start)}"):
            p.line(p.pick("break", "continue") if may_continue else "break")


def dot_loop(p, spans, points):
    m, dots = spans[0], p.pick(1, 1, 1, 2, 2, 2, 3, 4, 5)
    widest = 128 if dots < 3 or m.capacity <= 64 else 64
    e = fixed(p.pick(32, 64, 64, widest))
    is_wide = (
        m.capacity == 64 and dots in (2, 3) and e.capacity <= 64
    )  # then two warpgroups share its columns
    n = spans[1] if spans[1:] else fixed(288) if is_wide else e
    k = _step_axis(p, p.pick(32, 64, 64, 64, p.pick(16, 48, widest)))
    body = _Body(p, spans, points, (m, n, k, e))

    # What the loop makes: each result has its axes, and its share of the dots.
    shapes = [(m, n), (m, n), (m, e), (k, e), (e, n) if n is not e else (m, k)]
    results = [(m, n), *(p.pick(*shapes) for _ in range(min(p.random.randrange(dots), 2)))]
    shares = [1] * len(results)
    for _ in range(dots - len(results)):
        shares[p.random.randrange(len(results))] += 1
    totals = [None if k in axes else p.assign(f"tw.zeros({shape_of(axes)}, tw.float32)") for axes in results]
    row = p.assign(f"tw.zeros({shape_of((m,))}, tw.float32)") if p.chance(0.3) else None
    count = p.assign("0", "i") if p.chance(0.2) else None
    if dots > 1 and p.chance(0.5):
        body.load((m, e))

    with _span_loop(p, k, m) if k.index[0] == "m" else _slice_loop(p, k) as (start, may_continue):
        body.start = start
        p.scalars += [start, *filter(None, [count])]
        _maybe_leave(body, start, may_continue, totals)
        for total, axes in zip(totals, results, strict=True):
            if total and p.chance(0.1):  # the state of a recurrence is an operand too
                body.tiles.append((p.assign(body.narrowed(total, axes)), axes))
        for total, axes, share in zip(totals, results, shares, strict=True):
            before, is_conditional = body.tiles[:], p.chance(0.15)
            with p.block(f"if not ({body.condition(start)})") if is_conditional else nullcontext():
                if total:
                    body.accumulate(total, axes, share, start)
                else:
                    body.write(body.dot(axes, share), axes, is_exact=True)
            body.tiles = before if is_conditional else body.tiles
        if row:
            body.fold(row, m)
        if count:
            p.line(f"{count} += {scalars.integer(p, 1)} % 5")
        _maybe_leave(body, start, may_continue, totals)

    for total, axes in zip(totals, results, strict=True):
        if total:
            forms = ["{}", "{}", "{} * 0.5", "tw.maximum({}, 0)", f"{{}} + {count or 1}"]
            body.write(p.pick(*forms).format(total), axes, is_exact=p.chance(0.3))
    if row:
        body.write(row, (m,))
