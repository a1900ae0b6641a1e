"""Judges a kernel's results against a float64 reference, and times it beside its baselines."""

from tilewright.harness.case import Case, InOut, Input, Output
from tilewright.harness.command import main
from tilewright.harness.comparators import TopK, allclose, relative_norm, rounded
from tilewright.harness.compare import Comparison, compare, poison
from tilewright.harness.timing import Timing, race, rotating
from tilewright.harness.validation import Mismatch, validate

__all__ = [
    "Case", "Comparison", "InOut", "Input", "Mismatch", "Output", "Timing", "TopK", "allclose", "compare",
    "main", "poison", "race", "relative_norm", "rotating", "rounded", "validate",
]  # fmt: skip
