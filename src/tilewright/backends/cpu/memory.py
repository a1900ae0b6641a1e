"""Loads, stores and atomics. Each checks its indices first, since a stray one would corrupt the process."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright import ir
from tilewright.backends import remaps
from tilewright.backends.cpu.function import (
    Function,
    Index,
    Place,
    Rule,
    Tile,
    dense_strides,
    innermost,
    place_of,
    storage,
)
from tilewright.backends.cpu.helpers import combined
from tilewright.backends.cpu.prefetch import LINE_BYTES, lead_of
from tilewright.backends.expressions import C_TYPES, bare, guarded, times, total
from tilewright.ir import dtypes

_ORDER = "__ATOMIC_SEQ_CST"


def _strides(f: Function, view: ir.View) -> Sequence[str]:
    return dense_strides(view.base.shape) if view.is_shared else [*map(f.scalar, ir.strides_of(view.base))]


class _Access:
    """Where the elements of a view are. `place` leaves out what a gather adds."""

    def __init__(self, f: Function, op: ir.Op) -> None:
        self._f, self._op = f, op
        self.view = view = ir.View.of(op.operands[0])
        self.extents = tuple(map(f.scalar, view.extents))
        self._strides = _strides(f, view)
        fixed = [(x, stride) for x, stride in zip(view.starts, self._strides, strict=True) if not x.shape]
        pointer = total([f.scalar(view.base), *(times(_wide(f.scalar(x)), stride) for x, stride in fixed)])
        strides = [
            "0" if base is None or size == 1 else self._stride(base, step)
            for (base, step), size in zip(view.axes, view.shape, strict=True)
        ]
        self.place = Place(pointer, C_TYPES[view.base.dtype], tuple(strides))
        self.is_unchanging = not view.is_shared and not f.may_change(view.base, op)
        cut = [axis for axis in range(len(view.shape)) if not view.is_full(axis)]
        self.is_cut = " || ".join(f"{self.extents[axis]} < {view.shape[axis]}" for axis in cut)
        for axis in range(len(view.starts)):
            self._check(axis)

    def _stride(self, base: int, step: int) -> str:
        stride = self._strides[base]
        return times(stride if step == 1 or stride.isdigit() else _wide(stride), step)

    def at(self, index: Index) -> str:
        starts = zip(self.view.starts, self._strides, strict=True)
        gathered = [times(_wide(self._f.reader(x)(index)), stride) for x, stride in starts if x.shape]
        return f"{self.place.pointer}[{bare(total([self.place.offset(index), *gathered]))}]"

    def read(self, index: Index) -> str:
        return f"({self.at(index)} != 0)" if self.place.type == "bool" else self.at(index)

    def _check(self, axis: int) -> None:
        """The least and the greatest index along one axis of the base must lie inside it."""
        f, view = self._f, self.view
        start, size = view.starts[axis], ir.sizes_of(view.base)[axis]
        moving = [(j, step) for j, (base, step) in enumerate(view.axes) if base == axis and view.shape[j] > 1]
        reach = [step * (view.extents[j].facts.high - 1) for j, step in moving]
        low, high = (sum(x for x in reach if x * sign > 0) for sign in (-1, 1))
        if start.facts.low + low >= 0 and start.facts.high + high < size.facts.low:
            return
        shape = start.shape or (1,) * len(view.shape)
        with f.loops(shape, self.extents, independent=False) as index:
            first = _wide(f.reader(start)(index))
            walked = [times(index[j], step) for j, step in moving]
            spans = [(step, f"({self.extents[j]} - 1ll)") for j, step in moving if shape[j] == 1]
            ends = [[times(n, step) for step, n in spans if step * sign > 0] for sign in (-1, 1)]
            for end in dict.fromkeys(total([first, *walked, *terms]) for terms in ends):
                _fail_outside(f, self._op, axis, end, f.scalar(size))


class _Remapped:
    """Where the elements of a padded or merged view are. Each is found from its own indices."""

    def __init__(self, f: Function, op: ir.Op) -> None:
        self._f, self._op = f, op
        self.view = view = ir.View.of(op.operands[0])
        self.extents = tuple(map(f.scalar, view.extents))
        self._strides = _strides(f, view)
        for axis in range(len(self._strides)):
            self._check(axis)

    def _indices(self, index: Index) -> list[str]:
        f, view = self._f, self.view
        sums = [[_wide(f.reader(x)(index))] for x in view.starts]
        for (base, step), i in zip(view.axes, index, strict=True):
            if base is not None:
                sums[base].append(times(i, step))
        return remaps.resolve(view, [total(terms) for terms in sums], f.scalar)

    def at(self, index: Index) -> str:
        offset = total([times(i, n) for i, n in zip(self._indices(index), self._strides, strict=False)])
        return f"{self._f.scalar(self.view.base)}[{bare(offset)}]"

    def unpadded(self, index: Index) -> list[str]:
        return remaps.within(self.view.remap.fences, self._indices(index), self._f.scalar)

    def read(self, index: Index, known: Sequence[str] = ()) -> str:
        element = f"({self.at(index)} != 0)" if self.view.base.dtype is dtypes.bool_ else self.at(index)
        is_real = [condition for condition in self.unpadded(index) if condition not in known]
        return f"({' && '.join(is_real)} ? {element} : 0)" if is_real else element

    def copy(self, to: Place, nbytes: int) -> None:
        """What holds for a whole row is tested once, which leaves the row a plain copy."""
        f = self._f
        f.line(f"memset({to.pointer}, 0, {nbytes});")
        with f.loops(self.view.shape[:-1], self.extents[:-1], independent=False) as row:
            index = [*row, "j"]
            for_row = [
                condition for condition in self.unpadded(index) if condition in self.unpadded([*row, "0"])
            ]
            with f.out.braces(f"if ({' && '.join(for_row) or 'true'})"), f.loop("j", self.extents[-1], True):
                f.line(f"{to.at(index)} = {self.read(index, for_row)};")

    def _check(self, axis: int) -> None:
        """Tries each index along one axis of the base, with only the view's axes that change it."""
        f, view, sources = self._f, self.view, {axis}
        for merged, merge in enumerate(view.remap.merges, len(self._strides)):
            if any(digit.axis in sources for digit in merge.digits):
                sources.add(merged)
        size, stray = f.scalar(view.sizes[axis]), "true"
        if view.mask_axis is not None:  # mostly the others' indices lie inside too, which takes fewer tests
            f.line(f"bool {(stray := f.names.fresh('stray'))} = false;")
            with f.loops(self._reach(sources), self.extents, independent=False) as index:
                f.line(f"{stray} |= (u64){self._indices(index)[axis]} >= (u64){size};")
            sources.add(view.mask_axis)
        with (
            f.out.braces(f"if ({stray})"),
            f.loops(self._reach(sources), self.extents, independent=False) as index,
        ):
            indices = self._indices(index)
            is_real = remaps.within([x for x in view.remap.fences if x.axis in sources], indices, f.scalar)
            _fail_outside(f, self._op, axis, indices[axis], size, is_real)

    def _reach(self, sources: set[int]) -> ir.Shape:
        """The view's shape, with 1 for each axis that changes no index along `sources`."""
        view = self.view
        gathered = [view.starts[source].shape for source in sources if view.starts[source].shape]
        return tuple(
            size if view.axes[j].base in sources or any(tile[j] > 1 for tile in gathered) else 1
            for j, size in enumerate(view.shape)
        )


