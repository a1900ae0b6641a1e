"""Random tile expressions, written from the result down: given axes and a dtype, `tile` makes such a tile.

Each rule takes a `Goal` and returns an expression with its dtype, or None where it does not apply.
"""

from dataclasses import dataclass, replace

from random_kernels import dtypes, scalars, views
from random_kernels.dtypes import FLOATS, INTEGERS
from random_kernels.program import MOST_ELEMENTS, Program, Variable, elements, fixed, listed, shape_of

RULES = {}


@dataclass(frozen=True)
class Goal:
    p: Program
    axes: tuple
    dtype: str
    depth: int
    exact: bool

    def operand(self, axes=None, dtype=None, exact=False):
        axes, dtype = self.axes if axes is None else axes, dtype or self.dtype
        return tile(self.p, axes, dtype, self.depth - self.p.pick(1, 1, 2), self.exact or exact)

    def loose(self, dtype=None, exact=False):
        """An operand that only broadcasts to the goal's axes."""
        p, axes = self.p, self.axes
        if len(axes) == 1 or p.chance(0.6):
            return self.operand(axes, dtype, exact)
        i = self.position()
        if p.chance(0.3):
            return self.operand(self.replaced(i, fixed(1)), dtype, exact)
        return self.operand(self.replaced(i), dtype, exact) + (key_at(i, "None") if i else "")

    def position(self):
        return self.p.random.randrange(len(self.axes))

    def fixed_position(self, least=1):
        places = [i for i, axis in enumerate(self.axes) if axis.is_fixed and axis.length >= least]
        return self.p.pick(*places) if places else None

    def replaced(self, i, *axes):
        return (*self.axes[:i], *axes, *self.axes[i + 1 :])

    @property
    def room(self):
        """How many times larger an operand may be."""
        return MOST_ELEMENTS // elements(self.axes)


def key_at(i, item):
    return f"[{':, ' * i}{item}]"


def rule(weight):
    return lambda function: RULES.setdefault(function, weight) and function


def tile(p, axes, dtype, depth, exact=False):
    """The name of a variable that holds it."""
    goal, made = Goal(p, tuple(axes), dtype, depth, exact or dtype not in FLOATS), None
    known = [x for x in p.variables if x.axes == goal.axes and x.exact >= goal.exact]
    if known and p.chance(0.3):
        variable = p.pick(*known)
        made = variable.text, variable.dtype
    while made is None:
        made = (p.weighted(RULES) if depth > 0 else _leaf)(goal)
    text = made[0] if made[1] == dtype else f"({made[0]}).astype(tw.{dtype})"
    name = text if text.isidentifier() else p.assign(text)
    p.variables.append(Variable(name, goal.axes, dtype, goal.exact or (depth <= 0 and not known)))
    return name


def _leaf(g):
    p = g.p
    if p.chance(0.87):
        return views.load(p, g.axes, g.dtype, True)
    if p.chance(0.3):
        return f"tw.full({shape_of(g.axes)}, {number(p, g.dtype)}, tw.{g.dtype})", g.dtype
    terms = [f"{indices(g, i)} * {p.pick(1, 3, -5)}" for i in range(len(g.axes))]
    return f"({' + '.join(terms)}) % {p.pick(7, 16, -13)}", "int64"


def indices(g, i):
    """The indices along an axis, as a tile that broadcasts to the goal."""
    axis = g.axes[i]
    line = f"tw.arange({axis.length})" if axis.is_fixed else f"{axis.index}.indices()"
    return f"{line}[:{', None' * (len(g.axes) - 1 - i)}]"


def number(p, dtype):
    """A Python number, constant or not, that `dtype` holds."""
    if dtype == "bool":
        return p.pick("True", "False")
    if dtype in FLOATS and p.chance(0.7):
        value = p.pick(0.5, -1.5, 2.0, 0.25, -3.0)
        return p.scalar_argument(value) if p.chance(0.3) else f"({value})"
    shift = 0 if dtype in dtypes.UNSIGNED else 4
    return (
        f"({scalars.integer(p, 1)} % 9 - {shift})" if p.chance(0.4) else f"({p.random.randrange(9) - shift})"
    )


