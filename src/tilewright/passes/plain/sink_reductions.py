"""Finishes a reduction that a loop accumulates once, after the loop.

In `acc += x.sum(0)` the threads exchange their partial sums in every step, by shuffles and often through
shared memory behind a barrier. Here the loop carries each thread's partial sums instead.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from tilewright import ir
from tilewright.ir import dtypes, scalars
from tilewright.ir.ops import ELEMENTWISE
from tilewright.passes.analysis.resources import choose_warps
from tilewright.passes.layout.cluster_tiles import spread_of
from tilewright.passes.layout.queries import index_tiles, layout_for
from tilewright.passes.layout.register_layouts import Layout
from tilewright.passes.plain.partial_results import empty_part, fold_parts, reduced
from tilewright.passes.target import Chip

Users = dict[ir.Value, list[ir.Op]]

_KINDS = {"add": "add", "sub": "add", "min": "min", "max": "max"}  # the fold that each update continues
_MOST_ADDED_WORDS = 16  # registers that a thread may spend on a tile that it cannot fold by itself
_ZERO = ir.Const(0, dtypes.int32)
_HAVE_INFINITY = (dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64)


@dataclass(frozen=True)
class _Term:
    """What an update takes in: reductions of one tile, and then reshapes, casts and factors."""

    reduces: list[ir.Op]
    after: list[ir.Op]
    factors: dict[ir.Op, ir.Value]  # each `mul` or `div` of a sum, and its other operand

    @property
    def tile(self) -> ir.Value:
        return self.reduces[0].operands[0]

    @property
    def form(self) -> list[object]:
        return [self.tile.type, *((op.name, op.result.type) for op in (*self.reduces, *self.after))]


@dataclass
class _Accumulator:
    """A carried value through all the branches and inner loops that hand it on, and its updates."""

    values: set[ir.Value] = field(default_factory=set)
    uses: Counter[ir.Value] = field(default_factory=Counter)
    updates: dict[ir.Op, _Term] = field(default_factory=dict)
    decays: dict[ir.Op, ir.Value] = field(default_factory=dict)  # as `_Term.factors`, of the sum so far
    # For each axis of the tile: what a thread holds of it outside the threads' digit, that digit, and inside.
    digits: list[tuple[int, int, int]] = field(default_factory=list)

    @property
    def first(self) -> _Term:
        return next(iter(self.updates.values()))

    @property
    def kind(self) -> str:
        return str(self.first.reduces[0].attrs["kind"])

    @property
    def type(self) -> ir.Type:
        """Of the partial results. Integers are cast first, so that none is wider than it must be."""
        dtype = self.first.tile.dtype
        dtype = dtype if dtype.is_float else next(iter(self.updates)).result.dtype
        return ir.tile_type(dtype, tuple(threads for _, threads, _ in self.digits))


def sink_reductions(kernel: ir.Kernel, chip: Chip) -> ir.Kernel:
    """Beside a dot, only what takes no more registers and no layout from it, such as an operand's norm."""
    sunk: dict[ir.Value, _Accumulator] = {}
    for grid in (op for op in kernel.body.walk() if op.name == "parallel"):
        names = {op.name for op in grid.walk()}
        if "reduce" not in names or names & {"bit_dot", "bit_planes"}:
            continue
        spread, users = spread_of(grid, kernel.options, chip), ir.users_of(kernel.body)
        warps = spread * (kernel.options.warps or choose_warps(grid, chip.tensor_cores, spread))
        room, taken = 0 if "dot" in names else _MOST_ADDED_WORDS, set[ir.Value]()
        with_dots = _meeting_dots(grid)
        for loop in filter(_may_repeat, grid.walk()):  # outer ones first
            for result, (_, last), arg in ir.carried(loop):
                if arg is None or arg in taken or not (found := _accumulator(arg, last, users)):
                    continue
                if any(term.tile in with_dots for term in found.updates.values()):
                    continue
                layout = _likely_layout(found.first.tile, grid, warps)
                if _is_costly(found.first, layout) and (added := _share_out(found, layout)) <= room:
                    sunk[result], room, taken = found, room - added, taken | found.values
    return _Sinker(sunk).run(kernel) if sunk else kernel


