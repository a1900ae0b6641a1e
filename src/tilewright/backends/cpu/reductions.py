"""Reductions, scans and sorts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tilewright import ir
from tilewright.backends.combine import combination
from tilewright.backends.cpu.function import Function, Index, Rule, innermost, place_of
from tilewright.backends.cpu.helpers import combined, literal
from tilewright.backends.expressions import C_TYPES, bare, times, total
from tilewright.ir import scalars

_VECTORS = 4  # partial results in flight, to hide an addition's latency
_MIN_LANES = 4
_SHORT_LINE = 8  # vectors; one result in a register serves these, while the next line hides the latency
_SHORT_COLUMN = 64  # elements; the lines that a walk down it touches stay in the L1 cache


def _along(index: Index, axis: int, position: str) -> Index:
    return [*index[:axis], position, *index[axis + 1 :]]


def _without(shape: ir.Shape, axis: int) -> ir.Shape:
    return (*shape[:axis], 1, *shape[axis + 1 :])


@contextmanager
def _lines(f: Function, shape: ir.Shape, axis: int) -> Iterator[Index]:
    """A scope for each line along `axis`."""
    others = _without(shape, axis)
    with f.loops(others, independent=False) if max(others) > 1 else f.out.braces() as index:
        yield index or ["0"] * len(shape)


@contextmanager
def _vectors(f: Function, width: int) -> Iterator[None]:
    f.line(f"#pragma GCC unroll {_VECTORS}")
    with f.loop("part", str(_VECTORS)), f.loop("lane", str(width), True):
        yield


class _Reduction:
    def __init__(self, f: Function, op: ir.Op) -> None:
        self._f, (self._x, self._extent) = f, op.operands
        self._kind, self._axis, self._result = op.attrs["kind"], op.attrs["axis"], op.result
        self._read, self._count, dtype = f.reader(self._x), f.scalar(self._extent), op.result.dtype
        self._identity = literal(ir.Const(scalars.identity(self._kind, dtype), dtype))
        self._width = f.unit.instructions.vector_bytes // dtype.itemsize
        self._tile = f.tiles[op.result] = f.allocate(op.result)

    def write(self) -> None:
        shape, axis = self._x.shape, self._axis
        if axis == innermost(shape) and shape[axis] >= 2 * _MIN_LANES:
            self._along_vectors()
        elif (
            axis < len(shape) - 1
            and shape[-1] % (_VECTORS * self._width) == 0
            and 1 < shape[axis] <= _SHORT_COLUMN
        ):
            self._in_registers()
        else:
            self._in_memory()

    def _accumulate(self, into: str, index: Index, position: str) -> None:
        item = self._read(_along(index, self._axis, position))
        self._f.line(f"{into} = {combined(self._kind, self._result.dtype, into, item)};")

    def _in_memory(self) -> None:
        f, shape = self._f, self._result.shape
        f.fill(self._tile, shape, lambda _: self._identity)
        with f.loop("j", self._count), f.loops(shape) as index:
            self._accumulate(place_of(self._tile).at(index), index, "j")

    def _in_registers(self) -> None:
        """A few vectors' columns at a time, all the way down."""
        f, width, (*leading, last) = self._f, self._width, self._result.shape
        blocks = *leading, last // (_VECTORS * width)
        with f.loops(blocks, independent=False) as (*outer, block), f.out.braces():
            index = [*outer, total([times(block, _VECTORS * width), f"{width} * part", "lane"])]
            f.line(f"{C_TYPES[self._result.dtype]} lanes[{_VECTORS}][{width}];")
            with _vectors(f, width):
                f.line(f"lanes[part][lane] = {self._identity};")
            with f.loop("j", self._count), _vectors(f, width):
                self._accumulate("lanes[part][lane]", index, "j")
            with _vectors(f, width):
                f.line(f"{place_of(self._tile).at(index)} = lanes[part][lane];")

    def _along_vectors(self) -> None:
        """C may not reorder a sum, so the lanes of the vectors are spelled out."""
        f, size, count, dtype = self._f, self._x.shape[self._axis], self._count, self._result.dtype
        is_short = size <= _SHORT_LINE * self._width and ir.is_const(self._extent, size)
        lanes = min(self._width * (1 if is_short else _VECTORS), 1 << (size // 2).bit_length() - 1)
        with _lines(f, self._x.shape, self._axis) as line:
            f.line(f"{C_TYPES[dtype]} lanes[{lanes}];")
            f.line(f"for (int lane = 0; lane < {lanes}; lane++) lanes[lane] = {self._identity};")
            f.line("i64 j = 0;")
            if is_short:
                f.line(f"#pragma GCC unroll {_SHORT_LINE}")
            with (
                f.out.braces(f"for (; j + {lanes} <= {count}; j += {lanes})"),
                f.loop("lane", str(lanes), True),
            ):
                self._accumulate("lanes[lane]", line, "(j + lane)")
            if self._extent.facts.multiple % lanes:
                with f.loop("lane", f"{count} - j", True):
                    self._accumulate("lanes[lane]", line, "(j + lane)")
            while lanes := lanes // 2:
                with f.loop("lane", str(lanes), lanes >= _MIN_LANES):
                    halved = combined(self._kind, dtype, "lanes[lane]", f"lanes[lane + {lanes}]")
                    f.line(f"lanes[lane] = {halved};")
            f.line(f"{place_of(self._tile).at(line)} = lanes[0];")


def _reduce(f: Function, op: ir.Op) -> None:
    _Reduction(f, op).write()


def _scan(f: Function, op: ir.Op) -> None:
    """One step along the axis at a time, for all lines at once. A fold keeps only the latest results."""
    (extent, *rest), axis, count = op.operands, op.attrs["axis"], len(op.results)
    readers, shape, length = [f.reader(x) for x in rest[:count]], rest[0].shape, f.scalar(extent)
    tiles = [f.allocate(result) for result in op.results]
    f.tiles.update(zip(op.results, tiles, strict=True))
    first, here, before = "0", "j", "(j - 1)"
    if op.attrs.get("reverse"):
        first, here, before = f"({length} - 1)", f"({length} - 1 - j)", f"({length} - j)"

    def targets(index: Index, position: str) -> list[str]:
        return [place_of(tile).at(_along(index, axis, position)) for tile in tiles]

    with f.out.braces(f"if ({length} > 0)"), f.loops(_without(shape, axis)) as index:
        for target, read in zip(targets(index, first), readers, strict=True):
            f.line(f"{target} = {bare(read(_along(index, axis, first)))};")
    with f.loop("j", length, start="1"), f.loops(_without(shape, axis)) as index:
        arguments = [tile.read(_along(index, axis, before)) for tile in tiles]
        arguments += [*(read(_along(index, axis, here)) for read in readers), *map(f.scalar, rest[count:])]
        f.line(
            combination(op.attrs["combine"], targets(index, here), arguments, f.names, literal, f.expression)
        )


def _sort(f: Function, op: ir.Op) -> None:
    (x, extent), axis = op.operands, op.attrs["axis"]
    count, size, type = f.scalar(extent), x.shape[axis], C_TYPES[x.dtype]
    values, indices = tiles = [f.allocate(result) for result in op.results]
    f.tiles.update(zip(op.results, tiles, strict=True))
    wanted, descending = op.results[0].shape[axis], int(op.attrs["descending"])
    keys = f.array(f.names.fresh("keys"), type, 2 * size * x.dtype.itemsize)
    permutation = f.array(f.names.fresh("order"), "int", 8 * size)
    with _lines(f, x.shape, axis) as line:
        index = _along(line, axis, "j")
        with f.loop("j", count, True):
            f.line(f"{keys}[j] = {bare(f.reader(x)(index))};")
        f.line(
            f"const i64 found = contenders_{type}({keys}, {permutation}, {count}, {wanted}, {descending});"
        )
        f.line(f"const int *order = sorted_order_{type}({keys}, {permutation}, found, {descending});")
        with f.loop("j", f"(found < {wanted} ? found : {wanted})"):
            f.line(
                f"{place_of(values).at(index)} = {keys}[order[j]], {place_of(indices).at(index)} = order[j];"
            )


RULES: dict[str, Rule] = {"reduce": _reduce, "scan": _scan, "fold": _scan, "sort": _sort}
