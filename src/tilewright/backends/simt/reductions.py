"""Reductions: within each thread, then between lanes, then between warps."""

from __future__ import annotations

import math

from tilewright import ir
from tilewright.backends.expressions import bare, elementwise, guarded, literal, times, total
from tilewright.backends.simt.role import Role, Rule, along
from tilewright.backends.simt.tiles import flat_index
from tilewright.ir import scalars
from tilewright.passes.layout.register_layouts import WARP, Mode, split_at_warps, weighted

_MAX_FOLDED_ALONE = 8  # partial results that a thread reads by itself; lanes share a longer list


class Reduction:
    def __init__(self, role: Role, op: ir.Op) -> None:
        self.role, self.op, self.value, self._axis = role, op, op.result, op.attrs["axis"]
        self.source, self.layout = role.layouts[op.operands[0]], role.layouts[op.result]
        natural = self.source.project(self.value.shape)
        self._is_shared_out = natural != self.layout
        if self._is_shared_out:  # each warp's partial results have one layout, and their total another
            self.value, self.layout = ir.Value(op.result.type, name="partial"), natural
            role.layouts[self.value] = natural
        lanes, warps = split_at_warps(self.source)
        # A thread's number among the lanes, and among the warps, that hold different parts of the axis.
        self.lane, self.lanes = _numbered("lane", lanes, self._axis)
        self.warp, self.warps = _numbered("warp", warps, self._axis)
        self._lane_masks = [
            weight << bit
            for weight, mode in weighted(lanes)
            for bit in range(mode.size.bit_length() - 1 if mode.axis == self._axis else 0)
        ]
        dtype = self.value.dtype
        self._identity = literal(ir.Const(scalars.identity(op.attrs["kind"], dtype), dtype))
        self.name = role.define(self.value, lambda _: self._identity)

    def write(self) -> None:
        self._fold_own()
        self._fold_lanes(self.lanes)
        if self.op in self.role.plan.scratch:
            self.combine_warps()

    def combine_warps(self) -> None:
        """Each warp puts its partial result in its slot, waits for the others', and folds them all."""
        role, is_first_lane = self.role, [f"{self.lane} == 0"] * (self.lanes > 1)
        with role.only_if(*is_first_lane, *role.is_first_holder(self.source)):
            role.for_each(
                self.layout.count,
                lambda i: guarded(self.present(i), f"{self._partial(i, self.warp)} = {self.name}[{i}];"),
            )
        role.sync()
        if self._is_shared_out:
            self.value, self.layout, self.lanes = self.op.result, role.layouts[self.op.result], 1
            self.name = role.declare(self.value, zeroed=True)
        self.fold_partials()

    def slot(self, register: str, warp: str) -> str:
        flat = flat_index(self.role, self.layout, self.value.shape, register)
        # Lanes that hold different results must not all meet in a few banks.
        if self._is_shared_out or (self.layout.count > 1 and self.lanes < WARP):
            return total([times(warp, self.value.type.size), flat])
        return total([times(flat, self.warps), warp])

    def present(self, register: str) -> list[str]:
        return self.role.within(self.layout, list(map(ir.Const, self.value.shape)), register)

    def _partial(self, register: str, warp: str) -> str:
        partials = self.role.shared_pointer(self.role.plan.scratch[self.op], "0")
        return f"({partials})[{bare(self.slot(register, warp))}]"

    def _fold(self, register: str, other: str) -> str:
        held, value = f"{self.name}[{bare(register)}]", self.value
        return f"{held} = {bare(elementwise(self.op.attrs['kind'], [value, value], [held, other], value))};"

    def _fold_own(self) -> None:
        role, source, (x, extent) = self.role, self.source, self.op.operands
        read, target = role.reader(x, source), role.renumbering(source, self.layout, self.value.shape)
        limits = [extent if i == self._axis else None for i in range(len(x.shape))]

        def fold_registers(limits: list[ir.Value | None]) -> None:
            role.for_each(
                source.count,
                lambda i: guarded(role.within(source, limits, i), self._fold(target(i), read(i))),
            )

        covered = source.covered(self._axis)
        is_mostly_whole = (
            extent.facts.low < covered <= extent.facts.high and len(source.along(self._axis)) > 1
        )
        if is_mostly_whole and role.overlaps_mmas and x in role.arrays:
            # Beside MMAs, a branch ahead of the fold costs registers, so a ragged row is folded again.
            fold_registers([])
            with role.only_if(f"{role.scalar(extent)} < {covered}"):
                role.for_each(self.layout.count, lambda i: f"{self.name}[{i}] = {self._identity};")
                fold_registers(limits)
        elif is_mostly_whole:
            # Most tiles are whole, so one branch saves a test for each element.
            with role.only_if(f"{role.scalar(extent)} == {covered}"):
                fold_registers([])
            with role.out.braces("else"):
                fold_registers(limits)
        else:
            fold_registers(limits)

    def _fold_lanes(self, lanes: int) -> None:
        if lanes == WARP and (helper := self.role.warp_fold(self.op.attrs["kind"], self.value.dtype)):
            self.role.for_each(self.layout.count, lambda i: f"{self.name}[{i}] = {helper}({self.name}[{i}]);")
            return

        def fold_with_lane(mask: int) -> None:
            self.role.for_each(
                self.layout.count, lambda i: self._fold(i, f"shuffle({self.name}[{i}], {mask})")
            )

        for mask in self._lane_masks[: lanes.bit_length() - 1]:
            fold_with_lane(mask)

    def fold_partials(self) -> None:
        role, ways = self.role, math.gcd(self.lanes, self.warps) if self.warps > _MAX_FOLDED_ALONE else 1
        first = f"({self.lane} & {ways - 1})" if ways > 1 else "0"
        with role.each(self.layout.count) as i, role.only_if(*self.present(i)):
            role.line(f"{self.name}[{i}] = {self._partial(i, first)};")
            if ways < self.warps:
                fold = self._fold(i, self._partial(i, total([first, "j"])))
                role.line("#pragma unroll")
                role.line(f"for (int j = {ways}; j < {self.warps}; j += {ways}) {fold}")
        self._fold_lanes(ways)


def _numbered(number: str, modes: list[Mode], axis: int) -> tuple[str, int]:
    """What the modes on `axis` make of a number if they count 0, 1, 2, ..., and how far they count."""
    counting, count = [], 1
    for mode in modes:
        counting.append(mode._replace(stride=count))
        count *= mode.size if mode.axis == axis else 1
    return along(number, counting, axis), count


RULES: dict[str, Rule] = {"reduce": lambda role, op: Reduction(role, op).write()}
