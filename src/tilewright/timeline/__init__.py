"""Timelines: when each tile, role, wait, copy and MMA of a kernel ran, and where."""

from tilewright.timeline.recording import record

__all__ = ["record"]
