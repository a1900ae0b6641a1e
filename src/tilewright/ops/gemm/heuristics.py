"""Chooses the kernel and the tile for a dense product, with no tuning: the candidate estimated fastest."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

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
from tilewright.ops.gemm import cost_model as dense_costs
from tilewright.ops.gemm.cost_model import LINE, Candidate, Problem
from tilewright.ops.gemm.cost_model import Chip as Chip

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
    is_fed: bool = True  # it wants operands that asynchronous copies can fetch


@functools.cache
def chip_of(device: torch.device) -> Chip:
    if device.type != "cuda":
        return Chip(device.type, 1)
    properties = torch.cuda.get_device_properties(device)
    is_hopper = (properties.major, properties.minor) == (9, 0)
    return Chip("hopper" if is_hopper else "cuda", properties.multi_processor_count)


@opaque
def choose(p: Problem) -> Choice:
    if p.chip.kind not in ("hopper", "cuda"):
        return _for_cpu_or_metal(p)
    if p.m == 1 and not p.is_summed and (choice := _for_a_vector(p)):
        return choice
    return realised(p, ranked(p)[0])


def ranked(p: Problem) -> list[Candidate]:
    """The candidates for a product on CUDA, the fastest first."""
    p = p._replace(a=_as_fed(p, p.a), b=_as_fed(p, p.b))
    if p.chip.kind == "hopper" and not p.is_exact:
        return sorted(_on_hopper(p), key=lambda c: dense_costs.on_hopper(p, c))
    # Chips before sm_89 multiply 8-bit floats without tensor cores, in more registers.
    tiles = _OTHER_TILES[2 * (p.itemsize == 1) :] + [(128, 256, 1)] * (p.chip.kind == "hopper")
    candidates = [Candidate("tiled", *tile) for tile in tiles] + list(_splits(p, tiles))
    return sorted(candidates, key=lambda c: dense_costs.elsewhere(p, c))


def realised(p: Problem, c: Candidate) -> Choice:
    if c.kernel == "halved":
        return Choice(halved_matmul, {})
    constants: dict[str, Any] = {"tile": (c.rows, c.columns, c.lines * LINE // p.itemsize)}
    if c.kernel == "pingpong":
        return Choice(pingpong_matmul, constants, epilogue=2)
    constants |= {"tf32": p.tf32} | ({"parts": c.parts} if c.parts > 1 else {})
    constants |= {"swap": True} if c.kernel == "skinny" else {}
    # Small stages hide the latency of memory only if there are more than the scheduler would make.
    is_small = p.chip.kind == "hopper" and c.kernel == "tiled" and (c.rows + c.columns) * c.lines <= 192
    stages = 8 if is_small and not (p.is_exact or p.has_residual or p.is_irregular) else None
    kernel = _with_options("summed" if p.is_summed else c.kernel, stages, c.cluster)
    return Choice(kernel, constants, 0 if p.is_summed else 4)


def is_fed(p: Problem, operand: dense_costs.Operand) -> bool:
    """Whether asynchronous copies can fetch it as it lies. The tensor cores transpose only 16-bit types."""
    return operand.alignment >= 16 and (operand.is_along_k or p.itemsize == 2 or p.is_exact)


def _as_fed(p: Problem, operand: dense_costs.Operand) -> dense_costs.Operand:
    return operand if is_fed(p, operand) else dense_costs.Operand()


@functools.cache
def _with_options(name: str, stages: int | None, cluster: int) -> tw.Kernel:
    return tw.jit(stages=stages, cluster=cluster if cluster > 1 else None)(_KERNELS[name])


def _on_hopper(p: Problem) -> Iterator[Candidate]:
    # 8-bit products are added up twice, in the tensor cores and in float32, which takes twice the registers.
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
    if p.m <= 16 and not p.b.is_along_k and p.batch * p.n > 64 * p.chip.processors:
        thin = [(16, 128, 4)]  # with tiles to spare, longer stretches of each row come faster from memory
    yield from (Candidate("skinny", *tile) for tile in thin)
    yield from _splits(p, _HOPPER_SPLIT_TILES + thin * (rows < 64))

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
        most = min(p.chip.processors // count, steps)
        yield from (Candidate("split", rows, columns, lines, parts=n) for n in _PARTS if n <= most)


def _for_a_vector(p: Problem) -> Choice | None:
    """None where tiles do better: Hopper's copy engine reads columns faster, and only they can split K."""
    has_tensor_cores = p.chip.kind == "hopper" and not p.is_exact and is_fed(p, p.b)
    if has_tensor_cores and (p.itemsize == 1 or not p.b.is_along_k):
        return None
    if p.b.is_along_k:
        depth = next(n for n in (8192, 2048, 512) if p.k * p.itemsize > n // 2 or n == 512) // p.itemsize
        kernel, tile = gemv, (2 if depth * p.itemsize == 8192 else 4, depth)
    else:
        kernel, tile = gemv_down_columns, (32, 512 if p.k > 256 else 64)
    if 2 * p.batch * ceil_div(p.n, tile[0]) < p.chip.processors and p.k > 8 * tile[1]:
        return None
    if p.chip.kind == "hopper" and p.is_exact and not p.b.is_along_k and is_fed(p, p.b) and p.k > 1024:
        return Choice(streamed_gemv, {}, epilogue=2)
    return Choice(kernel, {"tile": tile}, is_fed=False)


def _for_cpu_or_metal(p: Problem) -> Choice:
    is_vector = p.m == 1 and not p.is_summed and (p.itemsize > 1 or p.chip.kind == "mps")
    if is_vector and p.b.is_along_k:
        # A CPU reads long stretches faster, but spends as long on a short last one as on a whole one.
        depth = 2048 if p.chip.kind == "cpu" and p.k and not p.k % 2048 else 512
        return Choice(gemv, {"tile": (4, depth)}, is_fed=False)
    if is_vector and p.chip.kind == "cpu" and p.n >= 1024:
        return Choice(gemv_down_columns, {"tile": (512, 1)}, is_fed=False)
    if p.chip.kind == "mps":
        tile = (64, 64, 32) if p.m > 16 else (16, 64, 32)
    else:
        tile = (128, 256, 64) if p.m > 16 else (16, 64, 256)
    return Choice(
        _KERNELS["summed" if p.is_summed else "tiled"], {"tile": tile}, 4 * (not p.is_summed), False
    )
