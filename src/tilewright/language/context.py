"""The state of the kernel that is being built, and what may be assumed of its arguments."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NoReturn

from tilewright import ir
from tilewright.ir.host import HostValues, interleave
from tilewright.ir.integers import round_up
from tilewright.ir.nodes import sources_first
from tilewright.ir.ops import ELEMENTWISE
from tilewright.language.auto import OpenSizes

LARGEST_CAPACITY = 1 << 20
_MAX_TRIED = 64  # iterations of loops, in each of which the host works a value out


@dataclass
class LaunchScope:
    """An open `tw.launch`. `finishers` run when it closes and all its roles are known."""

    block: ir.Block
    blocks: ir.Value
    index: ir.Value
    cluster: int
    finishers: list[Callable[[], None]] = field(default_factory=list)


class Context:
    """A builder, with the arguments that caused this build as an example of those that it must serve."""

    def __init__(self, parameters: Sequence[ir.Number], open_sizes: OpenSizes | None = None) -> None:
        self.b = ir.Builder()
        self.open_sizes = open_sizes or OpenSizes(None, parameters)
        self.example = HostValues(parameters)
        self.conditions: list[ir.Value] = []  # all hold wherever the builder now stands
        self.ranges: dict[ir.Value, tuple[ir.Value, int]] = {}  # variables of range(0, host limit, step)
        self.ceilings: dict[ir.Value, ir.Value] = {}  # host bounds on the variables of loops that go in order
        self._loops: dict[ir.Value, tuple[ir.Value, ir.Value, int]] = {}  # all whose ranges the host knows
        self.open_loops: dict[ir.Value, tuple[ir.Value, ir.Value, ir.Value]] = {}  # start, stop and step
        self.ragged: set[ir.Location | None] = set()  # see `edges.may_fall_short`
        self._entries: list[ir.Value] = []  # for each open loop, the condition that it runs at all
        self._ends: list[dict[ir.Value, ir.Value]] = [{}, {}]  # loop variables' first and last values
        self.in_parallel = False
        self.launch: LaunchScope | None = None
        self.early: ir.EarlyStart | None = None
        self.sm_count = self.parameter(0, ir.dtypes.int64, ir.Facts(1, 1024), "sm_count")

    def parameter(self, slot: int, dtype: ir.DType, facts: ir.Facts | None, name: str) -> ir.Value:
        value = self.b.add("param", [], [ir.tile_type(dtype)], slot=slot).result
        value.facts, value.name, value.host = facts or value.facts, name, True
        return ir.as_value(value)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextmanager
    def given(self, condition: ir.Value) -> Iterator[None]:
        self.conditions.append(condition)
        try:
            yield
        finally:
            self.conditions.pop()

    @contextmanager
    def counting(self, variable: ir.Value, start: ir.Value, stop: ir.Value, step: ir.Value) -> Iterator[None]:
        """Notes what is known of a loop over a range, while its body is built."""
        b = self.b
        runs = b.apply(
            "select", b.apply("gt", step, 0), b.apply("lt", start, stop), b.apply("gt", start, stop)
        )
        if isinstance(step, ir.Const) and step.value and start.host and stop.host:
            turns = b.apply(
                "floordiv", b.apply("sub", stop, b.apply("add", start, 1 if step.value > 0 else -1)), step
            )
            self._loops[variable] = start, stop, step.value
            self._ends[0][variable] = start
            self._ends[1][variable] = b.apply("add", start, b.apply("mul", turns, step))
            if ir.is_const(start, 0) and step.value > 0:
                self.ranges[variable] = stop, step.value
        self._entries.append(runs)
        self.open_loops[variable] = start, stop, step
        try:
            with self.given(runs if runs.host else ir.Const(True, ir.dtypes.bool_)):
                yield
        finally:
            self._entries.pop()
            del self.open_loops[variable]

    @property
    def is_predictable(self) -> bool:
        """Whether the arguments alone tell if the current statement runs, given that its loops do."""
        return all(condition.host for condition in self.conditions)

    def decide(self, condition: ir.Value) -> bool:
        """Specialises the kernel on a host condition, and returns it."""
        holds = bool(self.example[condition])
        if not isinstance(condition, ir.Const):
            assumed = condition if holds else self.b.apply("not", condition)
            self.b.add("require", [assumed], [], (), self.b.root, message=None)
            condition.facts = ir.Facts.exactly(holds)
        return holds

    def specialise(self, value: ir.Value) -> int:
        """Specialises the kernel on a host integer, and returns it."""
        number = int(self.example[ir.as_value(value)])
        self.decide(self.b.apply("eq", value, number))
        value.facts = ir.Facts.exactly(number)
        return number

    def steady(self, value: ir.Value) -> ir.Value:
        """`value`, as a host value if it follows from the variables of short loops and never changes.

        The kernel is specialised on the ranges of those loops.
        """
        b, variables = self.b, _unknowns(value)
        if not variables or not all(x in self._loops for x in variables):
            return value
        loops = [self._loops[x] for x in variables]
        turns = [b.apply("abs", b.ceil_div(b.difference(stop, start), step)) for start, stop, step in loops]
        if not all(self.decide(b.apply("le", count, _MAX_TRIED)) for count in turns):
            return value
        ranges = [range(self.specialise(start), self.specialise(stop), step) for start, stop, step in loops]
        if not 0 < math.prod(map(len, ranges)) <= _MAX_TRIED:
            return value
        first, *others = (
            self._on_host(value, dict(zip(variables, map(ir.Const, turn), strict=True))) or value
            for turn in itertools.product(*ranges)
        )
        return first if all(self.decide(b.apply("eq", first, x)) for x in others) else value

    def capacity(self, extent: ir.Value) -> int:
        """How many elements an axis needs to hold `extent` of them."""
        extent = ir.as_value(extent)
        if clipped := extent.made_by("extent"):
            return int(clipped.attrs["capacity"])
        if extent.host:
            return max(self.specialise(extent), 1)
        if extent.facts.high > LARGEST_CAPACITY:
            fail(
                "the length of this axis is known only while the kernel runs, and has no bound",
                hint="Walk it with tw.tiles(stop, size, start=start), or bound it with min(length, 256).",
            )
        return max(extent.facts.high, 1)

    def demand(self, condition: ir.Value, *message: str | ir.Value) -> None:
        """Makes it an error for `condition` to be false here: before launch, if that can be known."""
        condition = ir.as_value(condition)
        if ir.is_const(condition, True):
            return
        texts, values = split_message(message)
        if self.is_predictable and all(x.host for x in [condition, *values]):
            self._require(self.conditions, condition, texts, values)
            self._learn_multiple(condition)
            return
        self.b.add("check", [condition, *values], message=texts)
        self._require_at_ends(condition, texts, values)  # where most such faults show

    def insist(self, condition: ir.Value, *message: str | ir.Value, is_convex: bool) -> bool:
        """A `demand` that GPUs test outside debug mode too, unless the host does, which is what it returns.

        A convex condition holds at every step of the loops if it holds wherever each is at one of its ends.
        """
        texts, values = split_message(message)
        self._require_at_ends(condition, texts, values)
        is_settled = is_convex and self.is_predictable and self._holds_at_corners(condition)
        self.b.add("check", [condition, *values], message=texts, **{} if is_settled else {"always": True})
        return is_settled

    def _holds_at_corners(self, condition: ir.Value) -> bool:
        """It specialises on the answer. A corner counts even if an inner loop has no steps there."""
        b, (first, last), everywhere = self.b, self._ends, ir.as_value(True)
        ends = [[(x, first[x]), (x, last[x])] for x in _unknowns(condition) if x in first]
        for corner in itertools.product(*ends):
            if (there := self._on_host(condition, dict(corner))) is None:
                return False
            everywhere = b.apply("and", everywhere, there)
        for reached in self.conditions:
            everywhere = b.apply("or", b.apply("not", reached), everywhere)
        return self.decide(everywhere)

    def _require_at_ends(self, condition: ir.Value, texts: Sequence[str], values: Sequence[ir.Value]) -> None:
        """Has the host try the loops' first and last steps, if it can."""
        guards = [*self.conditions, *self._entries]
        for ends in self._ends:
            known: dict[ir.Value, ir.Value | None] = dict(ends)
            there = [y for x in [*guards, condition, *values] if (y := self._on_host(x, known)) is not None]
            if len(there) == len(guards) + 1 + len(values):
                self._require(there[: len(guards)], there[len(guards)], texts, there[len(guards) + 1 :])

    def _learn_multiple(self, condition: ir.Value) -> None:
        """After `assert K % 128 == 0`, the facts of K say so."""
        equal = condition.made_by("eq")
        rest = equal.operands[0].made_by("mod") if equal and ir.is_const(equal.operands[1], 0) else None
        if rest is None or rest.result.dtype is not ir.dtypes.int64:
            return
        size, divisor = rest.operands
        if isinstance(divisor, ir.Const) and divisor.value > 0 and self.decide(condition):
            low, high, multiple = size.facts._replace(multiple=math.lcm(size.facts.multiple, divisor.value))
            size.facts = ir.Facts(round_up(low, multiple), high, multiple)

    def greatest(self, index: ir.Value, depth: int = 32) -> ir.Value | None:
        """The most that an index reaches in its loops, if it grows with them and the host can tell."""
        if (index := ir.as_value(index)).host:
            return index
        if index in self.ceilings:
            return self.ceilings[index]
        op = index.made_by("add", "mul", "floordiv")
        if op is None or not depth or index.facts[:2] == index.dtype.bounds:  # it may wrap
            return None
        factors = op.operands[1:] if op.name == "floordiv" else op.operands
        if op.name != "add" and not any(x.host and x.facts.low > 0 for x in factors):
            return None
        a, b = (self.greatest(x, depth - 1) for x in op.operands)
        return self.b.apply(op.name, a, b) if a and b else None

    def establish(self, condition: ir.Value, *message: str | ir.Value) -> bool:
        """Whether a host condition holds here. It is demanded if the statement is sure to run."""
        if not self.is_predictable:
            return self.decide(condition)
        self.demand(condition, *message)
        return True

    def _require(
        self,
        guards: Sequence[ir.Value],
        condition: ir.Value,
        texts: Sequence[str],
        values: Sequence[ir.Value],
    ) -> None:
        for reached in guards:
            condition = self.b.apply("or", self.b.apply("not", reached), condition)
        if not self.example[condition]:
            raise ir.ArgumentError(interleave(texts, [self.example[x] for x in values]), self.b.location)
        if not isinstance(condition, ir.Const):
            self.b.add("require", [condition, *values], [], (), self.b.root, message=texts)

    def _on_host(self, value: ir.Value, known: dict[ir.Value, ir.Value | None]) -> ir.Value | None:
        """`value` with `known` values for the loop variables, or None if the host still cannot tell it."""

        def found(x: ir.Value) -> ir.Value | None:
            return settled if (settled := ir.as_value(x)).host else known.get(x)

        def is_decided(x: ir.Value) -> bool:
            is_arithmetic = x.is_scalar and x.made_by("extent", *ELEMENTWISE - {"native"})
            return x in known or found(x) is not None or not is_arithmetic

        for x in sources_first(value, is_decided):
            op = x.definition
            operands = [y for y in map(found, op.operands) if y is not None]
            known[x] = (
                self.b.emit(op.name, operands, x.type, **op.attrs)
                if len(operands) == len(op.operands)
                else None
            )
        return found(value)

    @contextmanager
    def attempt(self) -> Iterator[Callable[[], None]]:
        """Yields a function that withdraws what was demanded since, for code that is built again."""
        root, start = self.b.root, len(self.b.root.ops)

        def withdraw() -> None:
            root.ops[start:] = [op for op in root.ops[start:] if op.attrs.get("message") is None]

        yield withdraw


