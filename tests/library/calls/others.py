"""The collectives, and the benchmarks' own kernels."""

import torch

from data import random
from library.call import Blank, Call
from tilewright.bench import launch, moe
from tilewright.kernels import collectives

# Of two ranks, the other is known to have passed every barrier.
flags = torch.tensor([[0, 99], [0, 0]])
x, staged = random(9001), random(2, 9008)

ANYWHERE = [
    Call(collectives.all_reduce, x, staged, flags, 0),
    Call(collectives.broadcast, Blank(9001), staged, flags.T.contiguous(), 1),
    Call(collectives.exchange, Blank(2, dtype=torch.int64), torch.tensor([0, 5]), flags, 0, 7),
    Call(launch.add, x, x, Blank(9001)),
    Call(launch.add_scaled, x, x, 0.5, Blank(9001)),
    Call(moe._read, torch.arange(9001, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)),
]
ON_HOPPER = []
