"""From a kernel as written to an explicit one, with a place for every tile."""

from tilewright.passes.pipeline import Lowered, lower
from tilewright.passes.target import Chip, architecture

__all__ = ["Chip", "Lowered", "architecture", "lower"]
