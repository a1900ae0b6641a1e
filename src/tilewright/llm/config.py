"""A model's sizes and its rotary embedding, as its file gives them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from tilewright.llm.gguf import Gguf

Number = TypeVar("Number", int, float)

ARCHITECTURES = ("qwen3", "llama")
_MAX_HEAD_SIZE = 256
# Keys that do not change the logits: with this value, or with any if it is None.
_HARMLESS_KEYS: dict[str, float | None] = {
    **dict.fromkeys(["vocab_size", "tensor_data_layout", "pooling_type", "rope.scaling.finetuned"]),
    # These are read if the type of scaling uses them.
    **dict.fromkeys(["rope.scale_linear", "rope.scaling.factor", "rope.scaling.original_context_length"]),
    **dict.fromkeys(["rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"]),
    **dict.fromkeys(["expert_count", "expert_used_count", "attention.max_alibi_bias"], 0),
    **dict.fromkeys(["attention.clamp_kqv", "attn_logit_softcapping", "final_logit_softcapping"], 0),
    **dict.fromkeys(["attention.causal", "embedding_scale", "residual_scale", "logit_scale"], 1),
}


@dataclass(frozen=True)
class Rope:
    base: float
    factor: float = 1.0  # divides the frequencies that are interpolated
    magnitude: float = 1.0
    # YaRN keeps a frequency that makes over `beta_fast` rotations in the original context, and interpolates
    # in full one that makes under `beta_slow`.
    original_context: int | None = None
    beta_fast: float = 32.0
    beta_slow: float = 1.0

    def frequencies(self, width: int) -> Tensor:
        pairs = torch.arange(width // 2, dtype=torch.float64)
        plain: Tensor = self.base ** (-2 * pairs / width)
        if self.original_context is None:
            return plain / self.factor
        low, high = (
            width * math.log(self.original_context / (2 * math.pi * rotations)) / (2 * math.log(self.base))
            for rotations in (self.beta_fast, self.beta_slow)
        )
        low, high = max(math.floor(low), 0), min(math.ceil(high), width - 1)
        return plain.lerp(plain / self.factor, ((pairs - low) / max(high - low, 1e-3)).clamp(0, 1))


@dataclass(frozen=True)
class Config:
    architecture: str
    layers: int
    hidden: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    eps: float
    rope: Rope


def read_config(file: Gguf) -> Config:
    architecture = file.get("general.architecture", str)
    if architecture not in ARCHITECTURES:
        raise file.error(
            f"the architecture is {architecture!r:.80}; only {' and '.join(ARCHITECTURES)} are run"
        )
    if file.get("split.count", int, 1) > 1:
        raise file.error("the model is split over several files; llama-gguf-split --merge joins them")
    if marker := next((key for key in file.metadata if "hadamard" in key), None):
        raise file.error(
            f"the weights need a Hadamard transform of the activations ({marker!r:.80}), "
            "which is not supported"
        )

    def key(name: str) -> str:
        """OxiBonsai writes `llm` where others write the architecture."""
        usual, other = f"{architecture}.{name}", f"llm.{name}"
        return other if other in file.metadata and usual not in file.metadata else usual

    def positive(name: str, kind: type[Number], default: Number | None = None) -> Number:
        if not 0 < (value := file.get(key(name), kind, default)) < math.inf:
            raise file.error(f"{key(name)} must be positive and finite, not {value}")
        return value

    def rows(name: str) -> int:
        if name not in file.tensors:
            raise file.error(f"the tensor {name} is missing")
        return file.tensors[name].shape[0]

    heads, context = positive("attention.head_count", int), positive("context_length", int)
    kv_heads = positive("attention.head_count_kv", int, heads)
    size = positive("attention.key_length", int, rows("blk.0.attn_q.weight") // heads)
    if heads % kv_heads:
        raise file.error(f"{heads} query heads cannot share {kv_heads} key heads equally")
    if size % 2 or size > _MAX_HEAD_SIZE:
        raise file.error(f"the head size must be even and at most {_MAX_HEAD_SIZE}, not {size}")
    for name in ("attention.value_length", "rope.dimension_count"):
        if (found := positive(name, int, size)) != size:
            raise file.error(f"{key(name)} is {found}; only the head size, {size}, is supported")

    rope = Rope(
        positive("rope.freq_base", float, 1e4), magnitude=positive("rope.scaling.attn_factor", float, 1.0)
    )
    if rope.base <= 1:
        raise file.error(f"{key('rope.freq_base')} must be above 1, not {rope.base}")
    scaling = file.get(key("rope.scaling.type"), str, "linear")
    if scaling not in ("none", "linear", "yarn"):
        raise file.error(f"RoPE scaling is {scaling!r:.80}; only linear and yarn are supported")
    if scaling != "none":
        rope = replace(
            rope, factor=positive("rope.scaling.factor", float, positive("rope.scale_linear", float, 1.0))
        )
    if scaling == "yarn":
        rope = replace(
            rope,
            magnitude=rope.magnitude * (1 + 0.1 * math.log(max(rope.factor, 1))),
            original_context=positive("rope.scaling.original_context_length", int, context),
            beta_fast=positive("rope.scaling.yarn_beta_fast", float, rope.beta_fast),
            beta_slow=positive("rope.scaling.yarn_beta_slow", float, rope.beta_slow),
        )
    # Until a sequence outgrows a sliding window, its attention is the usual one.
    if file.get(key("attention.sliding_window"), int, 0):
        context = min(context, positive("attention.sliding_window", int))
    config = Config(
        architecture,
        layers=positive("block_count", int),
        hidden=positive("embedding_length", int),
        feed_forward=positive("feed_forward_length", int),
        heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        vocabulary=rows("token_embd.weight"),
        context=context,
        eps=positive("attention.layer_norm_rms_epsilon", float),
        rope=rope,
    )
    file.refuse_unread([f"{architecture}.", "llm."], _HARMLESS_KEYS)
    return config