def _pair(g, exact=False):
    """Two operands, in either order, that promote to the goal's dtype."""
    p, first, second = g.p, g.dtype, g.dtype
    if p.chance(0.25):
        pairs = [(a, b) for a in dtypes.ALL for b in dtypes.ALL if dtypes.promote(a, b) == g.dtype]
        first, second = p.pick(*pairs)
    is_number = first == g.dtype and p.chance(0.25)
    pair = [g.operand(dtype=first, exact=exact), number(p, first) if is_number else g.loose(second, exact)]
    p.random.shuffle(pair)
    return pair


@rule(14)
def arithmetic(g):
    forms = ["{} & {}", "{} | {}", "{} ^ {}"] * (g.dtype not in FLOATS) + [
        "tw.maximum({}, {})",
        "tw.minimum({}, {})",
    ]
    forms += ["{} + {}", "{} - {}", "{} * {}"] * (2 * (g.dtype != "bool"))
    return g.p.pick(*forms).format(*_pair(g)), g.dtype


@rule(4)
def division(g):
    p = g.p
    if g.dtype == "bool":
        return None
    symbol = p.pick("//", "%") if g.exact else p.pick("/", "/", "//", "%")
    a, b = g.operand(exact=symbol != "/"), g.loose(exact=True) if p.chance(0.6) else number(p, g.dtype)
    b = f"tw.where({b} == 0, 3, {b})" if b[0] == "v" else f"({b} or 3)"
    return f"tw.cdiv({a}, {b})" if g.dtype in INTEGERS and p.chance(0.3) else f"{a} {symbol} {b}", g.dtype


@rule(2)
def random_numbers(g):
    """Mostly on counters that are consecutive along some axis, from starts of all kinds."""
    p, along = g.p, g.position()
    terms = [p.pick("0", "8", "-3", "(1 << 34) - 6", None) or scalars.integer(p, 1)]
    for i, axis in enumerate(g.axes):
        step = 1 if i == along else p.pick(0, 1, 4, 64, 7, None)
        terms.append(
            f"{indices(g, i)}{'' if step == 1 else f' * {p.size(axis.length) if step is None else step}'}"
        )
    counter = f"({' + '.join(terms)}).astype(tw.{p.pick('int64', 'int64', 'int64', *INTEGERS)})"
    counter = counter if p.chance(0.85) else g.operand(dtype=p.dtype(INTEGERS))
    seed = p.scalar_argument(p.random.getrandbits(64) - (1 << 63)) if p.chance(0.8) else g.loose("int64")
    name = p.pick("rand", "random_bits", *["randn"] * (not g.exact))
    return f"tw.{name}({seed}, {counter})", "uint32" if name == "random_bits" else "float32"


@rule(4)
def unary(g):
    forms = ["~{}"] if g.dtype == "bool" else ["-{}", "tw.abs({})", "{} ** 2", "tw.clip({}, 1, 3)"]
    if g.dtype in INTEGERS:
        forms += ["~{}", "tw.popcount({})", "{0} << ({0} & 7)", "{0} >> ({0} & 7)", "{0} ** ({0} & 3)"]
    if g.dtype in FLOATS and g.p.chance(0.4):
        return f"tw.{g.p.pick('floor', 'ceil', 'round')}({g.operand(exact=True)})", g.dtype
    return g.p.pick(*forms).format(g.operand()), g.dtype


@rule(6)
def library_function(g):
    if g.exact:
        return None
    forms = [f"tw.{name}(tw.clip({{}}, -4, 4))" for name in ("exp", "exp", "exp2", "expm1", "sin", "cos")]
    forms += [f"tw.{name}(tw.abs({{}}) + 0.5)" for name in ("log", "log2", "sqrt", "rsqrt")]
    forms += ["tw.tanh({})", "tw.erf({})", "tw.sigmoid(tw.clip({}, -8, 8))", "(tw.abs({}) + 1) ** 0.75"]
    return g.p.pick(*forms).format(g.operand()), g.dtype


