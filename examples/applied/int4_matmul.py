"""Multiplies by 4-bit weights, packed two to a byte, with a scale for each group of 128.

The kernel unpacks a tile as NumPy would. On a GPU the bytes are fetched ahead like any operand, and become
bfloat16 in the registers from which the tensor cores read them.
"""

import functools
from collections.abc import Callable

import torch

import tilewright as tw
from tilewright.harness import Case, Input, Output, main

GROUP = 128


@tw.jit
def int4_matmul(
    x: tw.Tensor, packed: tw.Tensor, scales: tw.Tensor, out: tw.Tensor, *, bm: int = 128, bk: int = GROUP
) -> None:
    """`out = x @ weights.T`. A byte's low half is the earlier weight, and a code `c` stands for `c - 8`."""
    M, K = x.shape
    N = packed.shape[0]
    assert packed.shape == (N, K // 2) and scales.shape == (N, K // GROUP) and out.shape == (M, N)
    assert bk % GROUP == 0 and K % bk == 0  # so the compiler knows that no slice along K is clipped
    for m, n in tw.parallel((M, N), (bm, 128)):
        acc = tw.zeros((m, n), tw.float32)
        for k in tw.tiles(K, bk):
            pairs = packed[n, k.start // 2 : k.stop // 2]
            codes = tw.stack([pairs & 15, pairs >> 4], -1).reshape(n, -1, GROUP)
            weights = (codes.astype(x.dtype) - 8) * scales[n, k.start // GROUP : k.stop // GROUP, None]
            acc += x[m, k] @ weights.reshape(n, k).T
        out[m, n] = acc


def unpacked(packed: torch.Tensor) -> torch.Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(1)


def torch_matmul(x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    codes = unpacked(packed).reshape(len(packed), -1, GROUP)
    weights = ((codes.to(x.dtype) - 8) * scales[:, :, None]).bfloat16().to(x.dtype)
    return x @ weights.flatten(1).T


@functools.cache
def int4pack(packed: torch.Tensor, scales: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """Torch's own int4 product. It needs its own order of weights, which is made once and off the clock."""
    groups = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).contiguous()
    if packed.is_cpu:
        words = torch._convert_weight_to_int4pack_for_cpu(unpacked(packed).int(), 1)
        return lambda x: torch._weight_int4pack_mm_for_cpu(x, words, GROUP, groups)
    words = torch._convert_weight_to_int4pack(packed << 4 | packed >> 4, 8)
    return lambda x: torch._weight_int4pack_mm(x, words, GROUP, groups)


def peers() -> dict[str, Callable[..., torch.Tensor]]:
    compiled = torch.compile(torch_matmul, dynamic=False)
    return {
        "eager": lambda x, packed, scales, out: torch_matmul(x, packed, scales),
        "compiled": lambda x, packed, scales, out: compiled(x, packed, scales),
        "int4pack": lambda x, packed, scales, out: int4pack(packed, scales)(x),
    }


def layer(M: int, N: int, K: int, *, large: bool, **tiles: int) -> Case:
    return Case(
        int4_matmul,
        {
            "x": Input((M, K), torch.bfloat16),
            "packed": Input((N, K // 2), torch.uint8, init=lambda shape: torch.randint(256, shape)),
            "scales": Input((N, K // GROUP), torch.bfloat16),
            "out": Output((M, N), torch.bfloat16),
        },
        torch_matmul,
        constants=tiles,
        name=f"int4_matmul_{M}x{N}x{K}",
        flops=2 * M * N * K,
        peer=peers() if large else None,
    )


def cases(large: bool) -> list[Case]:
    if not large:
        return [layer(37, 200, 1024, large=False, bm=32)]
    return [
        layer(1, 12288, 4096, large=True, bm=16, bk=256),
        layer(16, 12288, 4096, large=True, bm=16, bk=256),
        layer(128, 12288, 4096, large=True),
        layer(2048, 12288, 4096, large=True, bm=256),
    ]


if __name__ == "__main__":
    main(cases)