def _meeting_dots(grid: ir.Op) -> set[ir.Value]:
    """The matrices that take their layout from a dot. A loaded operand is read again in any layout."""

    def matrices(values: Iterable[ir.Value]) -> set[ir.Value]:
        return {x for x in values if x.is_tile and sum(size > 1 for size in x.shape) > 1}

    def is_loaded(x: ir.Value) -> bool:
        return is_loaded(op.operands[0]) if (op := x.made_by("transpose")) else bool(x.made_by("load"))

    dots = [op for op in grid.walk() if op.name == "dot"]
    found = {x for op in dots for x in matrices([*op.operands, op.result]) if not is_loaded(x)}
    meetings = [
        matrices([*op.operands, *op.results]) for op in grid.walk() if not op.blocks and op not in dots
    ]
    meetings += [
        matrices([x, *flows, arg or x]) for op in grid.walk() if op.blocks for x, flows, arg in ir.carried(op)
    ]
    while joining := [x for x in meetings if x & found and x - found]:
        found.update(*joining)
    return found


def _may_repeat(op: ir.Op) -> bool:
    """Whether it is a loop, and not one over the rest that whole tiles leave, from `K // 64 * 64` to `K`."""
    if op.name != "for":
        return op.name == "while"
    start, stop, step = op.operands[:3]
    whole = start.made_by("mul")
    count = whole.operands[0].made_by("floordiv") if whole and whole.operands[1] == step else None
    return not (count and count.operands == [stop, step])


def _accumulator(arg: ir.Value, last: ir.Value, users: Users) -> _Accumulator | None:
    """If only updates of one form lead from a loop's argument to what it yields, and nothing else looks."""
    found, unseen, following = _Accumulator({arg}), [last], _following(arg, users)
    while unseen:
        found.uses[value := unseen.pop()] += 1
        if value in found.values:
            continue
        found.values.add(value)
        if (op := value.op) is None:
            return None
        if op.blocks:
            _, flows, inner_arg = next(slot for slot in ir.carried(op) if slot[0] is value)
            found.values.update(filter(None, [inner_arg]))
            unseen += flows
        elif update := _update(op, users):
            unseen.append(update[0])
            found.updates[op] = update[1]
        elif scaled := _scaled(value, following.__contains__):
            unseen.append(scaled[0])
            found.decays[op] = scaled[1]
        else:
            return None
    if not found.updates or any(term.form != found.first.form for term in found.updates.values()):
        return None
    if found.decays and found.first.reduces[-1].result.type.size != arg.type.size:
        return None  # elements that share a sum may start and decay differently
    is_one_kind = len({_KINDS.get(op.name, "add") for op in (*found.updates, *found.decays)}) == 1
    is_private = all(len(users[x]) == found.uses[x] and x.type == arg.type for x in found.values)
    return found if is_one_kind and is_private else None


def _following(value: ir.Value, users: Users) -> set[ir.Value]:
    """The values that it may be handed on as, by arithmetic and through branches and loops."""
    found, unseen = set(), [value]
    while unseen:
        if (value := unseen.pop()) not in found:
            found.add(value)
            for op in users[value]:
                slots = ir.carried(op) if op.blocks else [(x, [value], None) for x in op.results]
                unseen += [x for result, flows, arg in slots if value in flows for x in (result, arg) if x]
    return found


def _scaled(x: ir.Value, is_sum: Callable[[ir.Value], bool]) -> tuple[ir.Value, ir.Value] | None:
    """The float sum of which `x` is a product or a quotient, and the other operand."""
    if (op := x.made_by("mul", "div")) and x.dtype.is_float:
        for total, factor in [op.operands] if op.name == "div" else [op.operands, op.operands[::-1]]:
            if total.type == x.type and is_sum(total):
                return total, factor
    return None


def _update(op: ir.Op, users: Users) -> tuple[ir.Value, _Term] | None:
    """The earlier value of the accumulator, and what `op` folds into it."""
    if op.name in _KINDS:
        for earlier, x in [op.operands] if op.name == "sub" else [op.operands, op.operands[::-1]]:
            if term := _term(x, _KINDS[op.name], users):
                return earlier, term
    return None