def _access(f: Function, op: ir.Op) -> _Access | _Remapped:
    return _Remapped(f, op) if ir.View.of(op.operands[0]).remap else _Access(f, op)


def _fail_outside(
    f: Function, op: ir.Op, axis: int, index: str, size: str, given: Sequence[str] = ()
) -> None:
    name = ir.View.of(op.operands[0]).base.name
    texts = ["index ", f" is out of bounds for axis {axis} of '{name}', whose size is ", ""]
    condition = " && ".join([*given, f"(u64){index} >= (u64){size}"])
    f.fail_if(condition, op, texts, [(dtypes.int64, index), (dtypes.int64, size)])


def _wide(text: str) -> str:
    return text if text == "0" else f"(i64){text}"


def _feeds_only_dots(f: Function, value: ir.Value) -> bool:
    return all(user.name == "dot" and value not in user.operands[2:] for user in f.users[value])


def _load(f: Function, op: ir.Op) -> None:
    access, result = _access(f, op), op.result
    if not result.shape:
        return f.define_scalar(result, access.read([]))
    if isinstance(access, _Remapped):
        f.tiles[result] = replace(f.allocate(result, C_TYPES[result.dtype]), extents=access.extents)
        return access.copy(place_of(f.tiles[result]), result.type.nbytes)
    place, inner = access.place, innermost(result.shape)
    can_stay = access.is_unchanging and not access.view.is_gather
    if can_stay and _feeds_only_dots(f, result):  # a dot packs its operands, within their extents
        tile = Tile(place.read, place)
    elif can_stay and (inner < 0 or place.strides[inner] == "1"):
        tile = _borrowed(f, access, result)
    else:
        tile = f.allocate(result, place.type)
        _copy(f, access, place_of(tile), result)
    f.tiles[result] = replace(tile, extents=access.extents)


