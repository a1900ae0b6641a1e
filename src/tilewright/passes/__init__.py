"""From a kernel as written to an explicit one, with a place for every tile."""

from tilewright.passes.pipeline import Lowered, estimate, lower
from tilewright.passes.target import Chip, architecture

__all__ = ["Chip", "Lowered", "architecture", "estimate", "lower"]