@rule(4)
def comparison(g):
    p = g.p
    if g.dtype != "bool" and p.chance(0.8):
        return None
    if p.specials and p.chance(0.4):
        return (
            f"tw.{p.pick('isnan', 'isinf', 'isfinite')}({g.operand(dtype=p.dtype(FLOATS), exact=True)})",
            "bool",
        )
    a, b = _pair(replace(g, dtype=p.dtype()), exact=True)
    return f"{a} {p.pick('<', '<=', '>', '>=', '==', '!=')} {b}", "bool"


@rule(4)
def selection(g):
    a, b = _pair(g)
    return f"tw.where({g.loose('bool')}, {a}, {b})", g.dtype


@rule(2)
def fused_multiply_add(g):
    if g.dtype not in FLOATS or g.dtype == "float64":
        return None
    return f"tw.fma({', '.join([*_pair(g, exact=True), g.loose(exact=True)])})", g.dtype


@rule(5)
def clamp(g):
    """In many spellings, and compared with what it was made from, which `ptxas` may fuse wrongly."""
    p, dtype = g.p, g.p.pick("int32", "int32", "int16", "int8", "int64")
    x = g.operand(dtype=dtype)
    bound = p.pick(lambda: number(p, dtype), lambda: str(p.pick(1, 3, 100)), lambda: g.operand(dtype=dtype))()
    steps = [(bound, p.pick(">", ">", "<")), (p.pick("0", "0", "0", "-2"), "<")]
    clamped = x
    for limit, side in steps[:: p.pick(1, 1, -1)]:
        forms = [
            f"tw.where({clamped} {side}{p.pick('', '=')} {limit}, {limit}, {clamped})",
            f"tw.where({limit} {side}{p.pick('', '=')} {clamped}, {clamped}, {limit})",
            f"tw.{'minimum' if side == '>' else 'maximum'}({clamped}, {limit})",
        ]
        sign = f"({clamped} >> {8 * dtypes.itemsize(dtype) - 1})"
        clamped = p.assign(p.pick(*forms, *[f"{clamped} & ~{sign}"] * (limit == "0" and side == "<")))
    test = f"{clamped} {p.pick('==', '!=', '==', '!=', '<', '>=')} {p.pick(bound, bound, x, '0')}"
    return (test, "bool") if p.chance(0.3) else (f"tw.where({test}, {clamped} + 7, {clamped})", dtype)


@rule(6)
def cast(g):
    source = g.p.pick(*dtypes.ALL)
    return g.operand(dtype=source), source


@rule(1)
def bitcast(g):
    source = g.p.dtype(INTEGERS + FLOATS)
    target = g.p.pick(*(dtype for dtype in INTEGERS if dtypes.itemsize(dtype) == dtypes.itemsize(source)))
    return f"{views.fresh(g.p, g.axes, source)[0]}.view(tw.{target})", target


def fold(g, axes, axis, keepdims=False):
    """A reduction of a new operand with those axes."""
    p, arguments = g.p, f"{axis}{', keepdims=True' * keepdims}"
    kinds = ["sum", "sum", "sum", "max", "min", "prod", "any", "all"] + ["argmax", "argmin"] * (
        type(axis) is not tuple
    )
    kind = p.pick(*kinds, *["mean", "var", "exp", "exp", "exp"] * (not g.exact))
    if kind == "exp":
        return f"tw.exp(tw.clip({g.operand(axes)}, -2, 2)).sum({arguments})", dtypes.summed(g.dtype)
    if kind == "prod":
        return f"{factors(g, axes)}.prod({arguments})", dtypes.summed(g.dtype)
    if kind in ("any", "all", "argmax", "argmin"):
        x = g.operand(axes, p.dtype(), exact=True)
        rare = {"any": f"({x} == 3)", "all": f"({x} != 3)"}
        return f"{rare.get(kind, x)}.{kind}({arguments})", "bool" if kind in rare else "int64"
    return f"{g.operand(axes)}.{kind}({arguments})", g.dtype if kind in ("max", "min") else dtypes.summed(
        g.dtype
    )


