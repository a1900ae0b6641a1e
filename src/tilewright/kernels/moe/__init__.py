"""Grouped GEMMs, and the mixture of experts around them."""
