"""The intermediate representation: structured SSA, with a source location on every operation."""

from tilewright.ir import dtypes
from tilewright.ir.auto import Auto
from tilewright.ir.builder import INDEX, Builder, as_value, constant
from tilewright.ir.combine import Combine
from tilewright.ir.dtypes import DType
from tilewright.ir.errors import ArgumentError, CompileError, DeviceError, Error, ExecutionError, Location
from tilewright.ir.facts import Facts
from tilewright.ir.native import Native
from tilewright.ir.nodes import (
    Block,
    Const,
    EarlyStart,
    Kernel,
    Number,
    Op,
    Options,
    Shape,
    Type,
    Value,
    is_const,
    tile_type,
)
from tilewright.ir.ops import Level
from tilewright.ir.printer import Names, format_kernel, format_shape
from tilewright.ir.remaps import Digit, Fence, Merge, Remap
from tilewright.ir.rewrite import (
    Rewriter,
    accesses,
    carried,
    flowing_into,
    remove_dead_code,
    replace_ops,
    tensors_touched,
    users_of,
)
from tilewright.ir.verify import MalformedIR, unawaited_reads, verify
from tilewright.ir.views import Axis, View, arguments_behind, sizes_of, strides_of

__all__ = [
    "INDEX",
    "ArgumentError",
    "Auto",
    "Axis",
    "Block",
    "Builder",
    "Combine",
    "CompileError",
    "Const",
    "DType",
    "DeviceError",
    "Digit",
    "EarlyStart",
    "Error",
    "ExecutionError",
    "Facts",
    "Fence",
    "Kernel",
    "Level",
    "Location",
    "MalformedIR",
    "Merge",
    "Names",
    "Native",
    "Number",
    "Op",
    "Options",
    "Remap",
    "Rewriter",
    "Shape",
    "Type",
    "Value",
    "View",
    "accesses",
    "arguments_behind",
    "as_value",
    "carried",
    "constant",
    "dtypes",
    "flowing_into",
    "format_kernel",
    "format_shape",
    "is_const",
    "remove_dead_code",
    "replace_ops",
    "sizes_of",
    "strides_of",
    "tensors_touched",
    "tile_type",
    "unawaited_reads",
    "users_of",
    "verify",
]  # fmt: skip
