import torch

import tilewright as tw
from data import random
from library.call import Blank, Call
from sparse_data import packed_by_hand, pruned
from tilewright.kernels.gemm.batch_reduce import summed_matmul
from tilewright.kernels.gemm.fp8_sm90 import halved_matmul
from tilewright.kernels.gemm.gemv import gemv, gemv_down_columns
from tilewright.kernels.gemm.gemv_tma import streamed_gemv
from tilewright.kernels.gemm.pingpong import pingpong_matmul
from tilewright.kernels.gemm.repack import repack
from tilewright.kernels.gemm.split_k import split_matmul
from tilewright.kernels.gemm.tiled import tiled_matmul
from tilewright.kernels.matmul import matmul, matmul_bias_relu_residual, matmul_explicit
from tilewright.kernels.sparse import format as sparse_packing
from tilewright.kernels.sparse.matmul import sparse_matmul_ampere, sparse_matmul_hopper

SINGLE, E4M3 = torch.float32, torch.float8_e4m3fn


def product(m, n, k, dtype=torch.bfloat16, along_k=False):
    b = random(n, k, dtype=dtype, seed=1).T if along_k else random(k, n, dtype=dtype, seed=1)
    return random(m, k, dtype=dtype), b, Blank(m, n, dtype=SINGLE if dtype == SINGLE else torch.bfloat16)


def fused(m, n, k, parts=4, **options):
    """With the first `parts` of a bias, a residual, and scales for the rows and the columns."""
    epilogue = random(n), random(m, n, seed=2), random(m, dtype=SINGLE), random(n, dtype=SINGLE)
    return *product(m, n, k, **options), *epilogue[:parts]


def packed(m, k, dtype=torch.bfloat16):
    _, values, positions = packed_by_hand(m + -m % 16, k + -k % 64, dtype)
    return values[:m], positions


def sparse(m, n, k, dtype=torch.bfloat16):
    return *packed(m, k, dtype), *product(m, n, k, dtype, along_k=dtype == E4M3)[1:]


a, b, out, bias, residual = fused(264, 264, 200, 2)

ANYWHERE = [
    Call(matmul, *product(264, 264, 200)),
    Call(matmul, *product(131, 141, 99), bm=64, bn=64, bk=32),
    Call(matmul_bias_relu_residual, a, b, bias, residual, out),
    Call(tiled_matmul, *fused(136, 200, 200), tile=(64, 64, 64), activation="gelu"),
    Call(tiled_matmul, *product(132, 132, 100, SINGLE), tile=(64, 64, 32)),
    Call(tiled_matmul, *fused(19, 200, 392, along_k=True), tile=(16, 64, 128), swap=True),
    Call(split_matmul, *fused(70, 72, 648), tile=(64, 64, 64), parts=3),
    Call(summed_matmul, random(3, 136, 72), random(3, 72, 136), Blank(136, 136), tile=(64, 64, 32)),
    Call(gemv, *fused(2, 11, 600, along_k=True), tile=(4, 256)),
    Call(gemv_down_columns, *fused(2, 75, 150), tile=(32, 64)),
    Call(streamed_gemv, *fused(1, 172, 700, 2, dtype=SINGLE)),
    Call(streamed_gemv, *product(1, 171, 699, SINGLE)),
    Call(repack, random(601, 11).T, Blank(11, 601)),
    Call(sparse_matmul_ampere, *sparse(70, 40, 456), tile=(64, 32, 128)),
    Call(
        sparse_packing.pack,
        pruned(19, 100, torch.bfloat16),
        Blank(19, 64),
        Blank(2, 64, dtype=torch.uint32),
        torch.tensor([1 << 40]),
    ),
    Call(sparse_packing.unpack, *packed(19, 100), Blank(19, 100)),
    Call(tw.jit(cluster=2)(tiled_matmul), *product(264, 264, 200), tile=(128, 128, 64)),
]  # fmt: skip
ON_HOPPER = [
    Call(matmul_explicit, *product(264, 264, 200)),
    Call(matmul_explicit, *product(259, 261, 199), cluster=1),
    Call(halved_matmul, *fused(264, 392, 272, 1, dtype=E4M3, along_k=True)),
    Call(pingpong_matmul, *fused(264, 392, 200, 2)),
    Call(sparse_matmul_hopper, *sparse(264, 264, 328), tile=(128, 256, 128), stages=2),
    Call(sparse_matmul_hopper, *sparse(264, 216, 400, E4M3), tile=(128, 208, 128), steps=2, cluster=1),
]
