"""Remarks: what the compiler did with each part of a kernel, and why it did no better.

A check that refuses a fast path gives a `Miss`, and the pass that asked notes it in `Misses`. What was done
is read from the final IR by `passes.explain`, which looks up a miss only where the IR shows the slow path.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, get_args

from tilewright import ir

Kind = Literal["kernel", "launch", "loop", "load", "shared", "dot", "store", "atomic"]
# What can be missed: a copy that starts early, several stages, overlap with MMAs, an operand in registers.
Topic = Literal["async", "stages", "overlap", "registers"]
Line = tuple[str, int]  # a file, and a line in it


@dataclass(frozen=True)
class Miss:
    """Why a fast path was refused, and what the author can change, if anything. Both are whole sentences."""

    reason: str
    advice: str = ""


class Misses(dict[tuple[ir.Location | None, str, Topic], Miss]):
    """Passes copy operations, so a miss is filed under what the copies keep: their location and tensor."""

    def note(self, op: ir.Op, topic: Topic, miss: Miss) -> None:
        self.setdefault((op.location, tensor_name(op), topic), miss)

    def why(self, op: ir.Op, topic: Topic) -> Miss | None:
        return self.get((op.location, tensor_name(op), topic))


def tensor_name(op: ir.Op) -> str:
    """The name of the tensor that an operation itself reads or writes; empty if there is none."""
    return next((base.name or "a workspace" for base in ([] if op.blocks else ir.tensors_touched([op]))), "")


@dataclass(frozen=True)
class Remark:
    """What the compiler did with one part of a kernel. A `reason` says why it did no better."""

    file: str
    line: int
    kind: Kind
    how: str
    text: str
    tensors: tuple[str, ...] = ()
    stages: int | None = None
    vector_bytes: int | None = None
    overlapped: bool = False
    """Whether an MMA stays in flight while this loop goes on, or while this store is made."""
    reason: str = ""
    advice: str = ""
    callers: tuple[Line, ...] = ()
    """For a line of an inlined helper, the calls that led to it, innermost first."""

    def __str__(self) -> str:
        here, *callers = (f"{os.path.basename(file)}:{line}" for file, line in _lines(self))
        subject = f"{self.kind} of {', '.join(self.tensors)}" if self.tensors else self.kind
        called = f" (called from {', '.join(callers)})" if callers else ""
        details = [f"    {label}: {x}" for label, x in (("why", self.reason), ("try", self.advice)) if x]
        return "\n".join([f"{here}: {subject}{called}: {self.text}", *details])


def remark(
    location: ir.Location | None,
    kind: Kind,
    how: str,
    text: str,
    miss: Miss | None = None,
    *,
    tensor: str = "",
    **fields: Any,
) -> Remark:
    lines = []
    while location:
        lines.append((location.file, location.line))
        location = location.caller
    (file, line), *callers = lines or [("<unknown>", 0)]
    fields |= asdict(miss) if miss else {}
    return Remark(file, line, kind, how, text, (tensor,) if tensor else (), callers=tuple(callers), **fields)


def dot_sizes(dot: ir.Op) -> str:
    """M x N x K and the operands' type, of a `dot` or an `mma`."""
    (m, n), (left, right) = dot.result.shape, dot.operands[:2]
    return f"{m} x {n} x {right.shape[0]} in {left.dtype}"


def merged(remarks: Iterable[Remark]) -> tuple[Remark, ...]:
    """In the order of the source. Those that say the same of one line become one, as for unrolled code."""
    tensors: dict[Remark, dict[str, None]] = {}
    for one in remarks:
        tensors.setdefault(replace(one, tensors=()), {}).update(dict.fromkeys(one.tensors))
    whole = [replace(one, tensors=tuple(sorted(names))) for one, names in tensors.items()]
    whole.sort(key=lambda one: get_args(Kind).index(one.kind))
    return tuple(sorted(whole, key=lambda one: [line for _, line in reversed(_lines(one))]))


def _lines(one: Remark) -> list[Line]:
    return [(one.file, one.line), *one.callers]
