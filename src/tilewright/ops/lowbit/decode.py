"""Chooses the kernel and tile for a low-bit GEMV, on a GPU."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import tilewright as tw
from tilewright.ir.integers import ceil_div, round_up
from tilewright.kernels.lowbit.binary import ANYHOW, Overlap
from tilewright.kernels.lowbit.exact import exact_gemv
from tilewright.kernels.lowbit.gemv import gemv
from tilewright.kernels.lowbit.layout import CHUNK, STRIP, Format
from tilewright.kernels.lowbit.staged import staged_gemv
from tilewright.ops.lowbit.operands import Operands
from tilewright.passes import Chip
from tilewright.runtime import targets

MAX_ROWS = 4  # each row reads the weights anew, so a tensor-core GEMM soon wins
_MAX_CHUNKS = 256
MAX_STRIPS = 8
_HELD_REGISTERS = 38_000  # of an SM's 65,536, for weights
SCRATCH_BYTES = 7000  # for the sums of warps


class Problem(NamedTuple):
    strips: int
    chunks: int
    form: Format
    has_gate: bool
    has_norm: bool
    has_residual: bool
    chip: Chip

    def registers(self, padded_chunks: int) -> int:
        """What one strip takes, in all its threads together."""
        return 32 * (1 + self.has_gate) * padded_chunks * (2 * self.form.bits + CHUNK // self.form.group)

    def nbytes(self, padded_chunks: int) -> int:
        return STRIP * (1 + self.has_gate) * padded_chunks * CHUNK // self.form.group * self.form.block_bytes


class Tiling(NamedTuple):
    strips: int
    warps: int
    is_staged: bool
    overlap: Overlap = ANYHOW
    min_blocks: int = 1
    window: int | None = None
    is_held: bool = False


@functools.cache
def _in_registers(warps: int) -> tw.Kernel:
    return tw.jit(warps=warps)(gemv)


def standalone(p: Problem) -> Tiling:
    """One block for each SM if its registers can hold its share of the weights."""
    share, registers = ceil_div(p.strips, p.chip.num_sms), p.registers(round_up(p.chunks, 16))
    if share <= MAX_STRIPS and share * registers <= _HELD_REGISTERS:
        is_crowded = share * registers > _HELD_REGISTERS * 2 // 3
        return Tiling(share, _even_part(p.chunks, 8 if is_crowded else 16), False)
    # Several blocks to an SM, so that some load while others multiply.
    warps = _even_part(p.chunks, 8 if p.chunks <= 64 else 16)
    fitting = (p.chip.sm_shared_bytes // 2 - SCRATCH_BYTES) // p.nbytes(round_up(p.chunks, warps))
    if p.chip.is_hopper and fitting:
        return Tiling(_even_part(share, min(fitting, 4)), warps, True)
    return Tiling(_even_part(share, min(max(_HELD_REGISTERS // 3 // registers, 1), 4)), warps, False)


def _even_part(whole: int, limit: int) -> int:
    """The least part that needs no more steps to cover `whole` than `limit` would."""
    return ceil_div(whole, ceil_div(whole, limit))


def multiply(
    operands: Operands,
    form: Format,
    exact: bool,
    settled_norm: bool = False,
    choose: Callable[[Problem], Tiling] = standalone,
) -> None:
    """A caller that knows which kernels run before and after this one may `choose` the tiling."""
    chip, (chunks, ragged) = targets.chip_of(operands.x.device), divmod(operands.x.shape[1], CHUNK)
    if exact or ragged or chunks > _MAX_CHUNKS or chip.backend == "metal":
        return exact_gemv(*operands, form=form)
    has_gate, has_norm = operands.gate_codes is not None, operands.norm is not None
    has_residual = operands.residual is not None
    t = choose(Problem(operands.codes.shape[1], chunks, form, has_gate, has_norm, has_residual, chip))
    tile = t.strips, round_up(chunks, t.warps)
    constants = {"form": form, "chunks": chunks, "tile": tile, "warps": t.warps, "overlap": t.overlap}
    if not t.is_staged:
        return _in_registers(t.warps)(*operands, **constants)
    staging = {"min_blocks": t.min_blocks, "window": t.window, "is_held": t.is_held}
    return staged_gemv(*operands, **constants, **staging, is_norm_settled=settled_norm and has_norm)
