"""The rewrite from the plain level to the explicit level."""
