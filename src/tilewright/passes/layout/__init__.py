"""Register and shared layouts, conversions between them, shared memory allocation, and barriers."""
