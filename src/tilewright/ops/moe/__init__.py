"""Routers, grouped GEMMs and the mixture of experts."""
