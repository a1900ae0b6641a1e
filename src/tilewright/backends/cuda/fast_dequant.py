"""Small integers as 16-bit floats, two at a time and with no conversion instruction.

Under the exponent that makes its last bit worth 1, a mantissa reads as a power of two plus itself.
So the integers are put into two such mantissas, and one subtraction converts both.
"""

from __future__ import annotations

from typing import NamedTuple

from tilewright import ir
from tilewright.backends.expressions import C_TYPES, bare, total
from tilewright.backends.simt.role import Reader, Role
from tilewright.ir.scalars import convert
from tilewright.passes.layout.register_layouts import Layout

ONES = {ir.dtypes.float16: 0x3C003C00, ir.dtypes.bfloat16: 0x3F803F80}
_MANTISSA_BITS = {ir.dtypes.float16: 10, ir.dtypes.bfloat16: 7}
_MAX_DEPTH = 12  # of the search for a bit field, which doubles at each `select`


def words(role: Role, value: ir.Value, dtype: ir.DType, layout: Layout, term: float = 0) -> Reader | None:
    """Reads pairs of `value + term` as `dtype`, if `value` was cast from integers that fit a mantissa."""
    while (cast := value.made_by("cast")) and value.dtype in (dtype, ir.dtypes.float32):
        value = cast.operands[0]
    (low, high, _), unit = value.facts, 1 << _MANTISSA_BITS[dtype]
    if not value.dtype.is_integer or high - low >= unit or abs(low) > unit:
        return None
    offset = low + term - unit
    if term % 1 or abs(term) > unit or convert(offset, dtype) != offset:
        return None
    exponents = f"{ONES[dtype] + _MANTISSA_BITS[dtype] * unit * 0x10001:#x}"
    mantissas = _fields(role, value, layout, exponents) or _elements(role, value, layout, exponents)
    type = C_TYPES[dtype]
    offsets = f"pair_{type}({float(offset)}f, {float(offset)}f)"
    return lambda i: f"fma_{type}x2({mantissas(i)}, {ONES[dtype]:#x}, {offsets})"


def _elements(role: Role, value: ir.Value, layout: Layout, exponents: str) -> Reader:
    read, low = role.reader(value, layout), value.facts.low
    return lambda i: f"(u32)({read(i)} - {low}) | (u32)({read(total([i, '1']))} - {low}) << 16 | {exponents}"


def _fields(role: Role, value: ir.Value, layout: Layout, exponents: str) -> Reader | None:
    """Where neighbours are bit fields of one word, adding a shifted copy puts both in their places."""
    centring = value.made_by("add", "sub")
    may_wrap = value.facts[:2] == value.dtype.bounds
    if centring and isinstance(centring.operands[1], ir.Const) and not may_wrap:
        value = centring.operands[0]  # the subtraction takes the constant over
    width = value.facts.high.bit_length()
    if value.facts.low != 0 or width > 8 or not layout.registers or layout.registers[0].size % 2:
        return None
    bits = _Bits.of(role, value, layout, width)
    if bits is None or bits.word("0") != bits.word("1"):
        return None
    is_byte = str(bits.source.facts.fits(ir.dtypes.uint8)).lower()

    def pair(i: str) -> str:
        shifts = ", ".join(bare(bits.shift(register)) for register in (i, total([i, "1"])))
        return f"two_fields<{width}, {is_byte}>((u32){bits.word(i)}, {shifts}, {exponents})"

    return pair


class _Bits(NamedTuple):
    """A tile whose low bits are those of `word >> shift`. The words are elements of `source`."""

    source: ir.Value
    word: Reader
    shift: Reader

    @staticmethod
    def of(role: Role, value: ir.Value, layout: Layout, width: int, depth: int = 0) -> _Bits | None:
        if value not in role.layouts or not value.dtype.is_integer or depth > _MAX_DEPTH:
            return None
        own = role.layouts[value]
        if (bits := _Bits._in_own_layout(role, value, own, width, depth + 1)) is None:
            return None
        register = role.renumbering(layout, own, value.shape)
        return _Bits(bits.source, lambda i: bits.word(register(i)), lambda i: bits.shift(register(i)))

    @staticmethod
    def _in_own_layout(role: Role, value: ir.Value, layout: Layout, width: int, depth: int) -> _Bits | None:
        name, xs = (value.op.name, value.op.operands) if value.op else ("", [])
        if name == "reshape" and xs[0] in role.layouts:
            return _Bits.of(role, xs[0], role.layouts[xs[0]], width, depth)
        is_mask = name == "and" and isinstance(xs[1], ir.Const) and (xs[1].value + 1) % (1 << width) == 0
        if is_mask or name in ("broadcast", "cast"):
            return _Bits.of(role, xs[0], layout, width, depth)
        if name == "select":
            choice = role.reader(xs[0], layout)
            a, b = (_Bits.of(role, x, layout, width, depth) for x in xs[1:])
            if a is None or b is None or a.source is not b.source or a.word("i") != b.word("i"):
                return None
            return a._replace(shift=lambda i: f"({choice(i)} ? {a.shift(i)} : {b.shift(i)})")
        if name == "shr" and 0 <= xs[1].facts.low <= xs[1].facts.high <= 32 - width:
            return _Bits(xs[0], role.reader(xs[0], layout), role.reader(xs[1], layout))
        return _Bits(value, role.reader(value, layout), lambda _: "0")
