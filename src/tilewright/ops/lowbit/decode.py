"""Chooses the kernel and tile for a low-bit product with few rows, on a GPU.

In a chain, each kernel is placed on the multiprocessors while the one before it still runs, and the hardware
will put two or three of its blocks on one and none on others. A block that takes over half of something
prevents that. So that neighbours still fit together, a transformer's products take different things in turn:
those with a norm take shared memory, and those with a residual take registers.
"""

import functools
from typing import Any, NamedTuple

from torch import Tensor

import tilewright as tw
from tilewright.ir.integers import ceil_div, round_up
from tilewright.kernels.lowbit.binary import ANYHOW, Overlap
from tilewright.kernels.lowbit.exact import exact_gemv
from tilewright.kernels.lowbit.gemv import gemv
from tilewright.kernels.lowbit.layout import CHUNK, STRIP, Format
from tilewright.kernels.lowbit.staged import staged_gemv
from tilewright.ops.gemm import heuristics as dense_model
from tilewright.ops.gemm.heuristics import Chip

MOST_ROWS = 4  # each row reads the weights anew, so a tensor-core product soon wins
_MOST_CHUNKS = 256
_MOST_PIECES = 448  # strips times chunks: the counts of that many make the largest tile
_MOST_STRIPS = 8
_HELD_REGISTERS = 38_000  # of a multiprocessor's 65,536, for weights
_OVER_HALF_BYTES, _MOST_STAGED_BYTES = 116_736, 222_000
_OVER_HALF_REGISTERS, _UNDER_HALF_REGISTERS, _WORKING_REGISTERS = 136, 112, 64  # for each thread of 8 warps
# For each block, by the weights' bits: about what an H100's memory delivers in its own latency.
_BYTES_IN_FLIGHT = {1: 28_000, 2: 37_000}
_MOST_HELD = 48  # registers of weights; with more, the assembler puts off loading the vector
_SMALL_BYTES = 60_000
_ATTENTION_BLOCKS = 8
_SCRATCH_BYTES = 7000  # for the sums of warps


class Problem(NamedTuple):
    strips: int
    chunks: int
    form: Format
    has_gate: bool
    has_norm: bool
    has_residual: bool
    chip: Chip

    def registers(self, room: int) -> int:
        """That a strip of `room` chunks takes."""
        return 32 * (1 + self.has_gate) * room * (2 * self.form.bits + CHUNK // self.form.group)

    def nbytes(self, room: int) -> int:
        return STRIP * (1 + self.has_gate) * room * CHUNK // self.form.group * self.form.block_bytes


class Tiling(NamedTuple):
    strips: int
    warps: int
    is_staged: bool
    overlap: Overlap = ANYHOW
    least_blocks: int = 1
    window: int | None = None
    is_held: bool = False


def multiply(operands: tuple[Any, ...], form: Format, exact: bool, settled_norm: bool = False) -> None:
    """`operands` are the kernels' own."""
    x: Tensor = operands[0]
    chip, (chunks, ragged) = dense_model.chip_of(x.device), divmod(x.shape[1], CHUNK)
    if exact or ragged or chunks > _MOST_CHUNKS or chip.kind == "mps":
        return exact_gemv(*operands, form=form)
    has_gate, has_norm, has_residual = (operands[i] is not None for i in (3, 5, 6))
    problem = Problem(operands[1].shape[1], chunks, form, has_gate, has_norm, has_residual, chip)
    t = (x.shape[0] == 1 and _in_a_chain(problem)) or _alone(problem)
    tile = t.strips, round_up(chunks, t.warps)
    constants = {"form": form, "chunks": chunks, "tile": tile, "warps": t.warps, "overlap": t.overlap}
    if not t.is_staged:
        return _in_registers(t.warps)(*operands, **constants)
    staging = {"least_blocks": t.least_blocks, "window": t.window, "is_held": t.is_held}
    return staged_gemv(*operands, **constants, **staging, is_norm_settled=settled_norm and has_norm)


@functools.cache
def _in_registers(warps: int) -> tw.Kernel:
    return tw.jit(warps=warps)(gemv)


def _in_a_chain(p: Problem) -> Tiling | None:
    """One block for each multiprocessor, which holds all its weights before its vector is there."""
    processors, room = p.chip.processors, round_up(p.chunks, 8)
    # The two products that start while attention runs keep off its multiprocessors, or they would start late.
    is_output = p.has_residual and p.chunks * CHUNK <= 2 * p.strips * STRIP
    spares = p.form.bits == 1 and (p.has_gate or is_output)
    share = ceil_div(p.strips, max(processors - _ATTENTION_BLOCKS * spares, 1))
    if p.chip.kind != "hopper" or share > _MOST_STRIPS or share * room > _MOST_PIECES:
        return None
    nbytes = share * p.nbytes(room)
    window = max(_BYTES_IN_FLIGHT[p.form.bits] * (1 + p.has_gate) // p.nbytes(room), 1)
    # Beside a block with a residual there are registers for just one more, and attention needs the memory.
    is_small = p.form.bits == 1 and not p.has_gate and nbytes <= _SMALL_BYTES
    if is_small and (p.has_residual or p.has_norm):
        overlap = Overlap(_OVER_HALF_REGISTERS if p.has_residual else _UNDER_HALF_REGISTERS)
        is_held = share * p.registers(room) // 256 <= _MOST_HELD
        return Tiling(share, 8, True, overlap, 1 if spares else processors, window, is_held)
    if p.has_norm and nbytes <= _MOST_STAGED_BYTES:
        # Left to itself, the assembler may take so many registers that no neighbour fits.
        registers = _UNDER_HALF_REGISTERS if p.form.bits == 1 and room <= 32 else None
        return Tiling(share, 8, True, Overlap(registers, _OVER_HALF_BYTES), window=window)
    needed = round_up(share * p.registers(room) // 256 + _WORKING_REGISTERS, 8)
    if p.has_residual and needed <= 192:
        return Tiling(share, 8, False, Overlap(max(needed, _OVER_HALF_REGISTERS)))
    return None


def _alone(p: Problem) -> Tiling:
    share, registers = ceil_div(p.strips, p.chip.processors), p.registers(round_up(p.chunks, 16))
    if share <= _MOST_STRIPS and share * registers <= _HELD_REGISTERS:
        is_crowded = share * registers > _HELD_REGISTERS * 2 // 3
        return Tiling(share, _even_part(p.chunks, 8 if is_crowded else 16), False)
    # Several blocks to a multiprocessor, so that some load while others multiply.
    warps = _even_part(p.chunks, 8 if p.chunks <= 64 else 16)
    fitting = (_OVER_HALF_BYTES - _SCRATCH_BYTES) // p.nbytes(round_up(p.chunks, warps))
    if p.chip.kind == "hopper" and fitting:
        return Tiling(_even_part(share, min(fitting, 4)), warps, True)
    return Tiling(_even_part(share, min(max(_HELD_REGISTERS // 3 // registers, 1), 4)), warps, False)


def _even_part(whole: int, most: int) -> int:
    """The least part that needs no more turns to cover `whole` than `most` would."""
    return ceil_div(whole, ceil_div(whole, most))
