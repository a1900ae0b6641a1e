"""What each `parallel` loop does, as a function of the sizes that `tw.auto` leaves open.

It is read from a probe: a build in which each such size has a large prime factor of its own, so that any
axis of any tile shows which sizes it follows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright import ir
from tilewright.ir.auto import PROBE_UNIT, USUAL_SIZE
from tilewright.ir.ops import ELEMENTWISE, FLOAT_UNARY, MOVES
from tilewright.passes.analysis import tma
from tilewright.passes.analysis.accumulation import Accumulation, accumulation
from tilewright.passes.layout import vectors
from tilewright.passes.plain.outline import outline
from tilewright.passes.plain.simplify import simplify
from tilewright.passes.remarks import Miss

LINE = 128  # bytes of a cache line
_TYPICAL_LENGTH = 1024  # of a loop whose bounds come from memory
_SLOW = FLOAT_UNARY | {"div", "pow", "native"}
_SLOW_WEIGHT = 8
_MISALIGNED = tma.UNALIGNED_TENSOR, tma.UNALIGNED_ROWS
_FREE = MOVES | {"view", "broadcast", "iota", "if", "for", "while"}


class Dim(NamedTuple):
    """The length of a tile's axis: `factor` times some open sizes, which go by their numbers."""

    factor: float
    sizes: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Loop:
    """An axis of the grid, or a loop inside it."""

    length: int  # the number of the measure that holds it, in elements
    step: Dim
    is_uneven: bool = False  # its length differs between tiles, and the measure is that of the middle one


@dataclass(frozen=True, eq=False)
class Access:
    shape: tuple[Dim, ...]
    itemsize: int
    loops: tuple[Loop, ...]  # those inside the grid that repeat it, outermost first
    moves_with: frozenset[Loop]  # the grid's axes and the loops that its address follows
    unit_axis: int | None  # the contiguous one
    alignment: int  # the number of the measure that holds the bytes on which its rows start
    is_store: bool
    suits_tma: bool
    feeds_dot: bool
    tensor: ir.Value
    is_narrow: bool  # its rows do not start on 16 bytes, or it walks none


@dataclass(frozen=True, eq=False)
class Dot:
    op: ir.Op
    m: Dim
    n: Dim
    k: Dim
    loops: tuple[Loop, ...]
    held: tuple[tuple[tuple[Dim, ...], int], ...]  # the shape and itemsize of each tile in registers after it

    @property
    def itemsize(self) -> int:
        return self.op.operands[0].dtype.itemsize


@dataclass(frozen=True, eq=False)
class Arithmetic:
    shape: tuple[Dim, ...]
    loops: tuple[Loop, ...]
    weight: int  # instructions for each element
    reduced: Dim | None  # the axis that it folds


@dataclass(eq=False)
class Workload:
    op: ir.Op  # the `parallel` loop of the probe
    options: ir.Options  # the author's
    dims: dict[int, Dim]  # for each length that an axis has in the probe
    sizes: list[int] = field(default_factory=list)  # the open sizes that this loop chooses
    grid: list[Loop] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    accesses: list[Access] = field(default_factory=list)
    dots: list[Dot] = field(default_factory=list)
    arithmetic: list[Arithmetic] = field(default_factory=list)
    measures: list[ir.Value] = field(default_factory=list)  # all that the choice needs to know of a call
    accumulation: Accumulation | None = None  # the loop that blocks can share, if there is one
    shared_loop: Loop | None = None  # the same
    is_alone: bool = True  # it is the kernel's only loop, so it may choose the kernel's options

    def shape(self, value: ir.Value) -> tuple[Dim, ...]:
        return tuple(self.dims[n] for n in value.shape)


