import torch

import tilewright as tw
from data import random
from library.call import Blank, Call
from tilewright.kernels.gemm.blockscale.hopper import blockscale_matmul_hopper
from tilewright.kernels.gemm.blockscale.matmul import blockscale_matmul
from tilewright.kernels.gemm.blockscale.quantize import quantize_blocks, quantize_rows
from tilewright.kernels.moe import dispatch as mixture
from tilewright.kernels.moe.direct import direct_product
from tilewright.kernels.moe.grouped import grouped_blockscale_matmul, grouped_matmul
from tilewright.kernels.moe.grouped_sm90 import grouped_blockscale_matmul_hopper
from tilewright.kernels.moe.router import router, router_backward
from tilewright.kernels.moe.tile_table import max_tiles, tiles_from_offsets

SINGLE, E4M3, INT = torch.float32, torch.float8_e4m3fn, torch.int32
OFFSETS = [0, 131, 131, 150]
TOKENS, EXPERTS, CHOSEN = 19, 7, 3
COPIES = TOKENS * CHOSEN


def scaled(m, n, k, *experts):
    blocks = -(-k // 128)
    scales = random(m, blocks, dtype=SINGLE), random(*experts, -(-n // 128), blocks, dtype=SINGLE)
    return random(m, k, dtype=E4M3), random(*experts, n, k, dtype=E4M3), *scales


def table(height):
    """The last tile is an empty one."""
    tiles = [
        (e, start, min(start + height, OFFSETS[e + 1]))
        for e in range(3)
        for start in range(OFFSETS[e], OFFSETS[e + 1], height)
    ]
    return torch.tensor([*tiles, (0, 0, 0)], dtype=INT)


def choices(dtype):
    return Blank(TOKENS, CHOSEN, dtype=dtype)


logits, weights = random(TOKENS, EXPERTS), random(TOKENS, CHOSEN, dtype=SINGLE)
chosen = logits.float().topk(CHOSEN).indices.to(INT)
counts = chosen.flatten().bincount(minlength=EXPERTS).to(INT)
places = chosen.flatten().argsort().argsort().view_as(chosen).to(INT)
turns = places - (counts.cumsum(0, dtype=INT) - counts)[chosen]
rounded = Blank(COPIES, 200, dtype=E4M3), Blank(COPIES, 2, dtype=SINGLE)

ANYWHERE = [
    Call(quantize_rows, random(COPIES, 200), *rounded),
    Call(quantize_blocks, random(1, 130, 200), Blank(1, 130, 200, dtype=E4M3), Blank(1, 2, 2, dtype=SINGLE)),
    Call(blockscale_matmul, *scaled(70, 136, 400), Blank(70, 136), bm=64, bn=64, operands=tw.bfloat16),
    Call(grouped_matmul, random(150, 200), random(3, 72, 200), table(64), Blank(150, 72), bm=64, bn=64),
    Call(
        grouped_blockscale_matmul, *scaled(150, 72, 400, 3), table(64), Blank(150, 72),
        bm=64, bn=64, operands=tw.bfloat16,
    ),
    Call(
        tiles_from_offsets, torch.tensor([3, 131, 131, 140], dtype=INT),
        Blank(max_tiles(150, 3, 16), 3, dtype=INT), random(150, 300), bm=16,
    ),
    Call(router, logits, random(EXPERTS), choices(SINGLE), choices(INT), 30.0, k=CHOSEN, rows=8),
    Call(router_backward, logits, chosen, weights, Blank(TOKENS, EXPERTS), rows=8),
    Call(
        mixture.assign, logits, None, choices(SINGLE), choices(INT), choices(INT), torch.zeros_like(counts),
        k=CHOSEN, rows=8,
    ),
    Call(
        mixture.dispatch, random(TOKENS, 200), chosen, turns, counts, choices(INT),
        Blank(max_tiles(COPIES, EXPERTS, 16), 3, dtype=INT), *rounded, bm=16,
    ),
    Call(
        direct_product, random(2, CHOSEN, 256), logits[:2], None, *scaled(1, 5, 128, EXPERTS)[1::2],
        Blank(2, 5), k=CHOSEN, bk=128, rows=2,
    ),
    Call(mixture.gate, random(COPIES, 400), *rounded),
    Call(mixture.combine, random(COPIES, 200), weights, places, Blank(TOKENS, 200)),
    Call(blockscale_matmul, *scaled(264, 136, 400), Blank(264, 136)),
    Call(grouped_blockscale_matmul, *scaled(150, 72, 400, 3), table(32), Blank(150, 72), bm=32, swap=True),
]  # fmt: skip
ON_HOPPER = [
    Call(blockscale_matmul_hopper, *scaled(264, 264, 400), Blank(264, 264)),
    Call(grouped_blockscale_matmul_hopper, *scaled(150, 264, 400, 3), table(128), Blank(150, 264)),
]
