"""Inline functions that several families of kernels use."""