def factors(g, axes):
    """Numbers whose product neither vanishes nor depends on the order."""
    if g.dtype in INTEGERS:
        return f"({g.operand(axes)} | 1)"
    return f"tw.where({g.operand(axes, 'bool')}, -1, 1).astype(tw.{g.dtype})"


@rule(6)
def reduction(g):
    p = g.p
    if g.room < 2 or len(g.axes) > 3:
        return None
    i = p.random.randint(0, len(g.axes))
    return fold(g, (*g.axes[:i], fixed(p.width(g.room)), *g.axes[i:]), p.pick(i, i - len(g.axes) - 1))


@rule(6)
def reduction_spread_back(g):
    """Over the goal's own axes, which may be ragged."""
    p, i = g.p, g.position()
    axis = p.pick(i, i, i, None, tuple(sorted({i, g.position()})))
    text, dtype = fold(g, g.axes, axis, keepdims=True)
    if p.chance(0.3):
        return f"tw.broadcast_to({text}, {shape_of(g.axes)})", dtype
    return f"{g.operand(dtype=dtype)} {'^' if dtype == 'bool' else p.pick('+', '-')} {text}", dtype


@rule(3)
def scan(g):
    if g.p.chance(0.25):
        return f"{factors(g, g.axes)}.cumprod({g.position()})", dtypes.summed(g.dtype)
    if g.p.chance(0.2):
        return f"{g.operand()}.cumsum().reshape{shape_of(g.axes)}", dtypes.summed(g.dtype)
    return f"{g.operand()}.cumsum({g.position()})", dtypes.summed(g.dtype)


@rule(1)
def running_extreme(g):
    kind, reverse = g.p.pick("cummax", "cummin"), g.p.chance(0.4)
    return f"{g.operand(exact=True)}.{kind}({g.position()}, reverse={reverse})", g.dtype


# None of these commutes. Each is exact, so that the order of the steps changes nothing.
_AFFINE = "lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1])"
_LAST_CHOSEN = "lambda a, b: (a[0] | b[0], tw.where(b[0], b[1], a[1]))"


@rule(4)
def authors_function(g):
    p, i = g.p, g.position()
    if p.chance(0.5):
        dtype = p.dtype(INTEGERS)
        function, parts = _AFFINE, f"({g.operand(dtype=dtype)} | 1, {g.loose(dtype)})"
    else:
        dtype = g.dtype
        function, parts = _LAST_CHOSEN, f"({g.operand(dtype='uint8')} % 8 == 0, {g.operand(exact=True)})"
    if p.chance(0.6):
        return f"tw.scan({function}, {parts}, {i}, reverse={p.chance(0.5)})[1]", dtype
    folded = f"tw.reduce({function}, {parts}, {i}, keepdims=True)[1]"
    return f"tw.broadcast_to({folded}, {shape_of(g.axes)})", dtype


@rule(3)
def shift(g):
    p, i = g.p, g.position()
    x, n = g.operand(), g.axes[i].capacity
    if n == 1 or p.chance(0.3):
        return f"tw.flip({x}, {p.pick(i, None)})", g.dtype
    by = p.pick(1, p.random.randrange(1, n)) if g.axes[i].is_fixed else p.pick(1, -1)
    return f"tw.concatenate([{x}{key_at(i, f'{by}:')}, {x}{key_at(i, f':{by}')}], {i})", g.dtype


@rule(2.5)
def sorting(g):
    p, i = g.p, g.position()
    if g.room < 2:
        return None
    if g.axes[i].is_fixed and p.chance(0.6):
        k, part = g.axes[i].length, p.pick(0, 1)
        x = g.operand(g.replaced(i, fixed(p.random.randint(k, k * min(g.room, 8)))), exact=True)
        return f"tw.topk({x}, {k}, {i}, largest={p.chance(0.7)})[{part}]", (g.dtype, "int64")[part]
    arguments = f"({g.operand(exact=True)}, {i}, descending={p.chance(0.5)})"
    return p.pick(
        lambda: (f"tw.sort{arguments}", g.dtype),
        lambda: (f"tw.argsort{arguments}", "int64"),
        lambda: (f"tw.take_along_axis({g.operand()}, tw.argsort{arguments}, {i})", g.dtype),
    )()


