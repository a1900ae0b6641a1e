"""Dense and block-scaled GEMMs."""
