"""Executors: each compiles and runs kernels on one kind of device. This module has what they share."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tilewright import ir
from tilewright.backends.launching import Launcher
from tilewright.passes import Chip
from tilewright.passes.remarks import Remark
from tilewright.runtime.arguments import Array

Program = Callable[[Sequence[ir.Number], Sequence[Array]], Launcher]  # takes slots and arrays like a call's


class Executor(Protocol):
    """One way to run kernels on one device."""

    sm_count: int
    chip: Chip  # for which `tw.auto` chooses

    def load(self, kernel: ir.Kernel) -> Program: ...

    def synchronize(self) -> None: ...


@dataclass(frozen=True)
class Compiled:
    """A kernel compiled for an architecture. With several launches, each figure is the greatest."""

    target: str
    registers: int
    shared_bytes: int
    spills: int
    """Bytes that each thread stores to local memory for want of registers."""
    warnings: tuple[str, ...]
    """What the assembler says it had to slow down, such as MMAs that it serialised."""
    remarks: tuple[Remark, ...] = field(repr=False)
    """What the compiler did with each loop, load, store and dot, and why it did no better."""
    ir: str = field(repr=False)
    scheduled_ir: str = field(repr=False)
    source: str = field(repr=False)
    ptx: str = field(repr=False)


def is_debugging() -> bool:
    return os.environ.get("TILEWRIGHT_DEBUG", "") not in ("", "0")


def debug_guard(name: Callable[[object], str]) -> str:
    """An expression that is true while debug mode is as it is now. Every launch evaluates it."""
    # The dict behind os.environ answers far sooner than os.environ does.
    if (data := getattr(os.environ, "_data", None)) is None:
        return f"{name(is_debugging)}() is {is_debugging()}"
    if (key := os.environ.encodekey("TILEWRIGHT_DEBUG")) in data:
        return f"{name(data)}.get({name(key)}) == {name(data[key])}"
    return f"{name(key)} not in {name(data)}"


def written_arguments(kernel: ir.Kernel) -> list[int]:
    """The places, among a call's arrays, of those that the kernel writes."""
    return sorted(ir.arguments_behind(ir.tensors_touched(kernel.body.ops, written=True)))
