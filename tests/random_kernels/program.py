"""A kernel while it is being written: its lines, what is in scope, and its arguments."""

import math
import random
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from random_kernels import dtypes, memory

MOST_ELEMENTS = 4096  # in a tile, products aside, so that registers and shared memory suffice
WIDTHS = [1, 2, 3, 4, 5, 8, 8, 12, 16, 16, 24, 32, 32, 48, 64, 64, 96, 100, 128, 176, 256, 512, 1024]
_USUAL_DTYPES = ["float32"] * 8 + ["float16", "bfloat16", "int32"] * 3 + dtypes.ALL


@dataclass(frozen=True)
class Axis:
    """`index` selects it from a tensor's axis of `length`, and `text` stands for it in a shape."""

    index: str
    text: str
    length: int
    capacity: int
    size: str | None = None  # the variable that holds `length`, for a span

    @property
    def is_fixed(self):
        return self.index == ":"


def fixed(length):
    return Axis(":", str(length), length, length)


def elements(axes):
    return math.prod(axis.capacity for axis in axes)


def listed(texts):
    texts = list(map(str, texts))
    return f"({', '.join(texts)}{',' * (len(texts) == 1)})"


def shape_of(axes):
    return listed(axis.text for axis in axes)


@dataclass(frozen=True)
class Variable:
    """A tile or a view. An `exact` one is unlikely to depend on rounding, so it can be compared or sorted."""

    text: str
    axes: tuple
    dtype: str
    exact: bool


@dataclass(frozen=True)
class Source:
    """A tensor that nothing writes any more."""

    name: str
    shape: tuple
    dtype: str
    exact: bool


class Program:
    def __init__(self, seed, attempt):
        self.random = random.Random(f"{seed}/{attempt}")
        self.generator = np.random.default_rng([seed, attempt])
        self.textbook = self.chance(0.12)  # a common kernel on common layouts
        self.tidy = self.textbook or self.chance(0.3)
        self.specials = self.chance(0.15)
        self.arguments, self.buffers, self.sources = {}, [], []
        self.variables, self.scalars, self.points = [], [], []  # points are axes that an integer indexes
        self.loop_depth = 0
        self.options = {}  # for `tw.jit`
        self.preamble, self._lines, self._indent = [], [], 1
        self._sizes, self._counts = {}, Counter()

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return self.random.choice(choices)

    def weighted(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def dtype(self, among=dtypes.ALL):
        return self.random.choice([dtype for dtype in _USUAL_DTYPES if dtype in among])

    def width(self, most):
        return self.random.choice([width for width in WIDTHS if width <= max(most, 1)])

    def name(self, prefix):
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix]}"

    def line(self, text):
        self._lines.append("    " * self._indent + text)

    def assign(self, text, prefix="v"):
        name = self.name(prefix)
        self.line(f"{name} = {text}")
        return name

    @contextmanager
    def block(self, head, is_loop=False):
        self.line(head + ":")
        outer = self.variables[:], self.scalars[:], self.points[:], self.loop_depth
        self._indent += 1
        self.loop_depth += is_loop
        yield
        self._indent -= 1
        self.variables, self.scalars, self.points, self.loop_depth = outer

    def scalar_argument(self, value):
        name = self.name("s")
        self.arguments[name] = value
        return name

    def size(self, length):
        name = self.name("N")
        self._sizes[name] = length
        return name

    def span(self, capacity, most_tiles=3, length=None):
        """A new span's axis. Lengths favour the edges: none, one, whole tiles, and one more or less."""
        if length is None:
            whole, ragged = (
                capacity * self.random.randint(1, most_tiles),
                self.random.randint(1, capacity * most_tiles),
            )
            choices = {0: 0.25, 1: 0.6, whole: 2, max(whole - 1, 1): 1, whole - capacity + 1: 1}
            length = self.weighted(choices | {ragged: 4, -(-ragged // 8) * 8: 2})
        name = self.name("m")
        return Axis(name, name, length, capacity, self.size(length))

    def tensor(self, shape, dtype, data=None, written=False):
        """A new argument. One that is written starts as poison, unless it is given data."""
        offset, strides, length = memory.lay_out(
            self.random, shape, dtype, self.tidy, data is None and not written
        )
        fill = memory.UNWRITTEN if written else 1 if dtype == "bool" else memory.UNREADABLE
        flat = np.full(length * dtypes.itemsize(dtype), fill, np.uint8).view(dtypes.NUMPY[dtype])
        tensor = memory.Tensor(len(self.buffers), dtype, offset, tuple(shape), strides)
        if data is not None or not written:
            tensor.of(flat)[...] = self.numbers(shape, dtype) if data is None else data
        self.buffers.append(flat)
        return self.tensor_argument(tensor, written)

    def tensor_argument(self, tensor, written):
        name = self.name("out" if written else "x")
        self.arguments[name] = tensor
        return name

    def numbers(self, shape, dtype):
        return memory.numbers(self.generator, shape, dtype, self.specials)

    def finish(self):
        """The source. A size comes from a tensor that has it, or else is an argument."""
        head, tensors = [], {n: x for n, x in self.arguments.items() if isinstance(x, memory.Tensor)}
        for size, length in self._sizes.items():
            owners = [f"{n}.shape[{x.shape.index(length)}]" for n, x in tensors.items() if length in x.shape]
            if owners and self.chance(0.9):
                head.append(f"{size} = {self.pick(*owners)}")
            else:
                self.arguments[size] = length
        lines = [f"def kernel({', '.join(self.arguments)}):", *(f"    {x}" for x in head + self.preamble)]
        options = ", ".join(f"{name}={value}" for name, value in self.options.items())
        decorator = f"@tw.jit({options})" if options else "@tw.jit"
        return "\n".join(["import tilewright as tw", "", "", decorator, *lines, *self._lines, ""])
