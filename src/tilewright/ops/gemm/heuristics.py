"""Chooses the kernel and the tile for a dense GEMM, with no tuning: the candidate estimated fastest."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.ir.integers import ceil_div, round_up
from tilewright.kernels.gemm.batch_reduce import summed_matmul
from tilewright.kernels.gemm.fp8_sm90 import halved_matmul
from tilewright.kernels.gemm.gemv import gemv, gemv_down_columns
from tilewright.kernels.gemm.gemv_tma import streamed_gemv
from tilewright.kernels.gemm.pingpong import pingpong_matmul
from tilewright.kernels.gemm.split_k import split_matmul
from tilewright.kernels.gemm.tiled import tiled_matmul
from tilewright.ops.core.symbolic import opaque
from tilewright.ops.gemm import cost_model
from tilewright.ops.gemm.cost_model import LINE, Candidate, Problem

_KERNELS: dict[str, tw.Kernel] = {
    "tiled": tiled_matmul,
    "summed": summed_matmul,
    "skinny": tiled_matmul,
    "split": split_matmul,
}
# Rows, columns and lines of K. Their number is a trade: each that a program meets is compiled apart.
_HOPPER_TILES = [
    (128, 256, 1), (256, 128, 1), (192, 192, 1), (128, 224, 1), (128, 192, 1), (192, 128, 1), (128, 160, 1),
    (128, 128, 1), (128, 96, 1), (128, 64, 1), (64, 256, 1), (64, 128, 1), (64, 96, 1), (64, 64, 2),
    (64, 32, 2),
]  # fmt: skip
_HOPPER_SPLIT_TILES = [(128, 128, 1), (64, 128, 1), (64, 64, 2)]
_CLUSTER_TILES = [(128, 256), (256, 128), (192, 192), (128, 128)]
_OTHER_TILES = [(128, 128, 1), (128, 64, 1), (64, 64, 1), (32, 64, 1), (16, 64, 2)]
_PARTS = (2, 4, 8, 16, 32)


class Choice(NamedTuple):
    kernel: tw.Kernel
    constants: dict[str, Any]
    epilogue: int = 4  # how many of bias, residual, row scale and column scale the kernel takes
    needs_alignment: bool = True  # it wants operands that asynchronous copies can fetch


@opaque
def choose(p: Problem) -> Choice:
    if p.chip.backend != "cuda":
        return _for_cpu_or_metal(p)
    if p.m == 1 and not p.is_summed and (choice := _for_a_vector(p)):
        return choice
    return realised(p, ranked(p)[0])


def ranked(p: Problem) -> list[Candidate]:
    """The candidates for a GEMM on CUDA, the fastest first."""
    p = p._replace(a=_as_repacked(p, p.a), b=_as_repacked(p, p.b))
    if p.chip.is_hopper and not p.is_exact:
        return sorted(_on_hopper(p), key=lambda c: cost_model.on_hopper(p, c))
    # Chips before sm_89 multiply 8-bit floats without tensor cores, in more registers.
    tiles = _OTHER_TILES[2:] if p.itemsize == 1 else _OTHER_TILES
    if p.chip.is_hopper:
        tiles = [*tiles, (128, 256, 1)]
    candidates = [Candidate("tiled", *tile) for tile in tiles] + list(_splits(p, tiles))
    return sorted(candidates, key=lambda c: cost_model.elsewhere(p, c))


def realised(p: Problem, c: Candidate) -> Choice:
    if c.kernel == "halved":
        return Choice(halved_matmul, {})
    constants: dict[str, Any] = {"tile": (c.rows, c.columns, c.lines * LINE // p.itemsize)}
    if c.kernel == "pingpong":
        return Choice(pingpong_matmul, constants, epilogue=2)
    constants |= {"tf32": p.tf32} | ({"parts": c.parts} if c.parts > 1 else {})
    constants |= {"swap": True} if c.kernel == "skinny" else {}
    # Small stages hide the latency of memory only if there are more than the scheduler would make.
    is_small = p.chip.is_hopper and c.kernel == "tiled" and (c.rows + c.columns) * c.lines <= 192
    stages = 8 if is_small and not (p.is_exact or p.has_residual or p.is_irregular) else None
    kernel = _with_options("summed" if p.is_summed else c.kernel, stages, c.cluster)
    return Choice(kernel, constants, 0 if p.is_summed else 4)


def can_copy_async(p: Problem, operand: cost_model.Operand) -> bool:
    """Whether asynchronous copies can fetch it as it lies. The tensor cores transpose only 16-bit types."""
    return operand.alignment >= 16 and (operand.is_along_k or p.itemsize == 2 or p.is_exact)


def _as_repacked(p: Problem, operand: cost_model.Operand) -> cost_model.Operand:
    return operand if can_copy_async(p, operand) else cost_model.Operand()


@functools.cache
def _with_options(name: str, stages: int | None, cluster: int) -> tw.Kernel:
    return tw.jit(stages=stages, cluster=cluster if cluster > 1 else None)(_KERNELS[name])


def _on_hopper(p: Problem) -> Iterator[Candidate]:
    # FP8 has two accumulators, the tensor cores' and one in float32, which takes twice the registers.
    tiles = [tile for tile in _HOPPER_TILES if p.itemsize > 1 or tile[0] * tile[1] <= 128 * 128]
    yield from (Candidate("tiled", *tile) for tile in tiles)
    if p.is_summed or p.is_irregular or not p.k:
        return
    # Sharing an operand pays only where its rows straddle cache lines.
    clusters = (1, 2) if min(p.a.alignment, p.b.alignment) < 64 else (1,)
    yield from (
        Candidate("tiled", *t, cluster=2) for t in _CLUSTER_TILES if 2 in clusters and (*t, 1) in tiles
    )

    rows = round_up(ceil_div(p.m, ceil_div(p.m, 112)), 16)
    thin = [(rows, 64, 4 if rows <= 32 and p.itemsize > 1 else 2)] if p.m <= 224 and rows != 64 else []
    if p.m <= 16 and not p.b.is_along_k and p.batch * p.n > 64 * p.chip.num_sms:
        thin = [(16, 128, 4)]  # with tiles to spare, longer stretches of each row come faster from memory
    yield from (Candidate("skinny", *tile) for tile in thin)
    yield from _splits(p, _HOPPER_SPLIT_TILES + (thin if rows < 64 else []))

    if p.itemsize == 1 and not p.has_residual:
        yield Candidate("halved", 128, 256)
    # With half the warps, a slow activation would take longer than the MMAs.
    if p.itemsize == p.out_itemsize == 2 and not p.has_slow_activation:
        yield Candidate("pingpong", 128, 192)


def _splits(p: Problem, tiles: list[tuple[int, int, int]]) -> Iterator[Candidate]:
    """Those that leave each part something to do, and fit in one wave."""
    for rows, columns, lines in tiles if not p.is_summed else ():
        count = p.batch * ceil_div(p.m, rows) * ceil_div(p.n, columns)
        steps = p.k * p.itemsize // (LINE * lines)
        max_parts = min(p.chip.num_sms // count, steps)
        yield from (Candidate("split", rows, columns, lines, parts=n) for n in _PARTS if n <= max_parts)


def _for_a_vector(p: Problem) -> Choice | None:
    """None where tiles do better: TMA reads columns faster, and only they can split K."""
    has_tensor_cores = p.chip.is_hopper and not p.is_exact and can_copy_async(p, p.b)
    if has_tensor_cores and (p.itemsize == 1 or not p.b.is_along_k):
        return None
    if p.b.is_along_k:
        depth = next(n for n in (8192, 2048, 512) if p.k * p.itemsize > n // 2 or n == 512) // p.itemsize
        kernel, tile = gemv, (2 if depth * p.itemsize == 8192 else 4, depth)
    else:
        kernel, tile = gemv_down_columns, (32, 512 if p.k > 256 else 64)
    if 2 * p.batch * ceil_div(p.n, tile[0]) < p.chip.num_sms and p.k > 8 * tile[1]:
        return None
    if p.chip.is_hopper and p.is_exact and not p.b.is_along_k and can_copy_async(p, p.b) and p.k > 1024:
        return Choice(streamed_gemv, {}, epilogue=2)
    return Choice(kernel, {"tile": tile}, needs_alignment=False)


def _for_cpu_or_metal(p: Problem) -> Choice:
    is_vector = p.m == 1 and not p.is_summed and (p.itemsize > 1 or p.chip.backend == "metal")
    if is_vector and p.b.is_along_k:
        # A CPU reads long stretches faster, but spends as long on a short last one as on a whole one.
        depth = 2048 if p.chip.backend == "cpu" and p.k and not p.k % 2048 else 512
        return Choice(gemv, {"tile": (4, depth)}, needs_alignment=False)
    if is_vector and p.chip.backend == "cpu" and p.n >= 1024:
        return Choice(gemv_down_columns, {"tile": (512, 1)}, needs_alignment=False)
    if p.chip.backend == "metal":
        tile = (64, 64, 32) if p.m > 16 else (16, 64, 32)
    else:
        tile = (128, 256, 64) if p.m > 16 else (16, 64, 256)
    if p.is_summed:
        return Choice(summed_matmul, {"tile": tile}, epilogue=0, needs_alignment=False)
    return Choice(tiled_matmul, {"tile": tile}, needs_alignment=False)
