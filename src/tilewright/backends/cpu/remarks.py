"""Remarks on a kernel for the CPU, which has no stages, shared memory or tensor cores to miss."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright import ir
from tilewright.backends.cpu.instructions import InstructionSet
from tilewright.passes.remarks import Remark, dot_sizes, remark


def explain(kernel: ir.Kernel, instructions: InstructionSet) -> Iterator[Remark]:
    for op in kernel.body.walk():
        if op.name == "parallel":
            yield remark(op.location, "launch", "threads", "a pool of threads takes a tile each at a time")
        elif op.name == "dot":
            text = f"{dot_sizes(op)}, from packed panels, in vectors of {instructions.vector_bytes} bytes"
            yield remark(op.location, "dot", "simd", text, vector_bytes=instructions.vector_bytes)
