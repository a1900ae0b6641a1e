"""`dot` as a packed GEMM or a GEMV: chooses the instruction and the blocking, and fills in the templates."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from string import Template

from tilewright import ir
from tilewright.backends.cpu.function import Function, Rule, place_of
from tilewright.backends.cpu.helpers import Helpers, header
from tilewright.backends.cpu.instructions import InstructionSet
from tilewright.backends.expressions import C_TYPES, bare, convert
from tilewright.ir import dtypes
from tilewright.ir.integers import ceil_div, round_up

_PANEL_BYTES = 32 << 10  # a panel of B stays in the L1 cache while the rows of A pass
_MAX_WORDS = 256  # along K; deeper panels would save little more of the traffic to the accumulator
_A_BYTES = 96 << 10  # packed at once, which stay in the L2 cache while the panels of B pass
_MAX_COLUMNS = 512  # packed at once
_PREFETCHED_BYTES = 160 << 10  # larger operands would push the ones in use out of the L2 cache
_STREAMS = 8  # rows of B that are read side by side; each may fall in the same set of the L1 cache
_UNROLLED = 4
_MAX_GEMV_LINES = 8
_MAX_ROWS_IN_PLACE = 8  # with more, B is used often enough to be worth packing
MACROS = {
    "UNROLL": """#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif""",
    "SHUFFLE": """#ifdef __clang__
#define SHUFFLE(index, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(index, a, b, ...) \\
  __builtin_shuffle(a, b, (index __attribute__((vector_size(sizeof a)))){__VA_ARGS__})
#endif""",
}


@dataclass(frozen=True)
class _DotInstruction:
    """A statement that adds to each lane of `sums` the `group` products of that lane of `a` and `b`."""

    step: str
    group: int = 1
    flips_sign: bool = False


def _dot_instruction(instructions: InstructionSet, source: ir.DType, result: ir.DType) -> _DotInstruction:
    family, extensions = instructions.family, instructions.extensions
    is_byte, is_signed = source.is_integer and source.itemsize == 1, source.kind == "int"

    def arm(text: str) -> str:
        return f'__asm__("{text}" : "+w"(sums) : "w"(a), "w"(b))'

    def x86(name: str, first: str = "a", second: str = "b") -> str:
        return f'__asm__("{name} %2, %1, %0" : "+v"(sums) : "v"({first}), "v"({second}))'

    if family == "neon":
        if source is dtypes.bfloat16 and "bf16" in extensions:
            return _DotInstruction(arm("bfdot %0.4s, %1.8h, %2.8h"), 2)
        if is_byte and "dotprod" in extensions:
            return _DotInstruction(arm(f"{'s' if is_signed else 'u'}dot %0.4s, %1.16b, %2.16b"), 4)
        if result.is_float:
            return _DotInstruction(
                arm("fmla %0.{0}, %1.{0}, %2.{0}".format("4s" if result.itemsize == 4 else "2d"))
            )
    elif family != "portable":
        if source is dtypes.bfloat16 and "bf16" in extensions:
            return _DotInstruction(x86("vdpbf16ps"), 2)
        if is_byte and "vnni" in extensions:
            name = "%{vex%} " * (family == "avx2") + "vpdpbusd"
            return _DotInstruction(x86(name, *("ab" if is_signed else "ba")), 4, flips_sign=True)
        if is_byte or source is dtypes.int16:
            return _DotInstruction('__asm__("vpmaddwd %2, %1, %0" : "=v"(a) : "v"(a), "v"(b)); sums += a', 2)
        if result.is_float:
            return _DotInstruction(x86("vfmadd231ps" if result.itemsize == 4 else "vfmadd231pd"))
    return _DotInstruction("sums += a * b")


def template(file: str) -> Template:
    return Template(header(file).partition("\n\n")[2].strip())


def _packer(source: ir.DType, result: ir.DType, group: int, flip: str, **fields: object) -> str:
    name, bits = fields["name"], 32 // group
    adjacent = f"{name}_word(from + w * {group}, 1, {group})"
    if group > 1 and bits == 8 * source.itemsize:
        adjacent = f"((const u32 __attribute__((aligned(1))) *)from)[w]{flip}"
    insert = f"= {convert('x', source, result)}" if group == 1 else f"|= (u32)(u{bits})x << {bits} * g"
    return template("gemm_pack.h").substitute(
        fields, type=C_TYPES[source], group=group, insert=insert, adjacent=adjacent, flip=flip
    )


