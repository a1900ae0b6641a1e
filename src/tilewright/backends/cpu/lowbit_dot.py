"""`packed_dot`: int8 times low-bit numbers, which are unpacked in registers."""

from __future__ import annotations

from tilewright import ir
from tilewright.backends.cpu.function import Function, Place, Rule, place_of
from tilewright.backends.cpu.gemm import MACROS, template
from tilewright.backends.cpu.helpers import Helpers
from tilewright.backends.cpu.instructions import InstructionSet
from tilewright.backends.expressions import bare

_IN_FLIGHT = 8  # independent sums that keep the multipliers busy
_MAX_CHAINS = 4


def _step(instructions: InstructionSet) -> tuple[str, bool]:
    """A statement that adds the products of the bytes of `a` and `b` to `sums`; and if those have 16 bits."""
    family, extensions = instructions.family, instructions.extensions
    if "vnni" in extensions:
        name = "%{vex%} " * (family == "avx2") + "vpdpbusd"
        return f'__asm__("{name} %2, %1, %0" : "+v"(sums) : "v"(b), "v"(a))', False
    if "dotprod" in extensions:
        return '__asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b))', False
    if family in ("avx2", "avx512"):
        text = "vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
        return f'ints pairs; __asm__("{text}" : "+v"(sums), "=&v"(pairs) : "v"(b), "v"(a))', True
    even, odd = "((shorts)(a << 8) >> 8) * ((shorts)b & 255)", "((shorts)a >> 8) * ((shorts)b >> 8)"
    return f"sums = (ints)((shorts)sums + {even} + {odd})", True


def _define(op: ir.Op, instructions: InstructionSet, helpers: Helpers) -> str:
    (rows, columns), words, bits = op.result.shape, op.operands[1].shape[0], op.attrs["bits"]
    step, has_short_sums = _step(instructions)
    height = min(rows, instructions.registers // 2)
    chains = 1 if has_short_sums else min(1 << ((_IN_FLIGHT - 1) // height).bit_length(), _MAX_CHAINS)
    name = f"packed_dot_{bits}_{rows}x{columns}x{words}"
    text = template("lowbit_dot.h").substitute(
        name=name, step=step, has_short_sums=int(has_short_sums), bits=bits, rows=rows, columns=columns,
        words=words, height=height, chains=chains, unshifted=min(chains, 4 // bits),
        vector_bytes=instructions.vector_bytes, lanes=instructions.vector_bytes // 4,
    )  # fmt: skip
    helpers.define("UNROLL", MACROS["UNROLL"])
    return helpers.define(name, text)


def _in_rows(f: Function, value: ir.Value) -> Place:
    tile = f.in_memory(value)
    is_dense = value.shape[1] == 1 or place_of(tile).strides[1] == "1"
    return place_of(tile if is_dense else f.copied(value, tile.read))


def _packed_dot(f: Function, op: ir.Op) -> None:
    places = [_in_rows(f, x) for x in op.operands]
    sums = f.tiles[op.result] = f.allocate(op.result)
    operands = ", ".join(bare(x) for place in places for x in (place.pointer, place.strides[0]))
    f.line(f"{_define(op, f.unit.instructions, f.unit.helpers)}({place_of(sums).pointer}, {operands});")


RULES: dict[str, Rule] = {"packed_dot": _packed_dot}
