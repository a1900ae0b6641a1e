"""The IR's data: types, values, operations and blocks, in structured SSA form."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tilewright.ir import dtypes
from tilewright.ir.auto import Auto
from tilewright.ir.dtypes import DType
from tilewright.ir.errors import Location
from tilewright.ir.facts import Facts

Number = bool | int | float
Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Type:
    """What a value is. `shape` holds capacities; how much of an axis is in use is a separate value.

    kind     meaning
    tile     numbers in registers; a scalar if the shape is ()
    tensor   an array in global memory; its shape is (), its sizes are operands of its definition
    shared   an array in the block's shared memory
    view     a window on a tensor or shared array
    events   an array of events
    cursor   a counter that each role keeps for itself
    """

    kind: str
    dtype: DType
    shape: Shape = ()

    def __str__(self) -> str:
        text = f"{self.dtype}{list(self.shape) if self.shape else ''}"
        return text if self.kind == "tile" else f"{self.kind}<{text}>"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


def tile_type(dtype: DType, shape: Shape = ()) -> Type:
    return Type("tile", dtype, shape)


class Value:
    """The result of an operation, or an argument of a block.

    `facts` bound an integer or boolean value (each element, for a tile). `host` marks scalars that
    follow from the kernel's arguments alone, and so are known before launch.
    """

    __slots__ = ("block", "facts", "host", "name", "op", "type")

    def __init__(self, type: Type, facts: Facts | None = None, name: str = "") -> None:
        self.type = type
        self.facts = facts or Facts.of_type(type.dtype)
        self.name = name
        self.op: Op | None = None
        self.block: Block | None = None
        self.host = False

    def __repr__(self) -> str:
        return f"<{self.name or 'value'}: {self.type}>"

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def is_scalar(self) -> bool:
        return self.type.kind == "tile" and not self.type.shape

    @property
    def is_tile(self) -> bool:
        return self.type.kind == "tile" and bool(self.type.shape)

    @property
    def definition(self) -> Op:
        """The defining operation of a value that is known to have one."""
        assert self.op is not None
        return self.op

    def made_by(self, *names: str) -> Op | None:
        return self.op if self.op is not None and self.op.name in names else None


class Const(Value):
    """A scalar constant. It belongs to no block, and equal constants compare equal."""

    __slots__ = ("value",)

    def __init__(self, value: Number, dtype: DType = dtypes.int64) -> None:
        super().__init__(tile_type(dtype), None if dtype.is_float else Facts.exactly(int(value)))
        self.value: Any = value
        self.host = True

    def __repr__(self) -> str:
        return repr(self.value)

    def __eq__(self, other: object) -> bool:
        # By text, so that NaN equals itself and the two zeros differ.
        return isinstance(other, Const) and (self.dtype, repr(self)) == (other.dtype, repr(other))

    def __hash__(self) -> int:
        return hash((self.dtype, repr(self)))


def is_const(value: Value, number: Number) -> bool:
    return isinstance(value, Const) and value.value == number


def sources_first(value: Value, is_known: Callable[[Value], bool]) -> Iterator[Value]:
    """The value, after each operand behind it that is not known. The caller makes each known as it comes."""
    pending = [value]
    while pending:
        op = pending[-1].op
        if is_known(pending[-1]):
            pending.pop()
        elif op and (unknown := [x for x in reversed(op.operands) if not is_known(x)]):
            pending += unknown
        else:
            yield pending.pop()


@dataclass(eq=False, slots=True)
class Op:
    """One operation; `ir.ops` says what each name means."""

    name: str
    operands: list[Value]
    results: list[Value] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    blocks: list[Block] = field(default_factory=list)
    location: Location | None = None

    def __repr__(self) -> str:
        return f"<{self.name} at {self.location}>"

    @property
    def result(self) -> Value:
        (value,) = self.results
        return value

    @property
    def body(self) -> Block:
        (block,) = self.blocks
        return block

    def walk(self) -> Iterator[Op]:
        """This operation, then all that it contains, in program order."""
        yield self
        for block in self.blocks:
            yield from block.walk()

    def ops_beside(self, inner: Op) -> list[Op]:
        """The operations of the block, somewhere inside this one, that holds `inner`."""
        return next(block.ops for op in self.walk() for block in op.blocks if inner in block.ops)

    def defined(self) -> list[Value]:
        """The values that this operation and those inside it give, and that their blocks take."""
        return [x for op in self.walk() for x in (*op.results, *(a for b in op.blocks for a in b.args))]

    def inputs(self) -> list[Value]:
        """The values that this operation itself reads: its operands, and what its blocks yield."""
        return [*self.operands, *(value for block in self.blocks for value in block.yields)]


@dataclass(eq=False, slots=True)
class Block:
    """A straight run of operations. It takes `args` from its owner, and hands `yields` back."""

    args: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield from op.walk()


@dataclass(frozen=True, slots=True)
class Options:
    """An author's overrides of the scheduler's choices; None leaves the choice to it."""

    warps: int | None = None
    stages: int | None = None
    cluster: int | None = None


@dataclass(frozen=True, slots=True)
class EarlyStart:
    """How a kernel overlaps with its neighbours in the stream; see `tw.start_early`."""

    ready: tuple[int, ...]  # the numbers of the tensors that no earlier kernel writes
    registers: int | None
    shared_bytes: int | None


@dataclass(eq=False, slots=True)
class Kernel:
    """A kernel, specialised on its constants and on the kinds of its arguments."""

    name: str
    body: Block
    options: Options = Options()
    location: Location | None = None
    early: EarlyStart | None = None
    auto: Auto | None = None
