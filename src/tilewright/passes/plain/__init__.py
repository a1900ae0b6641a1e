"""Rewrites from the plain level to the plain level."""
