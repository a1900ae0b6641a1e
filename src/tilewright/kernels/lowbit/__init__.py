"""Matrices of 1-bit and 2-bit weights: their formats, and GEMVs and GEMMs with them."""
