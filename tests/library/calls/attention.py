import torch

import tilewright as tw
from data import random
from library.call import Blank, Call
from tilewright.kernels.attention.hopper import hopper_attention
from tilewright.kernels.attention.kv_cache.cpu import attend_by_group
from tilewright.kernels.attention.kv_cache.hopper import hopper_attend_to_cache
from tilewright.kernels.attention.kv_cache.plain import attend_to_cache
from tilewright.kernels.attention.kv_cache.store import rope_and_store
from tilewright.kernels.attention.plain import attention
from tilewright.kernels.attention.split_kv import split_attention
from tilewright.ops.attention.heuristics import HOPPER_TILES

SINGLE = torch.float32


def heads(batch, count, queries, keys, width):
    """Q, K, V, the result and the scale. All query heads share one key head."""
    k, v = (random(batch, 1, keys, width, seed=i) for i in range(2))
    return random(batch, count, queries, width), k, v, Blank(batch, count, queries, width), 0.1


def cached(tokens, width, room, place):
    """For six query heads and two key heads."""
    gains = [random(width, dtype=SINGLE, seed=i) for i in range(2)]
    turns, position = random(room, 2, width // 2, dtype=SINGLE), torch.tensor([place], dtype=torch.int32)
    cache = [random(2, room, width, dtype=torch.float16, seed=i) for i in range(2)]
    qkv, out = random(tokens, 10, width, dtype=SINGLE), Blank(tokens, 6, width, dtype=SINGLE)
    return qkv, *gains, turns, position, *cache, out, 1e-3


ANYWHERE = [
    Call(attention, *heads(1, 3, 150, 330, 64), 180, bn=64),
    Call(attention, *heads(1, 2, 140, 150, 40), None, random(1, 2, 140, 150) > -1, bm=64, bn=32),
    Call(split_attention, *heads(2, 2, 5, 700, 64), torch.tensor([70, 700], dtype=torch.int32), splits=2),
    Call(rope_and_store, *cached(3, 20, 9, 6)),
    Call(tw.jit(warps=8)(attend_to_cache), *cached(1, 64, 150, 149), 0.1, bn=128, be=32),
    Call(attend_by_group, *cached(1, 64, 70, 69), 0.1, group_size=3),
    Call(hopper_attend_to_cache, *cached(1, 64, 300, 299), 0.1, width=64, bn=64, warps=4),
]
ON_HOPPER = [
    Call(hopper_attend_to_cache, *cached(1, 64, 300, 299), 0.1, width=64, bn=64, warps=4, parts=2),
    Call(hopper_attention, *heads(1, 3, 200, 280, 64), None, **HOPPER_TILES[64]),
    Call(hopper_attention, *heads(1, 3, 140, 280, 128), 140, **HOPPER_TILES[128]),
]
