"""PyTorch operators, under the names and signatures that they have in torch."""

from tilewright.ops.activations import gelu, relu, silu, swiglu
from tilewright.ops.attention import scaled_dot_product_attention
from tilewright.ops.blockscale import blockscale_matmul, blockscale_quantize
from tilewright.ops.core.custom_op import custom_op
from tilewright.ops.core.fallbacks import FallbackError, coverage, strict
from tilewright.ops.grouped import grouped_matmul
from tilewright.ops.lowbit import lowbit_embedding, lowbit_linear
from tilewright.ops.lowbit_weights import LowBit
from tilewright.ops.mixtures import moe
from tilewright.ops.norms import add_rms_norm, layer_norm, rms_norm
from tilewright.ops.packing import Packed2to4, pack_2to4
from tilewright.ops.products import bmm, linear, matmul, scaled_matmul
from tilewright.ops.residuals import add
from tilewright.ops.rotations import rope
from tilewright.ops.routers import softmax_topk
from tilewright.ops.selections import argmax, topk
from tilewright.ops.softmaxes import softmax
from tilewright.ops.sparse import sparse_matmul

__all__ = [
    "FallbackError",
    "LowBit",
    "Packed2to4",
    "add",
    "add_rms_norm",
    "argmax",
    "blockscale_matmul",
    "blockscale_quantize",
    "bmm",
    "coverage",
    "custom_op",
    "gelu",
    "grouped_matmul",
    "layer_norm",
    "linear",
    "lowbit_embedding",
    "lowbit_linear",
    "matmul",
    "moe",
    "pack_2to4",
    "relu",
    "rms_norm",
    "rope",
    "scaled_dot_product_attention",
    "scaled_matmul",
    "silu",
    "softmax",
    "softmax_topk",
    "sparse_matmul",
    "strict",
    "swiglu",
    "topk",
]
