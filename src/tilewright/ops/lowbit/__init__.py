"""Operators on a `LowBit` matrix."""
