"""The roofline: the least time in which a card could do a reference's work."""

from __future__ import annotations

from dataclasses import dataclass

import torch

# Dense 16-bit operations of one SM in one clock, on the fastest card of each generation.
_FLOPS_PER_CLOCK = {7: 1024, 8: 2048, 9: 4096}
_LATER_FLOPS_PER_CLOCK = 8192


@dataclass(frozen=True)
class Roofline:
    bytes_per_second: float
    flops_per_second: float
    cache_bytes: int

    def flag(self, microseconds: float, moved_bytes: int, flops: int, narrow: bool) -> str | None:
        """Why a time is too good. It proves no fault: algebra can save work, and an input can go unread."""
        seconds = microseconds * 1e-6
        peak = self.flops_per_second * (2 if narrow else 1)
        if flops > peak * seconds:
            rate = flops / seconds / 1e12
            return f"the reference's GEMMs at {rate:,.0f} TFLOP/s, on a card of {peak / 1e12:,.0f}"
        if moved_bytes - self.cache_bytes > self.bytes_per_second * seconds:
            rate, bandwidth = moved_bytes / seconds / 1e9, self.bytes_per_second / 1e9
            return f"the inputs and outputs at {rate:,.0f} GB/s, on a card of {bandwidth:,.0f}"
        return None


def of(device: str) -> Roofline:
    found = torch.cuda.get_device_properties(device)
    per_clock = _FLOPS_PER_CLOCK.get(found.major, _LATER_FLOPS_PER_CLOCK)
    return Roofline(
        bytes_per_second=2 * found.memory_clock_rate * 1e3 * found.memory_bus_width / 8,
        flops_per_second=per_clock * found.multi_processor_count * found.clock_rate * 1e3,
        cache_bytes=found.L2_cache_size,
    )
