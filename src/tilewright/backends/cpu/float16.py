"""Widens float16 with the processor's own instruction, which C compilers do not use in a vectorised loop."""

from __future__ import annotations

from tilewright import ir
from tilewright.backends.cpu.function import Function, Tile, place_of
from tilewright.ir import dtypes

_MAX_BYTES = 128 << 10  # a larger copy costs more than converting by hand inside the loop that uses it
_X86 = '"vcvtph2ps %1, %0" : "=v"(wide) : "v"(narrow)'
_ASSEMBLY = {"avx512": _X86, "avx2": _X86, "neon": '"fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(narrow)'}
_HELPER = """INLINE void widen_vector(float *to, const f16 *from) {{
  f16 narrow __attribute__((vector_size({half})));
  float wide __attribute__((vector_size({whole})));
  memcpy(&narrow, from, sizeof narrow);
  __asm__({assembly});
  memcpy(to, &wide, sizeof wide);
}}"""


def widened(f: Function, op: ir.Op) -> Tile | None:
    """The result of a cast, if it is from rows of float16 in memory to whole vectors of float32."""
    (x,), result, instructions = op.operands, op.result, f.unit.instructions
    if (x.dtype, result.dtype) != (dtypes.float16, dtypes.float32) or not x.shape or x.shape != result.shape:
        return None
    place, whole = f.tile(x).place, instructions.vector_bytes
    is_in_vectors = place is not None and place.strides[-1] == "1" and 4 * x.shape[-1] % whole == 0
    if (
        not place
        or not is_in_vectors
        or result.type.nbytes > _MAX_BYTES
        or instructions.family not in _ASSEMBLY
    ):
        return None
    text = _HELPER.format(half=whole // 2, whole=whole, assembly=_ASSEMBLY[instructions.family])
    name, tile = f.unit.helpers.define("widen_vector", text), f.allocate(result)
    with f.pieces(x.shape, whole // 4) as index:
        f.line(f"{name}(&{place_of(tile).at(index)}, &{place.at(index)});")
    return tile
