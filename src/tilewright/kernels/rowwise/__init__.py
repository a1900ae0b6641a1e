"""Kernels that are bound by memory: elementwise work, and reductions along the last axis."""
