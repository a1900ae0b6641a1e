"""Native blocks as device functions."""

from __future__ import annotations

import json

from tilewright import ir
from tilewright.backends.cuda.helpers import Helpers
from tilewright.backends.expressions import C_TYPES


def native_helper(op: ir.Op, helpers: Helpers) -> str:
    function: ir.Native = op.attrs["function"]
    bodies, result = dict(function.bodies), C_TYPES[op.result.dtype]
    if "cuda" in bodies:
        body = bodies["cuda"]
    elif "ptx" in bodies:
        outputs = _binding("=", "result_", op.result.dtype, op)
        inputs = [
            _binding("", name, x.dtype, op) for name, x in zip(function.parameters, op.operands, strict=True)
        ]
        statement = f"asm({json.dumps(bodies['ptx'])} : {outputs} : {', '.join(inputs)});"
        body = f"{result} result_;\n{statement}\nreturn result_;"
    else:
        raise ir.CompileError(f"the native function '{function.name}' has no cuda or ptx body", op.location)
    return helpers.define_native(op, body, "DEVICE")


def _binding(mode: str, name: str, dtype: ir.DType, op: ir.Op) -> str:
    if dtype.itemsize == 1:
        raise ir.CompileError(
            f"PTX has no registers for {dtype}", op.location, hint="Pass a type of 16 bits or more."
        )
    letter = {2: "h", 4: "f" if dtype.is_float else "r", 8: "d" if dtype.is_float else "l"}[dtype.itemsize]
    return f'"{mode}{letter}"({name}{".bits" * dtype.is_narrow_float})'
