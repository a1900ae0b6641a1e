"""Sample calls of `topk` and `argmax`."""

import torch

from tilewright import ops
from tilewright.kernels.topk import topk, topk_backward
from tilewright.ops.core.samples import Blank, Launch, Sample, call, random


def _best(rows: int, k: int) -> tuple[Blank, Blank]:
    return Blank(rows, k), Blank(rows, k, dtype=torch.int64)


indices, two_levels = random(5, 1000).topk(3).indices, {"sizes": (16,), "summary_tile": (1, 2048)}

SAMPLES = [
    Sample(
        ops.argmax, torch.argmax,
        lambda t: call(t.choose(t.rows(), t(t.h, t.s)), t.choose(-1, 0, None), *t.choose((), (True,))),
        differentiable=0,
    ),
    Sample(
        ops.topk, torch.topk,
        lambda t: call(t.choose(t.rows(), t(t.h, t.s)), t.choose(8, 2), *t.choose((), (), (0,))),
        [
            Launch(topk, random(5, 100), *_best(5, 3), max_k=4, tile=(4, 128)),
            Launch(topk, random(2, 3001), *_best(2, 7), max_k=8, tile=(1, 256), **two_levels),
            Launch(topk_backward, random(5, 3), indices, Blank(5, 1000), tile=(4, 512)),
        ],
    ),
]  # fmt: skip