def _define(
    op: ir.Op, reads_b_in_place: bool, instructions: InstructionSet, helpers: Helpers
) -> tuple[str, int]:
    """The function for a `dot` like this one, and the bytes that it needs for packing."""
    (a, b), result = op.operands[:2], op.result.dtype
    (m, k), n = a.shape, b.shape[1]
    instruction, itemsize = _dot_instruction(instructions, a.dtype, result), result.itemsize
    lanes = instructions.vector_bytes // itemsize
    across = ceil_div(n, lanes)
    vectors = ceil_div(across, ceil_div(across, instructions.registers // 8))
    width, height = vectors * lanes, 6 if vectors > 2 or instructions.registers < 32 else 8
    most = _STREAMS if reads_b_in_place else min(_PANEL_BYTES // (width * itemsize), _MAX_WORDS)
    words = min(round_up(ceil_div(k, instruction.group), lanes), max(most - most % lanes, lanes))
    rows = round_up(min(m, round_up(_A_BYTES // (words * itemsize), math.lcm(height, width))), width)
    columns = round_up(n if reads_b_in_place else min(n, _MAX_COLUMNS), width)
    # With 16 registers a step has so few multiplications that the loop's own instructions count.
    unrolled = _UNROLLED if instructions.registers < 32 and words >= 128 else 1
    prefetches = (
        not reads_b_in_place and (m + n) * words * instruction.group * a.dtype.itemsize <= _PREFETCHED_BYTES
    )
    name = f"gemm_{C_TYPES[a.dtype]}_{C_TYPES[b.dtype]}_{m}x{n}x{k}" + "_in_place" * reads_b_in_place
    sum = C_TYPES[result] if result.is_float else f"u{8 * itemsize}"
    common = {"word": sum if instruction.group == 1 else "u32", "words": words, "width": width}
    flip = "0x80808080u" if instruction.flips_sign else ""
    packers = [
        _packer(a.dtype, result, instruction.group, flip and f" ^ {flip}", name=f"{name}_a", **common),
        _packer(b.dtype, result, instruction.group, "", name=f"{name}_b", **common),
    ]
    low, high = (
        ", ".join(f"{i}, {i + lanes}" for i in range(first, first + lanes // 2)) for first in (0, lanes // 2)
    )
    text = template("gemm.h").substitute(
        common, name=name, sum=sum, a_type=C_TYPES[a.dtype], b_type=C_TYPES[b.dtype], step=instruction.step,
        group=instruction.group, flip=flip or "0", vector_bytes=instructions.vector_bytes, lanes=lanes,
        vectors=vectors, height=height, columns=n, max_rows=rows, max_columns=columns,
        reads_b_in_place=int(reads_b_in_place), prefetches=int(prefetches), unrolled=unrolled,
        index=f"u{8 * itemsize}", low_halves=low, high_halves=high, packers="\n\n".join(packers),
    )  # fmt: skip
    for macro in MACROS.items():
        helpers.define(*macro)
    helpers.define("Ahead", header("prefetch.h").strip())
    return helpers.define(name, text), itemsize * ((rows + columns) * words + max(words, rows) * width)


def _define_gemv(op: ir.Op, axis: int, instructions: InstructionSet, helpers: Helpers) -> tuple[str, int]:
    """The same, for a result that is short along `axis`."""
    (m, n), k, dtype = op.result.shape, op.operands[0].shape[1], op.result.dtype
    few, lanes = op.result.shape[axis], instructions.vector_bytes // dtype.itemsize
    name, depth = f"gemv_{C_TYPES[dtype]}_{m}x{n}x{k}_{axis}", round_up(k, lanes)
    text = template("gemv.h").substitute(
        name=name, type=C_TYPES[dtype], step=_dot_instruction(instructions, dtype, dtype).step, lanes=lanes,
        vector_bytes=instructions.vector_bytes, few=few, many=min(instructions.registers * 3 // 4 // few, 8),
        depth=depth, c_few=(n, 1)[axis], c_many=(1, n)[axis],
    )  # fmt: skip
    helpers.define("UNROLL", MACROS["UNROLL"])
    return helpers.define(name, text), few * depth * dtype.itemsize


def _dot(f: Function, op: ir.Op) -> None:
    a, b, extent, *acc = op.operands
    left, right = f.in_memory(a), f.in_memory(b)
    if acc and f.may_overwrite(acc[0], op) and place_of(f.tiles[acc[0]]).type == C_TYPES[op.result.dtype]:
        sums = replace(f.tiles[acc[0]], extents=None)
    else:
        sums = f.copied(op.result, f.reader(acc[0]) if acc else lambda _: "0")
    f.tiles[op.result] = sums
    (m, a_k), (b_k, n) = left.extents or map(str, a.shape), right.extents or map(str, b.shape)
    k = f.scalar(extent)
    for bound in dict.fromkeys([a_k, b_k]):
        if bound not in (f.scalar(extent), str(a.shape[1])):
            k = f"lesser_i64({k}, {bound})"
    instructions, helpers = f.unit.instructions, f.unit.helpers
    (a_at, a_m, a_step), (b_at, b_step, b_n) = (
        map(bare, (place_of(x).pointer, *place_of(x).strides)) for x in (left, right)
    )
    needs_no_packing = a.dtype.is_float and a.dtype is b.dtype is op.result.dtype
    # Adding up the lanes of each result pays only after some vectors of K.
    gemv_lines = min(a.shape[1] * a.dtype.itemsize // (2 * instructions.vector_bytes), _MAX_GEMV_LINES)
    if needs_no_packing and a.shape[0] <= gemv_lines and b_step == "1":
        name, nbytes = _define_gemv(op, 0, instructions, helpers)
        operands = [a_at, a_m, a_step, b_at, b_n, m, n]
    elif needs_no_packing and b.shape[1] <= gemv_lines and a_step == "1":
        name, nbytes = _define_gemv(op, 1, instructions, helpers)
        operands = [b_at, b_n, b_step, a_at, a_m, n, m]
    else:
        in_place = needs_no_packing and a.shape[0] <= _MAX_ROWS_IN_PLACE and b_n == "1"
        name, nbytes = _define(op, in_place, instructions, helpers)
        operands = [a_at, a_m, a_step, b_at, b_step, b_n, m, n]
    scratch = f.array(f.names.fresh("packed"), "char", nbytes)
    f.line(f"{name}((void *){place_of(sums).pointer}, {', '.join(operands)}, {k}, {scratch});")


RULES: dict[str, Rule] = {"dot": _dot}
