"""Sample calls of the 2:4 sparse GEMM."""

from typing import Any

import torch
from torch import Tensor

from tilewright import ops
from tilewright.ir.integers import ceil_div
from tilewright.kernels.sparse.format import pack, unpack
from tilewright.kernels.sparse.matmul import sparse_matmul_ampere, sparse_matmul_hopper
from tilewright.ops.core.samples import (
    E4M3,
    I32,
    Arguments,
    Blank,
    HopperLaunch,
    Inputs,
    Launch,
    Sample,
    call,
    random,
)
from tilewright.ops.gemm.samples import gemm

_CODES = torch.tensor([first + 4 * second for second in range(4) for first in range(second)])


def _packed(m: int, k: int, dtype: torch.dtype = torch.bfloat16) -> tuple[Tensor, Tensor]:
    """Random values and positions."""
    half, generator = 32 * ceil_div(k, 64), torch.Generator().manual_seed(0)
    codes = _CODES[torch.randint(len(_CODES), (ceil_div(m, 16), half, 8), generator=generator)]
    return random(m, half, dtype=dtype), (codes << 4 * torch.arange(8)).sum(-1).to(torch.uint32)


def _sparse(m: int, n: int, k: int, dtype: torch.dtype = torch.bfloat16) -> list[Any]:
    return [*_packed(m, k, dtype), *gemm(m, n, k, dtype, along_k=dtype == E4M3)[1:]]


def _arguments(t: Inputs) -> Arguments:
    values = t.normal(128, 128).bfloat16()
    a = ops.Packed2to4(values, values.new_zeros((8, 128), dtype=I32).view(torch.uint32), (128, 256))
    return call(a, t.choose(t(t.m, 256, dtype=a.dtype).T, t(256, t.m, dtype=a.dtype)))


SAMPLES = [
    Sample(
        ops.sparse_matmul, torch.matmul, _arguments,
        [
            Launch(
                pack, random(19, 100) * (torch.arange(1900).view(19, 100) % 3 == 0), Blank(19, 64),
                Blank(2, 64, dtype=torch.uint32), torch.tensor([1 << 40]),
            ),
            Launch(unpack, *_packed(19, 100), Blank(19, 100)),
            Launch(sparse_matmul_ampere, *_sparse(70, 40, 456), tile=(64, 32, 128)),
            HopperLaunch(sparse_matmul_hopper, *_sparse(264, 264, 328), tile=(128, 256, 128), stages=2),
            HopperLaunch(
                sparse_matmul_hopper, *_sparse(264, 216, 400, E4M3), tile=(128, 208, 128), steps=2, cluster=1
            ),
        ],
    ),
]  # fmt: skip
