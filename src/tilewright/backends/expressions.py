"""Elementwise operations as C++ expressions. The helpers that they name are each back end's to define."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tilewright import ir
from tilewright.ir import dtypes
from tilewright.ir.ops import COMPARISONS, FLOAT_UNARY, FLUSHING

C_TYPES = {
    dtypes.bool_: "bool", dtypes.int8: "i8", dtypes.int16: "i16", dtypes.int32: "int", dtypes.int64: "i64",
    dtypes.uint8: "u8", dtypes.uint16: "u16", dtypes.uint32: "u32", dtypes.uint64: "u64",
    dtypes.float8_e4m3fn: "e4m3", dtypes.float8_e5m2: "e5m2", dtypes.float16: "f16", dtypes.bfloat16: "bf16",
    dtypes.float32: "float", dtypes.float64: "double",
}  # fmt: skip
_SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^", "shl": "<<",
    "shr": ">>", "floordiv": "/", "mod": "%",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
_INTEGER_HELPERS = {
    "floordiv": "floor_div", "mod": "floor_mod", "pow": "integer_power", "shl": "shift_left",
    "shr": "shift_right", "min": "lesser", "max": "greater",
}  # fmt: skip
_FLOAT_HELPERS = {"floordiv": "float_div", "mod": "float_mod", "min": "lesser", "max": "greater"}
_LIBM = {name: name for name in FLOAT_UNARY} | {"round": "rint", "abs": "fabs", "pow": "pow", "fma": "fma"}
_FLOAT32_HELPERS = FLUSHING | {"min", "max", "reciprocal", "fma_odd"}


def c_type(value: ir.Value) -> str:
    """The type that holds a value. An int64 whose facts allow it is kept in 32 bits."""
    is_small = value.dtype is dtypes.int64 and value.facts.fits(dtypes.int32)
    return "int" if is_small else C_TYPES[value.dtype]


def exact(value: ir.Value, text: str) -> str:
    """The value's expression in the full width of its dtype."""
    return text if c_type(value) == C_TYPES[value.dtype] else f"(i64){text}"


def literal(const: ir.Const) -> str:
    number, dtype, type = const.value, const.dtype, c_type(const)
    if dtype is dtypes.bool_:
        return str(bool(number)).lower()
    if (
        dtype.is_narrow_float
        or not math.isfinite(number)
        or (dtype.kind == "int" and number in (-(1 << 31), -(1 << 63)))
    ):
        bits = np.array(number, dtype.numpy).view(f"u{dtype.itemsize}")
        return f"from_bits<{type}>({int(bits):#x})"
    if dtype.is_float:
        text = f"{np.float32(number)!s}f" if dtype is dtypes.float32 else repr(float(number))
    else:
        text = {"int": "{}", "u32": "{}u", "u64": "(u64){}u"}.get(type, f"({type}){{}}").format(number)
    return f"({text})" if text[0] == "-" else text


def bare(text: str) -> str:
    """An expression without the parentheses around the whole of it."""
    depth = 0
    for at, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return text[1:-1] if 0 < at == len(text) - 1 else text
    return text


def convert(text: str, source: ir.DType, target: ir.DType, type: str = "") -> str:
    type = type or C_TYPES[target]
    if source.is_narrow_float:
        text, source = f"widen_{C_TYPES[source]}({bare(text)})", dtypes.float32
    if target.is_narrow_float:
        return f"to_{type}({bare(text) if source is dtypes.float32 else f'(float){text}'})"
    if target is dtypes.bool_:
        return f"({text} != 0)"
    if source.is_float and not target.is_float:
        text = f"truncate<{'u64' if target is dtypes.uint64 else 'i64'}>({bare(text)})"
    return text if source is target else f"({type}){text}"


def elementwise(name: str, operands: Sequence[ir.Value], texts: Sequence[str], result: ir.Value) -> str:
    """An expression that binds as tightly as a cast does, given such expressions for the operands."""
    dtype = operands[-1].dtype
    match name:
        case "broadcast":
            return texts[0]
        case "cast":
            return convert(texts[0], dtype, result.dtype, c_type(result))
        case "bitcast":
            return f"bit_cast<{C_TYPES[result.dtype]}>({bare(exact(operands[0], texts[0]))})"
        case "select":
            choice = "({} ? {} : {})".format(*texts)
            return f"({c_type(result)}){choice}" if dtype.is_integer and dtype.itemsize < 4 else choice
    if name in COMPARISONS:
        return f"({texts[0]} {_SYMBOLS[name]} {texts[1]})"
    if dtype.is_float:
        return _on_floats(name, texts, dtype)
    if dtype is dtypes.bool_:
        symbol = {"and": "&", "min": "&", "or": "|", "max": "|", "xor": "!="}.get(name)
        return f"(bool)({texts[0]} {symbol} {texts[1]})" if symbol else f"(!{texts[0]})"
    return _on_integers(name, operands, texts, result)


