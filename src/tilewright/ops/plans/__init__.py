"""Repeats an eager call from a record of its allocations and launches. `docs/plans.md` explains how."""

from tilewright.ops.plans.caching import opaque
from tilewright.ops.plans.decorator import planned
from tilewright.ops.plans.lookup import forget
from tilewright.ops.plans.symbols import pinned

__all__ = ["forget", "opaque", "pinned", "planned"]
