"""From a kernel as written to an explicit one, with a place for every tile."""

from tilewright.passes.pipeline import Lowered, lower
from tilewright.passes.target import architecture

__all__ = ["Lowered", "architecture", "lower"]
