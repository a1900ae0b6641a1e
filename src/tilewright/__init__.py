"""Tilewright: a tile language for GPU kernels, embedded in Python."""

import typing as _typing
from math import inf, nan

__version__ = "0.1.0"

from tilewright.frontend import other_names as _other_names
from tilewright.ir.dtypes import (
    DType,
    bfloat16,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from tilewright.ir.dtypes import bool_ as bool
from tilewright.ir.errors import ArgumentError, CompileError, DeviceError, Error, ExecutionError
from tilewright.language.arithmetic import fma, where
from tilewright.language.arrays import Tensor, Tile
from tilewright.language.asynchronous import copy_async, copy_wait, mma_async, mma_wait
from tilewright.language.auto import auto
from tilewright.language.bits import bit_matmul, bit_planes, packed_matmul
from tilewright.language.dot import matmul
from tilewright.language.early import start_early
from tilewright.language.events import events, ring
from tilewright.language.indexing import take_along_axis
from tilewright.language.launches import block_index, launch, persistent, role, shared, sm_count
from tilewright.language.loops import Span, parallel, tiles, unroll
from tilewright.language.masked import store
from tilewright.language.maths import (
    abs,
    cdiv,
    ceil,
    clip,
    cos,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    maximum,
    minimum,
    popcount,
    reciprocal,
    round,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tanh,
)
from tilewright.language.memory import (
    GB,
    KB,
    MB,
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_exchange,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xor,
    workspace,
)
from tilewright.language.natives import native
from tilewright.language.random import rand, randn, random_bits
from tilewright.language.reductions import (
    all,
    any,
    argmax,
    argmin,
    argsort,
    max,
    mean,
    min,
    prod,
    sort,
    sum,
    topk,
    var,
)
from tilewright.language.remaps import pad
from tilewright.language.scans import cummax, cummin, cumprod, cumsum, reduce, scan
from tilewright.language.shapes import (
    arange,
    broadcast_to,
    concatenate,
    flip,
    full,
    ones,
    stack,
    transpose,
    zeros,
    zeros_like,
)
from tilewright.language.signals import notify, wait
from tilewright.passes.remarks import Remark
from tilewright.runtime.executors import Compiled
from tilewright.runtime.jit import Kernel, inline, jit
from tilewright.runtime.user_warnings import PerformanceWarning
from tilewright.tuning.kernel import autotune

__all__ = [
    "GB",
    "KB",
    "MB",
    "ArgumentError",
    "CompileError",
    "Compiled",
    "DType",
    "DeviceError",
    "Error",
    "ExecutionError",
    "Kernel",
    "PerformanceWarning",
    "Remark",
    "Span",
    "Tensor",
    "Tile",
    "abs",
    "all",
    "any",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "atomic_add",
    "atomic_and",
    "atomic_cas",
    "atomic_exchange",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_xor",
    "auto",
    "autotune",
    "bfloat16",
    "bit_matmul",
    "bit_planes",
    "block_index",
    "bool",
    "broadcast_to",
    "cdiv",
    "ceil",
    "clip",
    "concatenate",
    "copy_async",
    "copy_wait",
    "cos",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "erf",
    "events",
    "exp",
    "exp2",
    "expm1",
    "flip",
    "float8_e4m3fn",
    "float8_e5m2",
    "float16",
    "float32",
    "float64",
    "floor",
    "fma",
    "full",
    "inf",
    "inline",
    "int8",
    "int16",
    "int32",
    "int64",
    "isfinite",
    "isinf",
    "isnan",
    "jit",
    "launch",
    "log",
    "log1p",
    "log2",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "mma_async",
    "mma_wait",
    "nan",
    "native",
    "notify",
    "ones",
    "packed_matmul",
    "pad",
    "parallel",
    "persistent",
    "popcount",
    "prod",
    "rand",
    "randn",
    "random_bits",
    "reciprocal",
    "reduce",
    "ring",
    "role",
    "round",
    "rsqrt",
    "scan",
    "shared",
    "sigmoid",
    "sin",
    "sm_count",
    "sort",
    "sqrt",
    "stack",
    "start_early",
    "store",
    "sum",
    "take_along_axis",
    "tanh",
    "tiles",
    "topk",
    "transpose",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unroll",
    "var",
    "wait",
    "where",
    "workspace",
    "zeros",
    "zeros_like",
]  # fmt: skip

if not _typing.TYPE_CHECKING:  # a type checker would take any name for valid

    def __getattr__(name: str) -> _typing.NoReturn:
        advice = _other_names.NAMES.get(name, "")
        raise AttributeError(f"module 'tilewright' has no attribute '{name}'" + (advice and f". {advice}"))
