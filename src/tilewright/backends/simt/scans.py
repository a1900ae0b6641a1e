"""Scans, and folds that keep their order: within each thread, then between lanes, then between warps.

Each level combines its partial results and hands their totals to the next. What precedes each of them then
comes back down. There is no identity element, so each step tests whether there is something to combine.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright import ir
from tilewright.backends.combine import combination
from tilewright.backends.expressions import C_TYPES, bare, digit, literal, times, total
from tilewright.backends.simt.role import Role, Rule, along
from tilewright.passes.layout.register_layouts import WARP, Mode, weighted
from tilewright.passes.layout.scan_levels import Level, digits_left, digits_of, levels_of, partial_offsets

Parts = Callable[[str], list[str]]  # from a register's number to an element of each tile

_UNROLLED_WARPS = 8


class Prefix(NamedTuple):
    """For each partial result of a level, all that precedes it in the scan."""

    parts: Parts
    exists: Callable[[str], str]


class _Scan:
    """Registers are numbered anew at each level, without the digits that the levels below have combined."""

    def __init__(self, role: Role, op: ir.Op) -> None:
        self._role, self._op, self._axis, self._layout = role, op, op.attrs["axis"], role.layouts[op]
        self._extent, *rest = op.operands
        self._tiles, self._captures = (
            rest[: len(op.results)],
            [role.scalar(x) for x in rest[len(op.results) :]],
        )
        self._types = [C_TYPES[x.dtype] for x in op.results]
        # A fold starts at the end, so that its total lies at index 0 however short the axis is.
        self._is_fold = op.name == "fold"
        self._is_backward = self._is_fold or op.attrs["reverse"]
        self._offsets, _ = partial_offsets(op, self._layout)

    def write(self) -> None:
        role, levels = self._role, levels_of(self._layout, self._axis)
        if not levels or levels[0].kind != "register":
            levels.insert(0, Level("register", Mode(1, self._axis, 1), 1))
        readers = [role.reader(x, self._layout) for x in self._tiles]
        self._results = self._indexed([role.declare(x) for x in self._op.results])
        with role.out.braces():
            self._level(levels, lambda i: [read(i) for read in readers], list(self._layout.registers), True)

    def _level(
        self, levels: Sequence[Level], values: Parts, registers: list[Mode], is_lowest: bool = False
    ) -> Prefix | None:
        count = _count(registers)
        if not levels:
            if self._is_fold:
                self._role.for_each(count, lambda i: self._copy(self._results(i), values(i)))
            return None
        level, above = levels[0], [mode for mode in registers if mode != levels[0].mode]
        level = level._replace(
            weight=next((w for w, m in weighted(registers) if m == level.mode), level.weight)
        )
        running = self._results if is_lowest and not self._is_fold else self._arrays("running", count)
        step = {"register": self._in_registers, "lane": self._across_lanes, "warp": self._across_warps}[
            level.kind
        ]
        totals, before = step(level, values, running, registers)
        outer = self._level(levels[1:], totals, above)
        if self._is_fold:
            return None

        def up(i: str) -> str:
            """The number of a register's total at the level above."""
            weights = {m: w for w, m in weighted(above)}
            return along(
                i, [Mode(m.size, 0 if m in weights else None, weights.get(m, 0)) for m in registers], 0
            )

        def exists(i: str) -> str:
            return self._follows(level, registers, i)

        def extend(parts: Parts, outer: Prefix, i: str) -> str:
            return self._combine(parts(i), outer.parts(up(i)), parts(i))

        if is_lowest:
            if outer:
                self._role.for_each(
                    count, lambda i: f"if ({outer.exists(up(i))}) {extend(running, outer, i)}"
                )
            return None
        prefix = self._arrays("prefix", count)
        self._role.for_each(count, lambda i: self._copy(prefix(i), before(i)))
        if outer is None:
            return Prefix(prefix, exists)
        with self._role.each(count) as i, self._role.only_if(f"({outer.exists(up(i))})"):
            self._role.line(f"if ({exists(i)}) {extend(prefix, outer, i)}")
            self._role.line(f"else {self._copy(prefix(i), outer.parts(up(i)))}")
        return Prefix(prefix, lambda i: f"({exists(i)}) || ({outer.exists(up(i))})")

    # Each kind of level gives its totals, and for each of its partial results those before it in the level.

    def _in_registers(
        self, level: Level, values: Parts, running: Parts, registers: list[Mode]
    ) -> tuple[Parts, Parts]:
        role, count, weight, size = self._role, _count(registers), level.weight, level.mode.size

        def before(i: str) -> list[str]:
            return running(f"({i} + {weight if self._is_backward else count - weight}) % {count}")

        role.for_each(count, lambda i: self._copy(running(i), values(i)))
        if size > 1:
            with role.each(count) as turn:
                i = f"({count - 1} - {turn})" if self._is_backward else turn
                with role.only_if(self._follows(level, registers, i)):
                    role.line(self._combine(running(i), before(i), running(i)))
        last = 0 if self._is_backward else (size - 1) * weight
        return lambda j: running(f"{j} % {weight} + {j} / {weight} * {weight * size} + {last}"), before

    def _across_lanes(
        self, level: Level, values: Parts, running: Parts, registers: list[Mode]
    ) -> tuple[Parts, Parts]:
        role, count, weight, size = self._role, _count(registers), level.weight, level.mode.size

        def fetched(lane: str) -> Parts:
            return lambda i: [f"shuffle_from({x}, {lane})" for x in running(i)]

        def back(steps: int) -> Parts:
            return fetched(f"lane {'+' if self._is_backward else '-'} {steps * weight}")

        role.for_each(count, lambda i: self._copy(running(i), values(i)))
        other = self._arrays("other", 1)("0")
        for steps in (1 << bit for bit in range(size.bit_length() - 1)):
            with role.each(count) as i:
                role.line(self._copy(other, back(steps)(i)))
                with role.only_if(self._follows(level, registers, i, steps)):
                    role.line(self._combine(running(i), other, running(i)))
        mask = (size - 1) * weight
        return fetched(f"lane & ~{mask}" if self._is_backward else f"lane | {mask}"), back(1)

    def _across_warps(
        self, level: Level, values: Parts, running: Parts, registers: list[Mode]
    ) -> tuple[Parts, Parts]:
        """Each warp puts its totals in shared memory, and every thread goes through those of its lines."""
        role, count, size = self._role, _count(registers), level.mode.size
        left, before = digits_left(self._layout, level), self._arrays("before", count)

        def places(i: str, warp: str) -> list[str]:
            slot, weight = [], 1
            for x in left:
                slot.append(times(warp if x == level else self._digit(x, registers, i), weight))
                weight *= x.mode.size
            array = role.plan.scratch[self._op]
            starts = (
                role.shared_pointer(array, str(self._offsets[level, k]), type)
                for k, type in enumerate(self._types)
            )
            return [f"({start} + {total(slot)})" for start in starts]

        def store(i: str) -> str:
            pairs = zip(places(i, own), running(i), strict=True)
            return f"{{ {' '.join(role.shared_store(at, f'*{{}} = {x};'.format) for at, x in pairs)} }}"

        own = self._digit(level, registers, "")
        role.for_each(count, lambda i: self._copy(running(i), values(i)))
        alike = [x for x in digits_of(self._layout) if x.kind != "register" and x not in left]
        with role.only_if(*(f"{self._digit(x, registers, '')} == 0" for x in alike)):
            role.for_each(count, store)
        role.sync()
        first, warp = (str(size - 1), f"({size - 1} - k)") if self._is_backward else ("0", "k")
        with role.each(count) as i:
            role.line(self._copy(running(i), [f"*{at}" for at in places(i, first)]))
            role.line(f"#pragma unroll {min(size - 1, _UNROLLED_WARPS)}")
            with role.out.braces(f"for (int k = 1; k < {size}; k++)"):
                if not self._is_fold:
                    role.line(f"if ({own} == {warp}) {self._copy(before(i), running(i))}")
                partial = [f"*{at}" for at in places(i, warp)]
                with role.only_if(self._follows(level, registers, i, 1, warp)):
                    role.line(self._combine(running(i), running(i), partial))
                role.line(f"else {self._copy(running(i), partial)}")
        return running, before

    def _digit(self, level: Level, registers: list[Mode], i: str) -> str:
        if level.kind != "register":
            return digit(
                level.kind, level.weight, level.mode.size, WARP if level.kind == "lane" else self._role.warps
            )
        weight = next((w for w, m in weighted(registers) if m == level.mode), 1)
        return digit(i, weight, level.mode.size, _count(registers))

    def _follows(self, level: Level, registers: list[Mode], i: str, steps: int = 1, own: str = "") -> str:
        """Whether a partial result has another so many steps before it in its level, and not an empty one."""
        own = own or self._digit(level, registers, i)
        if not self._is_backward:
            return f"{own} >= {steps}"
        if self._extent.facts.low >= self._layout.covered(self._axis):
            return f"{own} + {steps} < {level.mode.size}"
        higher = [
            x
            for x in levels_of(self._layout, self._axis)
            if x.mode.stride >= level.mode.stride * level.mode.size
        ]
        start = [times(f"({own} + {steps})", level.mode.stride)]
        start += [times(self._digit(x, registers, i), x.mode.stride) for x in higher]
        return f"{own} + {steps} < {level.mode.size} && {total(start)} < {self._role.scalar(self._extent)}"

    def _arrays(self, stem: str, count: int) -> Parts:
        names = [self._role.names.fresh(stem) for _ in self._types]
        self._role.line(
            " ".join(f"{type} {name}[{count}] = {{}};" for type, name in zip(self._types, names, strict=True))
        )
        return self._indexed(names)

    @staticmethod
    def _indexed(names: Sequence[str]) -> Parts:
        return lambda i: [f"{name}[{bare(i)}]" for name in names]

    @staticmethod
    def _copy(targets: Sequence[str], sources: Sequence[str]) -> str:
        return (
            f"{{ {' '.join(f'{target} = {bare(x)};' for target, x in zip(targets, sources, strict=True))} }}"
        )

    def _combine(self, targets: Sequence[str], met_first: Sequence[str], met_next: Sequence[str]) -> str:
        pair = [*met_next, *met_first] if self._is_fold else [*met_first, *met_next]
        role, combine = self._role, self._op.attrs["combine"]
        return combination(combine, targets, [*pair, *self._captures], role.names, literal, role.expression)


def _count(registers: Sequence[Mode]) -> int:
    return math.prod(mode.size for mode in registers)


RULES: dict[str, Rule] = dict.fromkeys(("scan", "fold"), lambda role, op: _Scan(role, op).write())
