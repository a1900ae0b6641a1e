"""Random GGUF blocks, and what they mean, worked out with NumPy from the formats' definitions."""

import numpy as np
import torch

# Bits of a code, weights in a block, and whether the scale comes first.
BLOCKS = {
    "q1_0": (1, 128, True),
    "q2_0": (2, 64, True),
    "pq2_0": (2, 128, True),
    "tq2_0_g128": (2, 128, False),
}


def blocks_of(codes, scales, format):
    bits, group, scale_first = BLOCKS[format]
    fields = codes.reshape(len(codes), -1, group * bits // 8, 8 // bits).astype(np.int64)
    packed = (fields << bits * np.arange(8 // bits)).sum(-1).astype(np.uint8)
    parts = [scales.astype("<f2")[..., None].view(np.uint8), packed]
    return torch.from_numpy(np.concatenate(parts if scale_first else parts[::-1], -1)).flatten(1)


def random_blocks(rows, columns, format, seed=0):
    """Blocks that hold every code and scales of both signs, and their weights in float64."""
    bits, group, _ = BLOCKS[format]
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, 1 << bits, (rows, columns))
    scales = (rng.standard_normal((rows, columns // group)) / columns**0.5).astype(np.float16)
    levels = np.array([-1, 1] if bits == 1 else [-1, 0, 1, 0 if format == "tq2_0_g128" else 2])[codes]
    weights = levels * scales.astype(np.float64).repeat(group, 1)
    return blocks_of(codes, scales, format), torch.from_numpy(weights)


def with_outliers(rows, outputs, columns):
    """Activations below 1 but for 1,000 and -980 in every 128, and ternary weights that are 0 for those."""
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(rows, columns, generator=generator) * 2 - 1
    weights = torch.randint(-1, 2, (outputs, columns), generator=generator).double() / 16
    x[:, 3::128], x[:, 72::128] = 1000, -980
    weights[:, 3::128] = weights[:, 72::128] = 0
    return x, weights


def fused(x, weights, norm=None, eps=1e-6, gate=None, residual=None, levels=None, warps=None):
    """`lowbit_linear` in float64, with the activations rounded to `levels` steps if that is given.

    Each of the `warps`, which take 128 activations in turn, has its own step.
    """
    x = x.double()
    h = x if norm is None else x * norm.double()
    if levels:
        padded = torch.nn.functional.pad(h, (0, -h.shape[-1] % (128 * warps))).unflatten(-1, (-1, warps, 128))
        step = padded.abs().amax((-3, -1), keepdim=True).clamp(min=1e-300) / levels
        h = ((padded / step).round() * step).flatten(-3)[..., : h.shape[-1]]
    if norm is not None:
        h = h * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)
    out = h @ weights.T
    if gate is not None:
        out = out * torch.nn.functional.silu(h @ gate.T)
    return out if residual is None else out + residual.double()