def _unknowns(value: ir.Value) -> list[ir.Value]:
    """What the host lacks to work a scalar out."""
    found, unseen, seen = [], [value], set()
    while unseen:
        if (x := ir.as_value(unseen.pop())).host or x in seen:
            continue
        seen.add(x)
        if x.is_scalar and (op := x.made_by("extent", *ELEMENTWISE - {"native"})):
            unseen += op.operands
        else:
            found.append(x)
    return found


_current: ContextVar[Context | None] = ContextVar("tilewright kernel", default=None)


def current() -> Context:
    context = _current.get()
    if context is None:
        raise ir.CompileError("this function builds part of a kernel; call it inside one marked @tw.jit")
    return context


def builder() -> ir.Builder:
    return current().b


def fail(message: str, *, note: str = "", hint: str = "") -> NoReturn:
    """Raises an error at the expression that is being compiled."""
    raise ir.CompileError(message, builder().location, note=note, hint=hint)


def split_message(parts: Sequence[str | ir.Value]) -> tuple[tuple[str, ...], list[ir.Value]]:
    """The run-time values of a message, and the texts around them."""
    texts, values = [""], []
    for part in parts:
        if isinstance(part, str | ir.Const):
            texts[-1] += str(part)
        else:
            values.append(part)
            texts.append("")
    return tuple(texts), values
