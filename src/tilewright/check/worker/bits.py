"""Tensors as bits, handled in chunks, so that a large one needs little memory besides its own."""

from __future__ import annotations

import functools

import torch

from tilewright.check.processes import CHUNK
from tilewright.harness.guard_bands import BITS

_ODD = 0x2545F4914F6CDD1D


def raw(x: torch.Tensor) -> torch.Tensor:
    """The bytes of a tensor, in order; a view if it is contiguous."""
    x = x.detach().resolve_conj().resolve_neg().contiguous()
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


def chunks(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return x.view(-1).split(CHUNK) if x.numel() else ()


def checksum(x: torch.Tensor) -> object:
    """Stands in for a copy, to tell later whether a tensor has changed."""
    words = raw(x).view(BITS[min(x.itemsize, 4)])
    return x.shape, x.dtype, [int((y * _weights(len(y), y.device)).sum()) for y in chunks(words)]


def dense_copy(x: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device=device or x.device).copy_(x.detach())


def is_large(size: int, device: torch.device) -> bool:
    """Whether so many bytes should wait on the host. Two processes with several copies share the card."""
    return device.type == "cuda" and size > torch.cuda.get_device_properties(device).total_memory // 40


@functools.lru_cache(8)
def _weights(count: int, device: torch.device) -> torch.Tensor:
    weights = torch.arange(1, count + 1, device=device) * _ODD
    return (weights ^ (weights >> 29)) * _ODD | 1
