"""Refuses what Metal does not have, and takes the rest through the passes."""

from __future__ import annotations

from tilewright import ir, passes
from tilewright.ir import dtypes
from tilewright.ir.signals import SIGNALS
from tilewright.passes.target import METAL


def lower(kernel: ir.Kernel) -> passes.Lowered:
    _check(kernel)
    return passes.lower(kernel, METAL)


def _check(kernel: ir.Kernel) -> None:
    for op in kernel.body.walk():
        location = op.location or kernel.location
        if op.name == "launch":
            raise ir.CompileError(
                f"'{kernel.name}' is an explicit kernel, which the metal target cannot run",
                location,
                hint="Explicit kernels run on CUDA and in the simulator. Use tw.parallel, not tw.launch.",
            )
        if op.name in SIGNALS:
            name, hint = op.name.removesuffix("_until"), "Ranks run on CUDA, on the CPU and in the simulator."
            raise ir.CompileError(f"the metal target has no tw.{name}", location, hint=hint)
        if op.name == "print":
            hint = 'Run the kernel with .on("sim") on CPU tensors.'
            raise ir.CompileError("the metal target cannot print", location, hint=hint)
        if op.name == "atomic" and op.result.dtype.itemsize == 8:
            message = f"the metal target has no atomics on {op.result.dtype}"
            raise ir.CompileError(message, location, hint="Use a type of 32 bits.")
        if what := _needs_float64(op):
            raise ir.CompileError(
                f"the metal target has no float64, and {what}", location, hint="Use float32."
            )


def _needs_float64(op: ir.Op) -> str | None:
    for x in (x for x in op.results if x.dtype is dtypes.float64):
        if x.type.kind == "view":
            return f"'{ir.View.of(x).base.name or 'this workspace'}' has that type"
        if x.is_tile:
            return "this tile has that type"
    combine = op.attrs.get("combine")
    if combine and any(x.result.dtype is dtypes.float64 for x in combine.body.ops):
        return "this function computes in that type"
    if (
        op.name == "bitcast"
        and not op.result.host
        and dtypes.float64 in (op.result.dtype, op.operands[0].dtype)
    ):
        return "this needs the bits of one"
    return None