def _on_floats(name: str, texts: Sequence[str], dtype: ir.DType) -> str:
    arguments, is_single = ", ".join(map(bare, texts)), dtype is dtypes.float32
    if name in _FLOAT32_HELPERS and is_single:
        return f"{name}_f32({arguments})"
    if name == "reciprocal":
        return f"(1 / {texts[0]})"
    if name in _LIBM:
        return f"{_LIBM[name]}{'f' * is_single}({arguments})"
    if name in _FLOAT_HELPERS:
        return f"{_FLOAT_HELPERS[name]}<{C_TYPES[dtype]}>({arguments})"
    return f"(-{texts[0]})" if name == "neg" else f"({texts[0]} {_SYMBOLS[name]} {texts[1]})"


def _on_integers(name: str, operands: Sequence[ir.Value], texts: Sequence[str], result: ir.Value) -> str:
    dtype, types = result.dtype, {c_type(x) for x in [*operands, result]}
    type = types.pop() if len(types) == 1 else C_TYPES[dtype]
    a, b = operands[0].facts, operands[-1].facts
    is_plain = {
        "floordiv": a.low >= 0 and b.low > 0,
        "mod": a.low >= 0 and b.low > 0,
        "shr": b.low >= 0 and b.high < (32 if type == "int" else 8 * dtype.itemsize),
    }
    if name == "popcount":
        return f"({c_type(result)})count_bits(bits_of(({C_TYPES[dtype]}){texts[0]}))"
    if name == "mul" and dtype is dtypes.uint64 and a.fits(dtypes.uint32) and b.fits(dtypes.uint32):
        return f"multiply_wide({', '.join(map(bare, texts))})"
    if name == "abs":
        return f"magnitude<{C_TYPES[dtype]}>({bare(texts[0])})"
    if name in _INTEGER_HELPERS and not is_plain.get(name):
        wide = C_TYPES[dtype] if name in ("shl", "shr") else type
        return f"{_INTEGER_HELPERS[name]}<{wide}>({', '.join(map(bare, texts))})"
    # Signed overflow is undefined in C, so what may wrap is computed unsigned.
    may_wrap = name in ("add", "sub", "mul", "neg") and result.facts[:2] == dtype.bounds
    working = ("u64" if dtype.itemsize == 8 else "u32") if may_wrap else type
    xs = [
        text if c_type(x) == working else f"({working}){text}"
        for x, text in zip(operands, texts, strict=True)
    ]
    text = (
        f"({ {'neg': '0 - ', 'not': '~'}[name] }{xs[0]})"
        if len(xs) == 1
        else f"({xs[0]} {_SYMBOLS[name]} {xs[1]})"
    )
    return text if working == c_type(result) and dtype.itemsize >= 4 else f"({c_type(result)}){text}"


def guarded(conditions: list[str], statement: str) -> str:
    return f"if ({' && '.join(conditions)}) {statement}" if conditions else statement


def total(terms: Sequence[str]) -> str:
    """A sum of terms, any of which may be 0."""
    kept = [term for term in terms if term != "0"]
    return f"({' + '.join(kept)})" if len(kept) > 1 else kept[0] if kept else "0"


def times(text: str, factor: int | str) -> str:
    if "0" in (text, str(factor)):
        return "0"
    if text.isdigit() and isinstance(factor, int):
        return str(int(text) * factor) if factor > 0 else f"({int(text) * factor})"
    return text if str(factor) == "1" else f"({text} * {factor})"


def digit(number: str, weight: int, size: int, bound: int) -> str:
    """`number // weight % size`, for a number below `bound`."""
    if number.isdigit():
        return str(int(number) // weight % size)
    text = number + (f" / {weight}" if weight > 1 else "") + (f" % {size}" if weight * size < bound else "")
    return text if text == number else f"({text})"