def workloads(probe: ir.Kernel) -> tuple[list[Workload], ir.Block]:
    """Those of the loops that have open sizes, and the host arithmetic that their measures need."""
    assert probe.auto
    dims, measures = _Dims(list(probe.auto.sizes.values())), _Measures()
    grids = [op for op in outline(simplify(probe)).body.walk() if op.name in ("parallel", "launch")]
    found, taken = [], set[int]()
    copies: dict[object, list[ir.Op]] = {}  # a loop over a list of tensors leaves one for each
    for grid in (op for op in grids if op.name == "parallel"):
        copies.setdefault((grid.location, grid.attrs["steps"]), []).append(grid)
    for grid, *others in copies.values():
        work = Workload(grid, probe.options, dims, is_alone=len(grids) == 1)
        for sizes in zip(*(op.operands for op in (grid, *others)), strict=True) if others else ():
            measures.take_greatest(sizes, dims)
        _Reader(work, measures).read(probe)
        if others:  # they fill the chip together
            work.accumulation = work.shared_loop = None
        shapes = [work.shape(x) for x in grid.defined() if x.is_tile]
        used = [*(loop.step for loop in work.grid + work.loops), *(dim for shape in shapes for dim in shape)]
        work.sizes = sorted({size for dim in used for size in dim.sizes} - taken)
        taken.update(work.sizes)
        found += [work] if work.sizes else []
    return found, measures.b.root


