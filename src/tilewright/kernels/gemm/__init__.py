"""Dense GEMMs for every shape and type."""