def _copy(f: Function, access: _Access, to: Place, value: ir.Value) -> None:
    if access.is_cut:
        f.line(f"if ({access.is_cut}) memset({to.pointer}, 0, {value.type.nbytes});")
    with f.loops(value.shape, access.extents) as index:
        f.line(f"{to.at(index)} = {access.at(index)};")


def _borrowed(f: Function, access: _Access, value: ir.Value) -> Tile:
    """A whole tile is read where it lies. One at an edge is copied and padded."""
    name, type, dense = f.names[value], access.place.type, dense_strides(value.shape)
    f.line(f"const {storage(type)} *{name} = {bare(access.place.pointer)};")
    strides = list(access.place.strides)
    _fetch_ahead(f, replace(access.place, pointer=name), value)
    if access.is_cut:
        varying = [axis for axis, stride in enumerate(strides) if stride != dense[axis]]
        for axis in varying:
            strides[axis] = f.names.fresh("stride")
            f.line(f"i64 {strides[axis]} = {access.place.strides[axis]};")
        with f.out.braces(f"if ({access.is_cut})"):
            f.line(f"{storage(type)} *const padded = {f.reserve(name, type, value.type.nbytes)};")
            _copy(f, access, Place("padded", type, dense), value)
            f.line(", ".join([f"{name} = padded", *(f"{strides[a]} = {dense[a]}" for a in varying)]) + ";")
    place = Place(name, type, tuple(strides))
    return Tile(place.read, place)


def _fetch_ahead(f: Function, place: Place, value: ir.Value) -> None:
    loop = f.loop_around(value.definition)
    if loop and place.strides[-1] == "1" and (lead := lead_of(value.definition, loop, f.scalar)):
        with f.pieces(value.shape, LINE_BYTES // value.dtype.itemsize) as index:
            offset = f"({lead} + {place.offset(index)}) * {value.dtype.itemsize}"
            f.line(f"__builtin_prefetch((void *)((uintptr_t){place.pointer} + {offset}), 0, 3);")


def _is_local(array: ir.Value, op: ir.Op) -> bool:
    """Whether it is scratch that ends with the block in which `op` stands."""
    return array.type.kind == "shared" and array.block is not None and op in array.block.ops


def _store(f: Function, op: ir.Op) -> None:
    access = _access(f, op)
    is_scatter = any(x.shape for x in access.view.starts[: access.view.mask_axis])
    with f.loops(access.view.shape, access.extents, independent=not is_scatter) as index:
        picked = access.unpadded(index) if isinstance(access, _Remapped) else []
        f.line(guarded(picked, f"{access.at(index)} = {bare(f.reader(op.operands[1])(index))};"))
    if f.spins and not _is_local(access.view.base, op):
        f.line("changes++;")


def _atomic(f: Function, op: ir.Op) -> None:
    access, result, kind = _access(f, op), op.result, op.attrs["kind"]
    type, found = C_TYPES[result.dtype], None
    if f.users[result] and result.shape:
        found = f.tiles[result] = f.copied(result, lambda _: "0")
    elif f.users[result]:
        f.line(f"{type} {f.names[result]};")
    with f.loops(result.shape, access.extents, independent=False) as index, f.out.braces():
        x, *expected = (bare(f.reader(operand)(index)) for operand in op.operands[1:])
        f.line(f"{type} *const at = &{access.at(index)}, x = {x}, old;")
        if kind == "cas":
            f.line(f"old = {expected[0]};")
            f.line(f"__atomic_compare_exchange(at, &old, &x, false, {_ORDER}, {_ORDER});")
        elif kind == "exchange":
            f.line(f"__atomic_exchange(at, &x, &old, {_ORDER});")
        elif result.dtype.is_integer and kind not in ("min", "max"):
            f.line(f"old = __atomic_fetch_{kind}(at, x, {_ORDER});")
        else:
            f.line(f"{type} updated;")
            f.line("__atomic_load(at, &old, __ATOMIC_RELAXED);")
            f.line(f"do updated = {combined(kind, result.dtype, 'old', 'x')};")
            f.line(f"while (!__atomic_compare_exchange(at, &old, &updated, true, {_ORDER}, {_ORDER}));")
        if f.spins:
            f.line(f"{type} now;")
            f.line("__atomic_load(at, &now, __ATOMIC_RELAXED);")
            f.line("changes += memcmp(&now, &old, sizeof old) != 0;")
        if f.users[result]:
            f.line(f"{place_of(found).at(index) if found else f.names[result]} = old;")


def _shared(f: Function, op: ir.Op) -> None:
    f.array(f.names[op.result], C_TYPES[op.result.dtype], op.result.type.nbytes)


RULES: dict[str, Rule] = {"load": _load, "store": _store, "atomic": _atomic, "shared": _shared}