class _Dims(dict[int, Dim]):
    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self._primes = {i: size // PROBE_UNIT for i, size in enumerate(sizes) if size > PROBE_UNIT}

    def __missing__(self, length: int) -> Dim:
        # A slice may be a few elements longer or shorter than a tile.
        nearby = (
            sorted(range(length - 16, length + 17), key=lambda n: abs(n - length)) if length > 4096 else []
        )
        for n in nearby:
            sizes = []
            for size, prime in self._primes.items():
                while n % prime == 0:
                    n //= prime
                    sizes.append(size)
            if sizes and (n % 8 == 0):
                return self.setdefault(length, Dim(n / PROBE_UNIT ** len(sizes), tuple(sizes)))
        return self.setdefault(length, Dim(length))


class _Measures:
    """Host values that stand for the kernel's own, with each loop's variable in the middle of its range."""

    def __init__(self) -> None:
        self.b = ir.Builder()
        self.ranges: dict[ir.Value, Sequence[ir.Value]] = {}
        self._known: dict[ir.Value, ir.Value | None] = {}

    def typical(self, value: ir.Value, dims: dict[int, Dim]) -> ir.Value | None:
        if value not in self._known:
            self._known[value] = self._typical(ir.as_value(value), dims)
        return self._known[value]

    def take_greatest(self, values: Sequence[ir.Value], dims: dict[int, Dim]) -> None:
        """Lets the first value stand for the greatest."""
        found = [x for value in values if (x := self.typical(value, dims))]
        if found and not isinstance(values[0], ir.Const):
            self._known[values[0]] = functools.reduce(functools.partial(self.b.apply, "max"), found)

    def _typical(self, value: ir.Value, dims: dict[int, Dim]) -> ir.Value | None:
        def scaled(n: int) -> int:
            factor, sizes = dims[abs(n)]
            return int(math.copysign(factor * USUAL_SIZE ** len(sizes), n)) if sizes else n

        b, op = self.b, value.made_by("param", "extent", *ELEMENTWISE - {"native"})
        if isinstance(value, ir.Const):
            return ir.Const(scaled(value.value)) if value.dtype is ir.dtypes.int64 else value
        if op and op.name == "param":
            copy = b.add("param", [], [value.type], **op.attrs).result
            copy.facts, copy.host = value.facts, True
            return copy
        if not value.is_scalar or not (sources := op.operands if op else self.ranges.get(value)):
            return None
        if len(operands := [y for x in sources if (y := self.typical(x, dims))]) < len(sources):
            return None
        if op is None:
            return b.apply("floordiv", b.apply("add", *operands), 2)
        attrs = {"capacity": scaled(op.attrs["capacity"])} if op.name == "extent" else op.attrs
        return b.emit(op.name, operands, value.type, **attrs)


class _Reader:
    def __init__(self, work: Workload, measures: _Measures) -> None:
        self._work, self._measures = work, measures
        self._users = ir.users_of(work.op.body)
        self._follows: dict[ir.Value, frozenset[Loop]] = {}
        self._loops: dict[ir.Op, Loop] = {}
        self._accessed: set[object] = set()
        self._order = {op: i for i, op in enumerate(work.op.walk())}

    def read(self, kernel: ir.Kernel) -> None:
        work, grid = self._work, self._work.op
        for start, size, step in zip(grid.body.args, grid.operands, grid.attrs["steps"], strict=True):
            work.grid.append(self._loop(start, ir.Const(0), size, ir.Const(step)))
        self._block(grid.body, ())
        is_top = grid.location in [op.location for op in kernel.body.ops if op.name == "parallel"]
        if is_top and not kernel.early and len(work.grid) == len(grid.operands):
            work.accumulation = found = accumulation(grid)
            work.shared_loop = found and self._loops[found.loop]

    def _measure(self, value: ir.Value | None) -> int:
        measures, value = self._work.measures, value or ir.Const(_TYPICAL_LENGTH)
        if isinstance(value, ir.Const) or value not in measures:
            measures.append(value)
            return len(measures) - 1
        return measures.index(value)

    def _typical(self, value: ir.Value) -> ir.Value | None:
        return self._measures.typical(value, self._work.dims)

    def _loop(self, variable: ir.Value, start: ir.Value, stop: ir.Value, step: ir.Value) -> Loop:
        b, length, dim = self._measures.b, None, Dim(1)
        first, last, stride = map(self._typical, (start, stop, step))
        if first and last:
            span = b.difference(last, first)
            length = b.apply("max", span, b.apply("neg", span))
        if isinstance(step, ir.Const):
            dim = self._work.dims[abs(step.value)]
        elif length and stride:
            length = b.ceil_div(length, b.apply("max", stride, 1))
        loop = Loop(self._measure(length), dim, is_uneven=not (start.host and stop.host))
        self._measures.ranges[variable] = start, stop
        self._follows[variable] = self._sources([start]) | {loop}
        return loop

    def _while(self, op: ir.Op) -> Loop:
        """As a `for` with `break` becomes: its step is the open size that a counter grows by."""
        steps = [
            x.value for y in op.body.ops if y.name == "add" for x in y.operands if isinstance(x, ir.Const)
        ]
        dims = [self._work.dims[abs(n)] for n in steps if isinstance(n, int)]
        loop = Loop(self._measure(None), next((x for x in dims if x.sizes), Dim(USUAL_SIZE)), True)
        self._follows |= {x: frozenset([loop]) for x in op.body.args if x.is_scalar}
        return loop

    def _sources(self, values: Sequence[ir.Value]) -> frozenset[Loop]:
        return frozenset[Loop]().union(*(self._follows.get(x, ()) for x in values))

    def _block(self, block: ir.Block, loops: tuple[Loop, ...]) -> None:
        work = self._work
        for op in block.ops:
            inner = loops
            if op.name in ("for", "while"):
                loop = (
                    self._while(op) if op.name == "while" else self._loop(op.body.args[0], *op.operands[:3])
                )
                if op.attrs.get("independent") and not loops and not loop.is_uneven:
                    work.grid.append(loop)
                else:
                    work.loops.append(loop)
                    self._loops[op], inner = loop, (*loops, loop)
            for body in op.blocks:
                self._block(body, inner)
            self._follows |= dict.fromkeys(op.results, self._sources(op.inputs()))
            if op.name in ("load", "store", "atomic") and not ir.View.of(op.operands[0]).is_shared:
                work.accesses += [self._access(op, loops)] if self._is_new(op) else []
            elif op.name == "dot":
                (m, n), (k, _) = work.shape(op.result), work.shape(op.operands[1])
                held = tuple((work.shape(x), x.dtype.itemsize) for x in self._held(op))
                work.dots.append(Dot(op, m, n, k, loops, held))
            elif op.name not in _FREE and (tiles := [x for x in (*op.operands, *op.results) if x.is_tile]):
                shape = work.shape(max(tiles, key=lambda x: x.type.size))
                weight = _SLOW_WEIGHT if op.name in _SLOW or _widens_integers(op) else 1
                reduced = shape[op.attrs["axis"]] if op.name in ("reduce", "scan", "fold") else None
                work.arithmetic.append(Arithmetic(shape, loops, weight, reduced))

    def _is_new(self, access: ir.Op) -> bool:
        """Loads of the same tile, transposed or not, share one copy."""
        view = ir.View.of(access.operands[0])
        key = access.name, view.base, view.starts, tuple(sorted(view.shape))
        is_new = bool(view.shape) and key not in self._accessed
        self._accessed.add(key)
        return is_new

    def _alignment(self, view: ir.View, unit: int | None) -> ir.Value:
        b, sizes, strides = self._measures.b, ir.sizes_of(view.base), ir.strides_of(view.base)
        walked = [base for i, (base, _) in enumerate(view.axes) if i != unit and view.shape[i] > 1]
        alignment: ir.Value = ir.Const(LINE)
        if unit is None or not (rows := [x for x in walked if x is not None and x < len(sizes)]):
            return alignment
        given = sizes[rows[-1]], strides[rows[-1]], sizes[view.axes[unit].base or 0]
        count, stride, width = (self._typical(x) or alignment for x in given)
        # One row has no stride. It counts as the first of several, so that it needs no build of its own.
        stride = b.apply("select", b.apply("gt", count, 1), stride, width)
        for nbytes in (64, 32, 16):
            is_off = b.apply("ne", b.apply("mod", stride, nbytes // view.base.dtype.itemsize), 0)
            alignment = b.apply("select", is_off, nbytes // 2, alignment)
        return alignment

    def _access(self, op: ir.Op, loops: tuple[Loop, ...]) -> Access:
        view, is_store = ir.View.of(op.operands[0]), op.name != "load"
        itemsize, unit = view.base.dtype.itemsize, tma.unit_axis(view)
        shape = self._work.shape(op.operands[0])
        # The variable of a loop that the probe takes in one step is a constant.
        sizes = {size for dim in shape for size in dim.sizes}
        spans = {x for x in (*self._work.grid, *loops) if sizes.intersection(x.step.sizes)}
        moves_with, feeds_dot = (
            self._sources(view.starts) | spans,
            not is_store and self._feeds_dot(op.result),
        )
        while feeds_dot and loops and loops[-1] not in moves_with:  # see `hoist_invariants`
            loops = loops[:-1]
        return Access(
            shape,
            itemsize,
            loops,
            moves_with,
            unit,
            self._measure(self._alignment(view, unit)),
            is_store,
            suits_tma=op.name != "atomic" and _suits_tma(view, is_store),
            feeds_dot=feeds_dot,
            tensor=view.base,
            is_narrow=unit is None or vectors.widest(view, unit, {})[1] in _MISALIGNED,
        )

    def _feeds_dot(self, value: ir.Value) -> bool:
        seen, unseen = {value}, [value]
        while unseen:
            for op in self._users[x := unseen.pop()]:
                if op.name == "dot" and x in op.operands[:2]:
                    return True
                if op.name in ELEMENTWISE | MOVES | {"mask"} and op.result not in seen:
                    seen.add(op.result)
                    unseen += [op.result] if op.result.type.size >= x.type.size else []
        return False

    def _held(self, dot: ir.Op) -> Iterator[ir.Value]:
        """Its result, a left operand that was computed, and the float tiles that outlive it."""
        yield dot.result
        if not dot.operands[0].made_by("load", "transpose"):
            yield dot.operands[0]
        here, around = self._order[dot], [op for op in self._work.op.walk() if dot in op.walk()]
        for owner in around[:-1]:
            block = next(block for block in owner.blocks if dot in block.walk())
            earlier = [
                x for op in block.ops if op not in around and self._order[op] < here for x in op.results
            ]
            for x in (x for x in (*block.args, *earlier) if x.is_tile and x.dtype.is_float):
                is_used_later = x in block.yields or any(self._order[op] > here for op in self._users[x])
                if is_used_later and not x.made_by("load", "transpose", "broadcast"):
                    yield x


def _widens_integers(op: ir.Op) -> bool:
    """Integers become floats in the slow units. Only fields of bits are shifted into a mantissa."""
    source = op.operands[0]
    is_loaded = op.name == "cast" and bool(source.made_by("load", "transpose"))
    return is_loaded and source.dtype.is_integer and op.result.dtype.is_float


def _suits_tma(view: ir.View, is_written: bool) -> bool:
    found = tma.tensor_map_spec(view, is_written=is_written)
    refusals = tma.NOT_CONTIGUOUS, tma.UNALIGNED_TENSOR, tma.UNALIGNED_ROWS, tma.UNALIGNED_START
    # A load is widened to where TMA can clip it, and gathered rows come by cp.async.
    return not isinstance(found, Miss) or not (is_written or found in refusals or len(view.starts) > 5)