@rule(3)
def transposition(g):
    order = g.p.random.sample(range(len(g.axes)), len(g.axes))
    if order == sorted(order):
        return None
    x = g.operand(tuple(g.axes[order.index(i)] for i in range(len(order))))
    return (f"{x}.T" if order == sorted(order)[::-1] else f"{x}.transpose{listed(order)}"), g.dtype


@rule(4)
def part(g):
    p, i = g.p, g.position()
    n = g.axes[i].length
    if not g.axes[i].is_fixed or g.room < 2:
        return g.operand() + key_at(i, "::-1"), g.dtype
    if len(g.axes) < 4 and p.chance(0.3):
        index = p.pick(0, -1, f"{scalars.integer(p, 1)} % 2")
        return g.operand(g.replaced(i, fixed(2), g.axes[i])) + key_at(i, index), g.dtype
    item = p.pick(f":{n}", f"{n}:", "::2", "1::2", "::-2", f"{n // 2}:{n // 2 + n}", None)
    if item is None:
        start = p.assign(f"{scalars.integer(p, 1)} % {n + 1}", "i")
        item = f"{start}:{start} + {n}"
    return g.operand(g.replaced(i, fixed(2 * n))) + key_at(i, item), g.dtype


@rule(3)
def reshaping(g):
    p, i = g.p, g.fixed_position()
    if i is None:
        return None
    n = g.axes[i].length
    if i + 1 < len(g.axes) and g.axes[i + 1].is_fixed and p.chance(0.5):
        axes = (*g.axes[:i], fixed(n * g.axes[i + 1].length), *g.axes[i + 2 :])
    elif len(g.axes) < 4:
        inner = p.pick(*(d for d in range(1, n + 1) if n % d == 0))
        axes = g.replaced(i, fixed(n // inner), fixed(inner))
    else:
        return None
    return f"{g.operand(axes)}.reshape{shape_of(g.axes)}", g.dtype


@rule(3)
def joining(g):
    p, i = g.p, g.fixed_position(2)
    if i is None:
        if g.room < 2 or len(g.axes) < 2:
            return None
        i, kind = g.position(), p.pick("sum", "max")
        joined = f"tw.concatenate([{g.operand()}, {g.operand()}], {i}).{kind}({i}, keepdims=True)"
        return f"tw.broadcast_to({joined}, {shape_of(g.axes)})", dtypes.summed(
            g.dtype
        ) if kind == "sum" else g.dtype
    n = g.axes[i].length
    if n <= 3 and len(g.axes) > 1:
        return f"tw.stack([{', '.join(g.operand(g.replaced(i)) for _ in range(n))}], {i})", g.dtype
    first = p.pick(n // 2, p.random.randrange(1, n))
    parts = [g.operand(g.replaced(i, fixed(length))) for length in (first, n - first)]
    return f"tw.concatenate([{', '.join(parts)}], {i})", g.dtype


@rule(4)
def gather(g):
    p, length = g.p, g.p.pick(1, 5, 16, 37)
    first = g.position()
    last = p.random.randint(first + 1, len(g.axes))
    index = (
        f"{g.operand(g.axes[first:last], p.dtype(dtypes.SIGNED))} % {length}{p.pick('', '', f' - {length}')}"
    )
    axes = (*g.axes[:first], fixed(length), *g.axes[last:])
    if elements(axes) <= MOST_ELEMENTS and p.chance(0.4):
        return g.operand(axes) + key_at(first, index), g.dtype
    keys = [index if i == first else axis.index for i, axis in enumerate(axes)]
    return f"{p.tensor([axis.length for axis in axes], g.dtype)}[{', '.join(keys)}]", g.dtype