def _term(x: ir.Value, kind: str, users: Users) -> _Term | None:
    if len(users[x]) > 1:
        return None
    if (op := x.made_by("reshape", "cast")) and (term := _term(op.operands[0], kind, users)):
        is_exact = op.name == "reshape" or _commutes(op.operands[0].dtype, x.dtype, kind)
        return replace(term, after=[*term.after, op]) if is_exact else None
    if kind == "add" and (scaled := _scaled(x, lambda y: _term(y, kind, users) is not None)):
        term = _term(scaled[0], kind, users)
        return term and replace(term, factors=term.factors | {x.definition: scaled[1]})
    reduces: list[ir.Op] = []
    while (op := x.made_by("reduce")) and op.attrs["kind"] == kind and len(users[x]) == 1:
        reduces.insert(0, op)
        x = op.operands[0]
    return _Term(reduces, [], {}) if reduces else None


def _commutes(old: ir.DType, new: ir.DType, kind: str) -> bool:
    """Whether a cast gives the same before a fold as after it."""
    if old.is_float or new.is_float:
        return kind != "add" and old in _HAVE_INFINITY and new in _HAVE_INFINITY
    if dtypes.bool_ in (old, new):
        return False
    if kind == "add":
        return new.itemsize <= old.itemsize  # both wrap
    return ir.Facts.of_type(old).fits(new)


def _likely_layout(tile: ir.Value, grid: ir.Op, warps: int) -> Layout:
    """The one that inference will choose. If it takes another, the result is as right, only slower."""
    meetings = [
        {x for x in (*op.operands, *op.results, *index_tiles(op)) if x.is_tile and x.shape == tile.shape}
        for op in grid.walk()
        if op.name in ELEMENTWISE or op.name in ("mask", "load", "atomic")
    ]
    family = {tile}
    while joining := [x for x in meetings if x & family and x - family]:
        family.update(*joining)
    accesses = (op for op in grid.walk() if op.name in ("load", "store", "atomic"))
    return layout_for([op for op in accesses if family & {*op.results, *op.operands}], tile.shape, warps)


def _is_costly(term: _Term, layout: Layout) -> bool:
    """Whether threads would exchange partial results."""
    return any(mode.axis == op.attrs["axis"] for op in term.reduces for mode in layout.threads)


