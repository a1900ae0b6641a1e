"""What the emitter hands to the launcher: source, and how to call each function in it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tilewright import ir


@dataclass(frozen=True)
class TensorMap:
    """The fixed part of a tensor map. Axes are listed innermost first."""

    pointer: int  # its tensor's place among the pointers
    itemsize: int
    box: list[int]
    swizzle: int
    is_last: bool = False  # its box has only the rows that whole boxes leave over
    sweeps: Sequence[Sequence[int]] = ()  # for im2col, each `tma.Sweep`; `box[1]` counts pixels
    adds: str = ""  # the elements' type, if copies add floats to the tensor

    def box_for(self, sizes: Sequence[int]) -> list[int]:
        if not self.is_last:
            return self.box
        width, rows, *rest = self.box
        return [width, sizes[1] % rows or rows, *rest]


@dataclass(frozen=True)
class Function:
    """A kernel function. Its one argument holds its tensor maps, then its pointers, then its scalars.

    `pointers` index a call's addresses: those of its tensors, of its workspaces, and last of the report
    buffer. `scalars` has a `struct` code for each scalar.
    """

    name: str
    threads: int
    cluster: int
    shared_bytes: int
    maps: list[TensorMap]
    pointers: list[int]
    scalars: str
    min_registers: int  # for each thread at launch; roles that grow wait for ever on fewer
    uses_pdl: bool = False  # it may start before the kernel ahead has ended, and waits for that itself
    shares_sm: bool = False  # another kernel's block, with much shared memory, is meant to run beside it


@dataclass(frozen=True)
class Site:
    """A place at which the running kernel can report: a failed check, or a print."""

    location: ir.Location | None
    texts: list[str]
    items: list[tuple[str, list[int], str]]  # dtype, shape and format of each value between the texts
    always: bool = False  # it is a check that runs outside debug mode too


@dataclass(frozen=True)
class Module:
    """`host` is the Python source of the host program; see `backends.host`."""

    architecture: str
    source: str
    functions: list[Function]
    host: str
    sites: list[Site]
    location: ir.Location | None
    spills: int = 0  # in bytes for each thread; known once the source is assembled
    warnings: Sequence[str] = ()  # from ptxas, and known then too


def pack(module: Module, cubin: bytes) -> bytes:
    return json.dumps(asdict(module)).encode() + b"\0" + cubin


def unpack(payload: bytes) -> tuple[Module, bytes]:
    text, _, cubin = payload.partition(b"\0")
    fields: dict[str, Any] = json.loads(text)
    for function in fields["functions"]:
        function["maps"] = [TensorMap(**map) for map in function["maps"]]
    for holder in (fields, *fields["sites"]):
        holder["location"] = _location(holder["location"])
    fields["functions"] = [Function(**function) for function in fields["functions"]]
    fields["sites"] = [Site(**site) for site in fields["sites"]]
    return Module(**fields), cubin


def _location(fields: dict[str, Any] | None) -> ir.Location | None:
    if fields is None:
        return None
    start, stop = fields["columns"]
    return ir.Location(
        fields["file"], fields["line"], fields["text"], (start, stop), _location(fields["caller"])
    )
