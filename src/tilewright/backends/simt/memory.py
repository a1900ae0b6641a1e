"""Loads, stores and atomics."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from tilewright import ir
from tilewright.backends.expressions import C_TYPES, bare, guarded, total
from tilewright.backends.simt import addresses
from tilewright.backends.simt.role import Reader, Role, along
from tilewright.passes.layout.register_layouts import Layout
from tilewright.passes.layout.vectors import vector

_WORTH_A_BRANCH = 16  # tests of one extent


class Statements(NamedTuple):
    """From a register's number to the access of the vector that starts there, and of that element alone."""

    whole: Callable[[str], str]
    single: Callable[[str], str]


class Access:
    """The elements of a view that each thread touches in a layout."""

    def __init__(self, role: Role, op: ir.Op) -> None:
        self.role, self.op, self.view = role, op, ir.View.of(op.operands[0])
        self.layout: Layout = role.layouts.get(op) or role.layouts[op.result]
        self.type, self.itemsize = C_TYPES[self.view.base.dtype], self.view.base.dtype.itemsize
        self.per_word = max(4 // self.itemsize, 1)
        self.axis, self.width = vector(
            self.view, self.layout, role.plan.shared, checks_bounds=role.plan.debug
        )
        self._starts = [role.reader(start, self.layout) for start in self.view.starts]
        if op.name == "copy_in" and not (self.view.remap or role.plan.debug):
            self._starts = list(map(_narrowed, self._starts, self.view.starts, self.view.sizes))
        self._first = ""
        if not (self.view.is_shared or self.view.remap.has_digits) and self.layout.count > 1:
            # The thread's first address is computed once; the others lie at fixed distances from it.
            starts = [role.scalar(x) if x.is_scalar else "0" for x in self.view.starts]
            origins = [role.origin(self.layout, axis) for axis in range(len(self.view.shape))]
            first = addresses.pointer(
                role,
                self.view.base,
                addresses.base_indices(self.view, starts, origins)[: self.view.mask_axis],
            )
            self._first = role.names.fresh(f"{self.view.base.name}_at")
            role.line(f"{role.arguments.pointer_type(self.view.base)}const {self._first} = {bare(first)};")

    @property
    def _is_periodic(self) -> bool:
        """Beside accumulators, there are no registers for a swizzled address of each vector's own."""
        view = self.view
        if (
            not (self.role.overlaps_mmas and view.is_shared and view.base.dtype is ir.dtypes.float32)
            or view.is_gather
            or view.remap
        ):
            return False
        shared = self.role.plan.shared[view.base]
        is_matrix = len(view.axes) == 2 and set(view.axes) == {ir.Axis(shared.inner), ir.Axis(shared.outer)}
        return bool(shared.swizzle) and is_matrix

    def _locate(self, i: str) -> tuple[list[str], list[str]]:
        indices = self.role.indices(self.layout, len(self.view.shape), i)
        return addresses.locate(self.role, self.view, [read(i) for read in self._starts], indices)

    def base_indices(self, i: str) -> list[str]:
        return self._locate(i)[0]

    def unpadded(self, i: str) -> list[str]:
        """The conditions for an element not to be padding."""
        return self._locate(i)[1] if self.view.remap.fences else []

    def pointer(self, i: str) -> str:
        view = self.view
        if self._is_periodic:
            origins = [self.role.origin(self.layout, axis) for axis in (0, 1)]
            steps = [along(i, self.layout.registers, axis) for axis in (0, 1)]
            return self.role.shared_pointer(
                view.base, addresses.periodic_offset(self.role, view, origins, steps)
            )
        if not self._first:
            return addresses.pointer(self.role, view.base, self.base_indices(i), is_vector=self.width > 1)
        starts = [read(i) if x.is_tile else "0" for x, read in zip(view.starts, self._starts, strict=True)]
        offsets = [along(i, self.layout.registers, axis) for axis in range(len(view.shape))]
        return total(
            [
                self._first,
                addresses.global_offset(
                    self.role, view.base, addresses.base_indices(view, starts, offsets)[: view.mask_axis]
                ),
            ]
        )

    def guarded(self, i: str, statement: str, whole_axis: int | None = None) -> str:
        extents = [None if axis == whole_axis else x for axis, x in enumerate(self.view.extents)]
        conditions = self.role.within(self.layout, extents, i) + self.unpadded(i)
        if self.role.plan.debug:
            conditions += self.role.in_bounds(self.op, self.base_indices(i))
        return guarded(conditions, statement)

    def run(self, whole: Callable[[str], str], single: Callable[[str], str]) -> None:
        """Makes the access by vectors where the extent allows, and else element by element."""
        role, count = self.role, self.layout.count

        def by(statement: Callable[[str], str], step: int) -> None:
            role.for_each(count, lambda i: self.guarded(i, statement(i)), step)

        mask = self.view.mask_axis
        if self.width == 1:
            self._run_singly(single)
        elif mask is not None and self.view.starts[mask].shape[self.axis] > 1:
            self._run_masked(whole, single)
        elif (extent := self.view.extents[self.axis]).facts.multiple % self.width == 0:
            by(whole, self.width)
        else:
            with role.out.braces(f"if ({role.scalar(extent)} % {self.width} == 0)"):
                by(whole, self.width)
            with role.out.braces("else"):
                by(single, 1)

    def _run_singly(self, single: Callable[[str], str]) -> None:
        """Most tiles are whole, so one branch saves a test for each element of a long row."""
        role, layout = self.role, self.layout
        for axis, extent in enumerate(() if role.has_mmas else self.view.extents):
            covered, tests = (
                layout.covered(axis),
                math.prod(x.size for x in layout.registers if x.axis == axis),
            )
            if tests >= _WORTH_A_BRANCH and extent.facts.low < covered <= extent.facts.high:
                with role.only_if(f"{role.scalar(extent)} == {covered}"), role.each(layout.count) as i:
                    role.line(self.guarded(i, single(i), axis))
                with role.out.braces("else"):
                    return role.for_each(layout.count, lambda i: self.guarded(i, single(i)))
        role.for_each(layout.count, lambda i: self.guarded(i, single(i)))

    def _run_masked(self, whole: Callable[[str], str], single: Callable[[str], str]) -> None:
        """Takes a vector where the mask picks all of it."""
        role, extents = self.role, self.view.extents
        with role.each(self.layout.count, self.width) as i:
            element = total([i, "k"])
            picked = " && ".join(role.within(self.layout, extents, element) + self.unpadded(element))
            role.line(f"bool picked[{self.width}], all = true;")
            with role.each(self.width, index="k"):
                role.line(f"all &= picked[k] = {picked};")
            role.line(guarded(["all"], whole(i)))
            with role.out.braces("else"), role.each(self.width, index="k"):
                role.line(guarded(["picked[k]"], single(element)))


def _narrowed(read: Reader, start: ir.Value, size: ir.Value) -> Reader:
    """An index that is used lies in its axis, so a producer need not keep its upper word."""
    is_wider = start.is_tile and size.facts.fits(ir.dtypes.int32) and not start.facts.fits(ir.dtypes.int32)
    return (lambda i: f"(int){read(i)}") if is_wider else read


def declare_words(access: Access) -> str:
    """Makes a load's result an array of 32-bit words, in which its narrow elements stay packed."""
    role, value = access.role, access.op.result
    name = role.names[value]
    role.line(f"u32 {name}[{access.layout.count // access.per_word}] = {{}};")
    role.words[value], role.readers[value] = name, lambda i: f"unpack<{access.type}>({name}, {bare(i)})"
    return name


def load(access: Access) -> None:
    role, value = access.role, access.op.result
    if value.is_scalar:
        role.line(f"{access.type} {role.names[value]} = {{}};")
        role.line(access.guarded("0", f"{role.names[value]} = *{access.pointer('0')};"))
    else:
        access.run(*load_statements(access))


def load_statements(access: Access) -> Statements:
    """Declares the tile, and leaves it to the caller to fill it."""
    role, value, per_word = access.role, access.op.result, access.per_word
    name = role.names[value]
    if value.dtype is ir.dtypes.bool_ and access.width == 2:
        # As an accumulator's layout holds them. Splitting each pair as it arrives would wait for every load.
        role.line(f"u16 {name}[{access.layout.count // 2}] = {{}};")
        role.readers[value] = lambda i: f"(({name}[{i} / 2] & 255 << {i} % 2 * 8) != 0)"
        return Statements(
            lambda i: f"load_vector<1>({name} + {i} / 2, {bare(access.pointer(i))});",
            lambda i: f"{name}[{i} / 2] |= (u16)*{access.pointer(i)} << {i} % 2 * 8;",
        )
    if per_word == 1 or access.width < per_word:
        role.declare(value, zeroed=True)
        return Statements(
            lambda i: f"load_vector<{access.width}>({name} + {i}, {bare(access.pointer(i))});",
            lambda i: f"{name}[{i}] = *{access.pointer(i)};",
        )
    declare_words(access)
    words = access.width // per_word
    return Statements(
        lambda i: f"load_vector<{words}>({name} + {i} / {per_word}, {bare(access.pointer(i))});",
        lambda i: f"pack({name}, {i}, *{access.pointer(i)});",
    )


def store(access: Access) -> None:
    with access.role.only_if(*access.role.is_first_holder(access.layout)):
        access.run(*store_statements(access))


def store_statements(access: Access) -> Statements:
    role, value, layout = access.role, access.op.operands[1], access.layout
    read = role.exact_reader(value, layout)

    def stored(i: str, statement: Callable[[str], str]) -> str:
        pointer = access.pointer(i)
        return role.shared_store(pointer, statement) if access.view.is_shared else statement(pointer)

    def whole(i: str) -> str:
        step = access.per_word if access.width >= access.per_word else 1
        held, piece = ("u32", role.word_reader(value, layout)) if step > 1 else (access.type, read)
        element = bare(piece(total([i, "j" if step == 1 else f"{step} * j"])))
        return stored(i, lambda at: role.store_vector(access.width // step, held, bare(at), element))

    return Statements(whole, lambda i: stored(i, lambda at: f"*{at} = {bare(read(i))};"))


def atomic(access: Access, update: Callable[[str, str, str], str]) -> None:
    """`update` takes an element's address, the operand and what a `cas` expects, and gives the old value."""
    role, op, value = access.role, access.op, access.op.result
    name = role.names[value]
    operand, expected = (role.exact_reader(x, access.layout) for x in (op.operands[1], op.operands[-1]))

    def statement(i: str) -> str:
        old = update(bare(access.pointer(i)), bare(operand(i)), bare(expected(i)))
        return access.guarded(i, f"{name}{'' if value.is_scalar else f'[{i}]'} = {old};")

    if value.is_scalar or value not in role.layouts:
        role.line(f"{access.type} {name}{'' if value.is_scalar else f'[{access.layout.count}]'} = {{}};")
    else:
        role.declare(value, zeroed=True)
    with role.only_if(*role.is_first_holder(access.layout)):
        role.for_each(access.layout.count, statement)
