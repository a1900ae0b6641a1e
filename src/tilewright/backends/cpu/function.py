"""The state of one C function as it is written: its names, its arguments, and how each tile is read.

A tile is an array in memory, or an expression that is fused into the loop of whatever uses it. Expressions
stay valid because an array changes only at the end of a loop's iteration, or under its one and only user.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from tilewright import ir
from tilewright.backends.cpu import scratch
from tilewright.backends.cpu.helpers import Helpers, elementwise, literal
from tilewright.backends.cpu.instructions import InstructionSet
from tilewright.backends.cpu.prefetch import CHUNK, streams_of
from tilewright.backends.cpu.reports import Site
from tilewright.backends.expressions import C_TYPES, bare, c_type, times, total
from tilewright.backends.writer import Writer
from tilewright.ir.ops import ELEMENTWISE, MOVES
from tilewright.ir.ordering import has_spin_loop
from tilewright.ir.signals import tensors_changing

Index = Sequence[str]
Reader = Callable[[Index], str]

_CHEAP = 1  # an expression of this cost is rematerialised at each use
COSTLY = 12  # that of a function such as exp
_MAX_COST = 100
_MAX_DEPTH = 100
_UNROLLED = 128  # elements; the C compiler can then keep a tile in registers
_UNROLLED_PIECES = 8
_READ_ONCE = ELEMENTWISE | MOVES | {"mask", "reduce", "scan", "fold", "sort", "dot", "store"}


@dataclass(frozen=True)
class Place:
    """Elements in memory. Strides count elements."""

    pointer: str
    type: str
    strides: tuple[str, ...]

    def at(self, index: Index) -> str:
        return f"{self.pointer}[{bare(self.offset(index))}]"

    def offset(self, index: Index) -> str:
        return total([times(i, stride) for i, stride in zip(index, self.strides, strict=True)])

    def read(self, index: Index) -> str:
        return f"({self.at(index)} != 0)" if self.type == "bool" else self.at(index)


@dataclass(frozen=True)
class Tile:
    read: Reader
    place: Place | None = None
    cost: int = 0  # roughly, instructions for each element
    arrays: frozenset[str] = frozenset()  # the scratch arrays that it reads
    is_aligned: bool = True  # whether each element reads only the same element of those
    is_owner: bool = False  # whether it is a whole scratch array, and no other name for one
    extents: tuple[str, ...] | None = None  # past these it is known to be zero
    depth: int = 0  # of the calls that `read` makes


@dataclass
class Unit:
    """What the functions of one module share."""

    instructions: InstructionSet
    helpers: Helpers = field(default_factory=Helpers)
    sites: list[Site] = field(default_factory=list)


def dense_strides(shape: ir.Shape) -> tuple[str, ...]:
    return tuple(str(math.prod(shape[axis + 1 :]) if size > 1 else 0) for axis, size in enumerate(shape))


def storage(type: str) -> str:
    """Booleans are bytes in memory: compilers vectorise those, and any bits in one are a value."""
    return "u8" if type == "bool" else type


def innermost(shape: ir.Shape) -> int:
    return max((axis for axis, size in enumerate(shape) if size > 1), default=-1)


class Function:
    def __init__(self, loop: ir.Op, unit: Unit) -> None:
        self.unit = unit
        self.out = Writer(2)
        self.line = self.out.line
        # The suffix keeps authors' names apart from C's, the helpers' and the emitter's own.
        self.names = ir.Names(suffix="_")
        self.users = ir.users_of(ir.Block(ops=[loop]))
        self._written: dict[ir.Op, set[object]] = {}  # the groups of tensors that each loop writes
        self._loops_around = {op: x for x in loop.walk() if x.name == "for" for op in x.body.ops}
        self._talks_to_others = any(op.name in ("atomic", "notify", "wait_until") for op in loop.walk())
        self.spins = has_spin_loop(loop)  # then `changes` counts the writes to memory
        self.tiles: dict[ir.Value, Tile] = {}
        self.arguments: dict[ir.Value, str] = {}
        self.scratch_sizes: dict[str, int] = {}
        self._loop, self._streams = loop, streams_of(loop)
        self._inside = set(loop.defined())

    def scalar(self, value: ir.Value) -> str:
        """The expression for a scalar, or for the address of a tensor or shared array."""
        if isinstance(value, ir.Const):
            return literal(value)
        name = self.names[value]
        return name if value in self._inside else self.arguments.setdefault(value, name)

    def define_scalar(self, value: ir.Value, text: str) -> None:
        self.line(f"const {c_type(value)} {self.names[value]} = {bare(text)};")

    def expression(self, op: ir.Op, texts: Sequence[str]) -> str:
        if op.name == "native":
            return f"{self.unit.helpers.native(op)}({', '.join(map(bare, texts))})"
        return elementwise(op.name, op.operands, texts, op.result)

    def tile(self, value: ir.Value) -> Tile:
        return self.tiles[value] if value.shape else Tile(lambda _: self.scalar(value))

    def reader(self, value: ir.Value) -> Reader:
        """Reads a value as it broadcasts."""
        read = self.tile(value).read
        return lambda index: read(
            [i if size > 1 else "0" for i, size in zip(index, value.shape, strict=False)]
        )

    def reserve(self, name: str, type: str, nbytes: int) -> str:
        """The address of scratch memory, which lasts for as long as `name` is used."""
        self.scratch_sizes[name] = nbytes
        return f"({storage(type)} *)(scratch + {scratch.placeholder(name)})"

    def array(self, name: str, type: str, nbytes: int) -> str:
        self.line(f"{storage(type)} *const {name} = {self.reserve(name, type, nbytes)};")
        return name

    def allocate(self, value: ir.Value, type: str = "") -> Tile:
        """A new, unwritten array for a tile like `value`."""
        type = type or c_type(value)
        nbytes = 4 * value.type.size if type == "int" else value.type.nbytes
        name = self.array(self.names.fresh(value.name), type, nbytes)
        place = Place(name, type, dense_strides(value.shape))
        return Tile(place.read, place, arrays=frozenset([name]), is_owner=True)

    def copied(self, value: ir.Value, read: Reader, type: str = "") -> Tile:
        copy = self.allocate(value, type)
        self.fill(copy, value.shape, read)
        return copy

    def fill(self, target: Tile, shape: ir.Shape, read: Reader) -> None:
        with self.loops(shape) as index:
            self.line(f"{place_of(target).at(index)} = {bare(read(index))};")

    def in_memory(self, value: ir.Value) -> Tile:
        """The tile as an array of its dtype's full width, with any strides."""
        tile, type = self.tiles[value], C_TYPES[value.dtype]
        return tile if tile.place and tile.place.type == type else self.copied(value, tile.read, type)

    def define(self, value: ir.Value, tile: Tile) -> None:
        """Keeps an expression if that repeats no real work, and otherwise materialises it now."""
        if not value.shape:
            return self.define_scalar(value, tile.read([]))
        is_cheap = tile.cost <= _CHEAP or (tile.cost <= _MAX_COST and self._is_read_once(value))
        self.tiles[value] = tile if is_cheap and tile.depth < _MAX_DEPTH else self._materialised(value, tile)

    def _materialised(self, value: ir.Value, tile: Tile) -> Tile:
        streams = [stream for stream in self._streams if stream.view.shape == value.shape]
        if not streams or tile.cost < COSTLY or value.block is not self._loop.body:
            return self.copied(value, tile.read)
        self._streams, copy, width = [], self.allocate(value), value.shape[-1]

        def compute(outer: Index, first: str, count: int) -> None:
            index = [*outer, f"({first} + lane)"]
            with self.loop("lane", str(count), True):
                self.line(f"{place_of(copy).at(index)} = {bare(tile.read(index))};")

        with self.loops(value.shape[:-1], independent=False) as outer:
            with self.out.braces(f"for (i64 j = 0; j + {CHUNK} <= {width}; j += {CHUNK})"):
                for stream in streams:
                    for statement in stream.prefetches(self.scalar, [*outer, "j"]):
                        self.line(statement)
                compute(outer, "j", CHUNK)
            if width % CHUNK:
                compute(outer, str(width - width % CHUNK), width % CHUNK)
        return copy

    def _is_read_once(self, value: ir.Value) -> bool:
        assert value.block is not None
        if len(self.users[value]) != 1:
            return False
        (user,) = self.users[value]
        if user.name in ELEMENTWISE and user.result.shape != value.shape:
            return False
        return value in value.block.yields or (user.name in _READ_ONCE and user in value.block.ops)

    def loop_around(self, op: ir.Op) -> ir.Op | None:
        """The `for` loop whose own body holds an operation, if there is one."""
        return self._loops_around.get(op)

    def may_change(self, tensor: ir.Value, load: ir.Op) -> bool:
        """Whether a tensor may be written while a load's result is in use, which is for one round at most."""
        scope = self._loop if self._talks_to_others else self.loop_around(load) or self._loop
        if scope not in self._written:
            self._written[scope] = {x.definition.attrs["group"] for x in tensors_changing([scope])}
        return tensor.definition.attrs["group"] in self._written[scope]

    def may_overwrite(self, value: ir.Value, op: ir.Op) -> bool:
        return self.tiles[value].is_owner and self.users[value] == [op] and value.block is op.results[0].block

    @contextmanager
    def loops(
        self, shape: ir.Shape, extents: Sequence[str] | None = None, *, independent: bool = True
    ) -> Iterator[list[str]]:
        """A loop nest over a shape, or over the extents within it. Yields the indices."""
        with ExitStack() as nest:
            for axis, (size, extent) in enumerate(zip(shape, extents or map(str, shape), strict=True)):
                if size > 1:
                    is_small = extents is None and math.prod(shape[axis:]) <= _UNROLLED
                    if independent and is_small and axis < innermost(shape):
                        self.line(f"#pragma GCC unroll {size}")
                    nest.enter_context(
                        self.loop(f"i{axis}", extent, independent and axis == innermost(shape))
                    )
                elif not (extent.isdigit() and int(extent)):
                    nest.enter_context(self.out.braces(f"if ({extent} > 0)"))
            yield [f"i{axis}" if size > 1 else "0" for axis, size in enumerate(shape)]

    @contextmanager
    def pieces(self, shape: ir.Shape, size: int) -> Iterator[list[str]]:
        """A loop nest over the pieces of a shape's rows. Yields the indices of each one's first element."""
        with self.loops(shape[:-1], independent=False) as outer:
            self.line(f"#pragma GCC unroll {_UNROLLED_PIECES}")
            with self.out.braces(f"for (i64 j = 0; j < {shape[-1]}; j += {size})"):
                yield [*outer, "j"]

    @contextmanager
    def loop(self, name: str, stop: str, independent: bool = False, start: str = "0") -> Iterator[None]:
        if independent:
            self.line("#pragma omp simd")
        with self.out.braces(f"for (i64 {name} = {start}; {name} < {stop}; {name}++)"):
            yield

    def report(self, site: Site, addresses: Sequence[str]) -> str:
        """A call that hands the host these values, to be shown as the site says."""
        self.unit.sites.append(site)
        items = f"(const void *[]){{{', '.join(addresses)}}}" if addresses else "NULL"
        return f"job->report(job->caller, {len(self.unit.sites) - 1}, {items})"

    def fail_if(
        self, condition: str, op: ir.Op, texts: Sequence[str], values: Sequence[tuple[ir.DType, str]]
    ) -> None:
        site = Site(op.location, texts, [(ir.tile_type(dtype), "") for dtype, _ in values], is_failure=True)
        call = self.report(site, [address_of(dtype, text) for dtype, text in values])
        self.line(f"if (__builtin_expect({condition}, 0)) return {call}, 1;")


def address_of(dtype: ir.DType, text: str) -> str:
    return f"&({C_TYPES[dtype]}){{{bare(text)}}}"


def place_of(tile: Tile) -> Place:
    assert tile.place is not None
    return tile.place


Rule = Callable[[Function, ir.Op], None]
