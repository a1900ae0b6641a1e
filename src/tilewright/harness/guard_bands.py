"""Tensors between guard bands, which show a stray write and poison a stray read."""

from __future__ import annotations

import torch

from tilewright.harness.case import Output, TensorSpec
from tilewright.harness.compare import poison

BAND_BYTES = 4096  # a multiple of every alignment that a fast path asks for
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by an element's bytes
# All ones is NaN in every float type. Outputs get another byte, so that a copy from band to band shows.
_AROUND_INPUTS, _AROUND_OUTPUTS = 0xFF, 0xA5


class Guarded:
    """`tensor` holds a copy of `start` on a device, with a band on either side."""

    def __init__(self, spec: TensorSpec, start: torch.Tensor, device: torch.device) -> None:
        self._spec = spec
        self._byte = _AROUND_OUTPUTS if isinstance(spec, Output) else _AROUND_INPUTS
        memory = torch.full((spec.nbytes + 2 * BAND_BYTES,), self._byte, dtype=torch.uint8)
        self._inside(memory).copy_(start)
        self._memory = memory.to(device)
        self.tensor = self._inside(self._memory)

    def read_back(self) -> tuple[torch.Tensor, str | None]:
        """The tensor on the CPU, and what was written outside it, if anything."""
        memory = self._memory.cpu()
        before, after = (
            int((band != self._byte).sum()) for band in (memory[:BAND_BYTES], memory[-BAND_BYTES:])
        )
        strays = [
            f"{n:,} bytes {side}" for n, side in ((before, "before its start"), (after, "past its end")) if n
        ]
        return self._inside(memory), f"the kernel wrote {' and '.join(strays)}" if strays else None

    def _inside(self, memory: torch.Tensor) -> torch.Tensor:
        return memory[BAND_BYTES:-BAND_BYTES].view(self._spec.dtype).view(tuple(self._spec.shape))


def poisoned(spec: Output, golden: torch.Tensor) -> torch.Tensor:
    """Values that cannot pass. Integers have no NaN, so each starts far from its golden value."""
    if spec.dtype.is_floating_point:
        return poison(torch.empty(tuple(spec.shape), dtype=spec.dtype))
    if spec.dtype == torch.bool:
        return ~golden.bool()
    return (_bytes(golden.to(spec.dtype)) ^ 0x80).view(spec.dtype).view(golden.shape)


def changed(now: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
    """Where the bits differ, so that a NaN equals itself and the two zeros do not."""
    return now.view(BITS[now.itemsize]) != before.view(BITS[now.itemsize])


def _bytes(x: torch.Tensor) -> torch.Tensor:
    return torch.empty(x.numel(), dtype=x.dtype).copy_(x.flatten()).view(torch.uint8)