def _share_out(found: _Accumulator, layout: Layout) -> int:
    """Sets the accumulator's digits, and gives the registers that this adds."""
    shape, axes = found.first.tile.shape, [op.attrs["axis"] for op in found.first.reduces]
    found.digits = [(1, size, 1) for size in shape]
    if any(layout.covered(axis) != size for axis, size in enumerate(shape)):
        # A reshape would move elements between threads, so the whole tile is carried.
        added = layout.count - layout.project(found.first.reduces[-1].result.shape).count
        return added * max(found.type.dtype.itemsize // 4, 1)
    for axis in axes:
        threads = [mode for mode in layout.threads if mode.axis == axis]
        inside, count = min((x.stride for x in threads), default=1), math.prod(x.size for x in threads)
        found.digits[axis] = shape[axis] // (count * inside), count, inside
    return 0


class _Sinker(ir.Rewriter):
    def __init__(self, sunk: dict[ir.Value, _Accumulator]) -> None:
        """`sunk` has the accumulator behind each result of an outermost loop."""
        super().__init__()
        self._sunk = sunk
        self._owners = {x: found for found in sunk.values() for x in found.values}

    def _type(self, x: ir.Value) -> ir.Type:
        found = self._owners.get(x) or self._sunk.get(x)
        return found.type if found else x.type

    def copy_arguments(self, owner: ir.Op, block: ir.Block) -> list[ir.Value]:
        args = super().copy_arguments(owner, block)
        for old, new in zip(block.args, args, strict=True):
            if old in self._owners:
                new.type = self._type(old)
                new.facts = ir.Facts.of_type(new.dtype)
        return args

    def visit(self, op: ir.Op) -> None:
        if op.blocks and any(x in self._owners or x in self._sunk for x in op.results):
            self._region(op)
        elif op.results and (found := self._owners.get(op.results[0])):
            earlier = next(self[x] for x in op.operands if x in found.values)
            if op in found.decays:
                x = self._times(found, earlier, op, found.decays[op])
            else:
                x = self.b.apply(op.name, earlier, self._own_part(found, found.updates[op]))
            self.bind(op.results, [x])
        else:
            self.copy(op)

    def _region(self, op: ir.Op) -> None:
        b, operands = self.b, self.all(op.operands)
        slots = [(i - len(op.results), self._sunk[x]) for i, x in enumerate(op.results) if x in self._sunk]
        firsts = [operands[i] for i, _ in slots]
        for i, found in slots:
            first = op.operands[i]
            if found.decays:  # the first value decays too, so one of the partial sums starts from it
                operands[i] = self._one_holding(found, self._as_reduced(found, first, first.shape))
            else:
                empty = empty_part(found.kind, found.type.dtype, self[first])
                operands[i] = b.broadcast(empty, found.type.shape)
        blocks = [self.copy_block(op, block) for block in op.blocks]
        b.location = op.location
        results = list(
            b.add(op.name, operands, list(map(self._type, op.results)), blocks, **op.attrs).results
        )
        for (i, found), first in zip(slots, firsts, strict=True):
            total = self._finished(found, results[i], first)
            results[i] = total if found.decays else b.apply(found.kind, first, total)
        self.bind(op.results, results)

    def _as_reduced(self, found: _Accumulator, x: ir.Value, shape: ir.Shape) -> ir.Value:
        """An operand that broadcasts to a reshaped reduction of `shape`, with the partial results' axes."""
        if x.is_scalar:
            return self[x]
        if x.type.size == 1:
            return self.b.reshape(self[x], (1,) * len(found.type.shape))
        return self.b.reshape(self.b.broadcast(self[x], shape), found.first.reduces[-1].result.shape)

    def _one_holding(self, found: _Accumulator, x: ir.Value) -> ir.Value:
        """Partial sums that add up to `x`."""
        b, zeros = self.b, self.b.broadcast(ir.Const(-0.0, x.dtype), found.type.shape)
        for op in found.first.reduces:
            x = b.apply("select", b.apply("eq", b.iota(zeros.shape, op.attrs["axis"]), 0), x, zeros)
        return x

    def _times(self, found: _Accumulator, x: ir.Value, op: ir.Op, factor: ir.Value) -> ir.Value:
        """Partial sums of both signs would make NaN of an infinite product, so they are then folded first."""
        b, factor = self.b, self._as_reduced(found, factor, op.result.shape)
        size = ir.Const(math.inf if op.name == "mul" else 0.0, factor.dtype)
        is_infinite = b.cast(b.apply("eq", b.apply("abs", factor), size), dtypes.int32)
        for axis in range(len(factor.shape)):
            is_infinite = reduced(b, is_infinite, "max", axis)
        is_infinite = b.apply("gt", b.emit("reshape", [is_infinite], ir.tile_type(dtypes.int32)), _ZERO)
        if ir.is_const(is_infinite, False):
            return b.apply(op.name, x, factor)
        with b.block() as folded:
            total = x
            for reduce in found.first.reduces:
                total = reduced(b, total, "add", reduce.attrs["axis"])
            folded.yields = [self._one_holding(found, b.apply(op.name, total, factor))]
        with b.block() as apart:
            apart.yields = [b.apply(op.name, x, factor)]
        return b.add("if", [is_infinite], [x.type], [folded, apart]).result

    def _own_part(self, found: _Accumulator, term: _Term) -> ir.Value:
        """The tile, folded as far as each thread can by itself."""
        b, x = self.b, self[term.tile]
        limits = {op.attrs["axis"]: self[op.operands[1]] for op in reversed(term.reduces)}
        extents = [limits.get(axis, size) for axis, size in enumerate(x.shape)]
        identity = ir.Const(scalars.identity(found.kind, x.dtype), x.dtype)
        x = b.emit("mask", [x, identity, *extents], x.type)
        digits = [(size, i != 1) for three in found.digits for i, size in enumerate(three) if size > 1]
        x = b.reshape(b.cast(x, found.type.dtype), tuple(size for size, _ in digits))
        for axis, (_, is_own) in enumerate(digits):
            x = reduced(b, x, found.kind, axis) if is_own else x
        x = b.reshape(x, found.type.shape)
        for op, factor in term.factors.items():
            x = self._times(found, x, op, factor)
        return x

    def _finished(self, found: _Accumulator, x: ir.Value, first: ir.Value) -> ir.Value:
        b = self.b
        for op in found.first.reduces:
            b.location = op.location
            x = fold_parts(b, x, found.kind, first, op.attrs["axis"])
        for op in found.first.after:
            if op.name == "reshape":
                x = b.reshape(x, op.result.shape)
            elif x.dtype.is_float:
                x = b.emit("cast", [x], op.result.type)
        return x
