import torch

import tilewright as tw
from data import random
from library.call import Blank, Call
from lowbit_data import random_blocks
from tilewright.kernels.lowbit import convert
from tilewright.kernels.lowbit.bytewise import bytewise_product
from tilewright.kernels.lowbit.exact import exact_gemv
from tilewright.kernels.lowbit.gemv import gemv
from tilewright.kernels.lowbit.layout import CHUNK, FORMATS, STRIP, WORDS
from tilewright.kernels.lowbit.mma import mma_product
from tilewright.kernels.lowbit.portable import unpacking_product
from tilewright.kernels.lowbit.rows import narrow_rows
from tilewright.kernels.lowbit.staged import staged_gemv

SINGLE, HALF = torch.float32, torch.float16
Q1, Q2 = FORMATS["q1_0"], FORMATS["q2_0"]


def matrix(n, k, form, seed=0):
    """Codes and scales. Any bits are valid codes."""
    strips, chunks = -(-n // STRIP), -(-k // CHUNK)
    codes = random(form.bits, strips, chunks * WORDS, STRIP, dtype=SINGLE, seed=seed).view(torch.int32)
    return codes, random(strips, chunks * CHUNK // form.group, STRIP, dtype=HALF, seed=seed) / 16


def linear(m, n, k, form, gated=False):
    """With a norm and a residual."""
    gate = matrix(n, k, form, 1) if gated else (None, None)
    x, norm, residual = (random(*shape, dtype=SINGLE) for shape in ((m, k), (k,), (m, n)))
    return x, *matrix(n, k, form), *gate, norm, residual, Blank(m, n, dtype=SINGLE), 1e-3


def narrowed(m, n, k, form):
    codes, scales = matrix(n, k, form)
    extras = None, None, random(m, dtype=SINGLE), random(m, n)
    return random(1, m, k, dtype=HALF), codes.flatten(2), scales.flatten(1), *extras, Blank(m, n)


blocks = random_blocks(19, 192, "q2_0")[0].view(19, 3, -1)
packed = matrix(19, 192, Q2)

ANYWHERE = [
    Call(tw.jit(warps=2)(gemv), *linear(1, 70, 384, Q1), form=Q1, chunks=3, tile=(2, 4), warps=2),
    Call(staged_gemv, *linear(2, 70, 384, Q2, True), form=Q2, chunks=3, tile=(2, 4), warps=2, min_blocks=4),
    Call(
        staged_gemv, *linear(1, 70, 384, Q1), form=Q1, chunks=3, tile=(2, 4), warps=2, window=1, is_held=True
    ),
    Call(exact_gemv, *linear(1, 19, 384, Q1), form=Q1, words=8),
    Call(unpacking_product, *linear(19, 41, 192, Q2), form=Q2),
    Call(bytewise_product, *linear(3, 19, 256, Q1), form=Q1, rows=2),
    Call(mma_product, *narrowed(19, 136, 384, Q2), form=Q2, tile=(16, 64, 128), groups=1, stages=2, width=64),
    Call(mma_product, *narrowed(9, 136, 640, Q1), form=Q1, tile=(16, 128, 128), stages=2, parts=3, width=64),
    Call(
        narrow_rows, random(3, 200), random(200), Blank(2, 3, 200, dtype=HALF), Blank(3, dtype=SINGLE), 1e-3
    ),
    Call(convert.quantize, random(3, 3, 64), torch.zeros_like(blocks[:3]), form=Q2),
    Call(convert.pack, blocks, *(Blank(*x.shape, dtype=x.dtype) for x in packed), form=Q2),
    Call(convert.unpack, *packed, torch.zeros_like(blocks), form=Q2),
    Call(convert.look_up, *packed, torch.tensor([18, 0, 7]), Blank(3, 192), 19, form=Q2),
]
ON_HOPPER = [
    Call(mma_product, *narrowed(136, 328, 384, Q1), form=Q1, stages=2, cluster=2),
    Call(mma_product, *narrowed(264, 200, 384, Q1), form=Q1, tile=(128, 192, 128), groups=3, stages=2),
]
