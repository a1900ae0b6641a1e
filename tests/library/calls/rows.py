import torch

import tilewright as tw
from data import random
from library.call import Blank, Call
from tilewright.kernels.rowwise import activations, elementwise, norms
from tilewright.kernels.rowwise.rope import rope
from tilewright.kernels.rowwise.softmax import online_softmax, softmax, softmax_backward
from tilewright.kernels.topk import topk, topk_backward

SINGLE = torch.float32
x, y, z = (random(5, 1000, seed=i) for i in range(3))
weight, out, saved = random(1000), Blank(5, 1000), Blank(3, 5, 1, dtype=SINGLE)
held, walked = {"rows": 1, "width": 1000, "held": True}, {"rows": 2, "width": 256, "held": False}


def best(rows, k):
    return Blank(rows, k), Blank(rows, k, dtype=torch.int64)


ANYWHERE = [
    Call(elementwise.add, x, y, out, rows=4, width=512),
    Call(activations.activation, random(3001), Blank(3001), kind="gelu"),
    Call(activations.activation_backward, x, y, out, kind="gelu_tanh"),
    Call(activations.swiglu, x, y, out),
    Call(activations.swiglu_backward, x, y, z, out, out),
    Call(softmax, random(5, 999), Blank(5, 999), rows=2, width=1024),
    Call(online_softmax, x, out, rows=2, width=256),
    Call(softmax_backward, x, y, out, **walked),
    Call(norms.norm, x + 9, weight, weight, out, 1e-5, centred=True, **held),
    Call(norms.add_rms_norm, x, y, weight, out, out, 1e-5, **walked),
    Call(norms.norm_backward, x, weight, y, z, out, saved, 1e-5, centred=True, **held),
    Call(
        norms.parameter_gradients, random(131, 300), random(131, 300, seed=1),
        random(3, 131, 1, dtype=SINGLE), Blank(300), Blank(300),
    ),
    Call(rope, random(21, 72), random(21, 32), random(21, 32), Blank(21, 72), pairs=32, interleaved=True),
    Call(topk, random(5, 100), *best(5, 3), max_k=4, tile=(4, 128)),
    Call(topk, random(2, 3001), *best(2, 7), max_k=8, tile=(1, 256), sizes=(16,), summary_tile=(1, 2048)),
    Call(topk_backward, random(5, 3), x.float().topk(3).indices, out, tile=(4, 512)),
    Call(tw.jit(warps=2, cluster=3)(softmax), random(5, 5000), Blank(5, 5000), width=5120),
    Call(tw.jit(cluster=2)(norms.norm), x + 9, weight, None, out, 1e-5, centred=True, **held),
]  # fmt: skip
ON_HOPPER = []
