"""What all operators share: registration, replay, checks of arguments and fallbacks."""
