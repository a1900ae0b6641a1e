"""What holds for every kernel of the library. docs/testing.md describes it."""
