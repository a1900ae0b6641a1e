"""Keeps a fault of `ptxas` out of the machine code.

`ptxas` (seen from 12.6 to 13.0) fuses a signed min or max, a max with zero, and a test of whether the result
equals an operand into one `VIMNMX.RELU` with a predicate result. On Hopper that predicate is wrong. Compilers
find minima in selects, branches and bit tricks, so no way of writing the C++ rules it out.
"""

from __future__ import annotations

import re
import struct

import numpy as np

_START = r"(@!?%?\w+\s+|)(?<![.\w])"  # an instruction's predicate, if any; `atom.min` is another instruction
_EXTREME = re.compile(_START + r"(min|max)\.s(16|32)\s+([^,]+),\s*([^,]+),\s*([^;]+);")
_EQUALITY = re.compile(_START + r"setp\.(eq|ne)\.[bsu](16|32)\s+([^,]+),\s*([^,]+),\s*(?!0;)([^,;\s]+);")
_EXECUTABLE = 4  # among an ELF section's flags
# In the two words of an instruction, from sm_90 on.
_OPCODE, _VIMNMX = 0x1FF, 0x048
_RELU, _NO_PREDICATES = 1 << 12, 0x3F << 17


def is_invited(ptx: str) -> bool:
    """Whether a signed max with zero takes the result of a signed min or max."""
    found = _EXTREME.findall(ptx)
    results = {result for *_, result, _, _ in found}
    return any(kind == "max" and "0" in (a, b) and results & {a, b} for _, kind, _, _, a, b in found)


def is_present(cubin: bytes) -> bool:
    """Whether machine code for sm_90 or later holds the instruction."""
    table, size, count = struct.unpack_from("<Q10xHH", cubin, 0x28)
    for header in range(table, table + size * count, size):
        flags, offset, nbytes = struct.unpack_from("<8xQ8xQQ", cubin, header)
        if flags & _EXECUTABLE:
            low, high = np.frombuffer(cubin, "<u8", nbytes // 8, offset).reshape(-1, 2).T
            is_fused = (high & _RELU != 0) & (high & _NO_PREDICATES != _NO_PREDICATES)
            if np.any(is_fused & (low & _OPCODE == _VIMNMX)):
                return True
    return False


def avoided(ptx: str) -> str:
    """The same program, with signed minima and maxima by way of unsigned ones, and equality by way of xor."""

    def unsigned(match: re.Match[str]) -> str:
        guard, kind, bits, result, a, b = match.groups()
        sign = f"{1 << int(bits) - 1:#x}"
        return (
            f"{{.reg .b{bits} %flipped<2>; xor.b{bits} %flipped0, {a}, {sign}; "
            f"xor.b{bits} %flipped1, {b}, {sign}; {kind}.u{bits} %flipped0, %flipped0, %flipped1; "
            f"{guard}xor.b{bits} {result}, %flipped0, {sign};}}"
        )

    by_xor = r"{.reg .b\3 %unlike; xor.b\3 %unlike, \5, \6; \1setp.\2.b\3 \4, %unlike, 0;}"
    return _EQUALITY.sub(by_xor, _EXTREME.sub(unsigned, ptx))
