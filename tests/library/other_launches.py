"""Launches of the kernels that belong to no operator: the manual's, the KV cache's and a few more."""

import torch

import tilewright as tw
from tilewright.bench import launch, moe
from tilewright.kernels import collectives
from tilewright.kernels.attention.kv_cache.cpu import attend_by_group
from tilewright.kernels.attention.kv_cache.hopper import hopper_attend_to_cache
from tilewright.kernels.attention.kv_cache.plain import attend_to_cache
from tilewright.kernels.attention.kv_cache.store import rope_and_store
from tilewright.kernels.matmul import matmul, matmul_auto, matmul_bias_relu_residual, matmul_explicit
from tilewright.ops.core.samples import F32, Blank, HopperLaunch, Launch, random
from tilewright.ops.gemm.samples import fused, gemm


def cached(tokens, width, capacity, position):
    """For six query heads and two key heads."""
    norms = [random(width, dtype=F32, seed=i) for i in range(2)]
    cos_sin, position = (
        random(capacity, 2, width // 2, dtype=F32),
        torch.tensor([position], dtype=torch.int32),
    )
    cache = [random(2, capacity, width, dtype=torch.float16, seed=i) for i in range(2)]
    qkv, out = random(tokens, 10, width, dtype=F32), Blank(tokens, 6, width, dtype=F32)
    return qkv, *norms, cos_sin, position, *cache, out, 1e-3


a, b, out, bias, residual = fused(264, 264, 200, 2)
# Of two ranks, the other is known to have passed every barrier.
flags = torch.tensor([[0, 99], [0, 0]])
x, staged = random(9001), random(2, 9008)

LAUNCHES = [
    Launch(matmul_auto, *gemm(70, 72, 4104)),
    Launch(matmul, *gemm(264, 264, 200)),
    Launch(matmul, *gemm(131, 141, 99), bm=64, bn=64, bk=32),
    Launch(matmul_bias_relu_residual, a, b, bias, residual, out),
    HopperLaunch(matmul_explicit, *gemm(264, 264, 200)),
    HopperLaunch(matmul_explicit, *gemm(259, 261, 199), cluster=1),
    Launch(rope_and_store, *cached(3, 20, 9, 6)),
    Launch(tw.jit(warps=8)(attend_to_cache), *cached(1, 64, 150, 149), 0.1, bn=128, be=32),
    Launch(attend_by_group, *cached(1, 64, 70, 69), 0.1, group_size=3),
    Launch(hopper_attend_to_cache, *cached(1, 64, 300, 299), 0.1, width=64, bn=64, warps=4),
    HopperLaunch(hopper_attend_to_cache, *cached(1, 64, 300, 299), 0.1, width=64, bn=64, warps=4, parts=2),
    Launch(collectives.all_reduce, x, staged, flags, 0),
    Launch(collectives.broadcast, Blank(9001), staged, flags.T.contiguous(), 1),
    Launch(collectives.exchange, Blank(2, dtype=torch.int64), torch.tensor([0, 5]), flags, 0, 7),
    Launch(launch.add, x, x, Blank(9001)),
    Launch(launch.add_scaled, x, x, 0.5, Blank(9001)),
    Launch(moe._read, torch.arange(9001, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)),
]
